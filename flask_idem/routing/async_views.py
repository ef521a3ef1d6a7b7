"""Keeps an async view within its attempt, although Flask runs it on another thread."""

from collections.abc import Awaitable, Callable
from typing import Any

from ..commits.authors import current_thread
from ..lifecycle.context import current, find_attempt, standing_in_for


def run_async(
    async_to_sync: Callable[[Any], Callable[..., Any]],
    function: Callable[..., Awaitable[Any]],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run an async view or hook, and count its event loop's thread as the request's own."""
    caller, attempt = current_thread(), find_attempt()

    async def on_event_loop() -> Any:
        with standing_in_for(caller, attempt):
            return await function(*args, **kwargs)

    try:
        return async_to_sync(on_event_loop)()
    finally:
        # A hidden @idempotent creates its attempt on the event loop's thread, which is now done.
        if (made := current.get()) and made is not attempt:
            made.writes.authors.move_to_this_thread()
