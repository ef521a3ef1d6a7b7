"""Finds the attempt that the running code belongs to."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from flask import has_request_context, request

from ..commits import forks
from ..commits.threads import working_for
from ..commits.watch import Watch
from .attempt import Attempt

#: The attempt's name in ``vars(request)``. ``copy_current_request_context`` takes the request to
#: another thread, but not a ContextVar.
ATTEMPT = "idempotency_attempt"

#: It is never reset by token, since an async view sets it in a context that is then copied back.
current: ContextVar[Attempt | None] = ContextVar("flask_idem.attempt", default=None)

_request: Callable[[], Any] = request._get_current_object  # type: ignore[attr-defined]


def find_attempt() -> Attempt | None:
    """Return the innermost attempt, which may be waiting at its gate. A forked process has none."""
    attempt = current.get()
    if attempt is None and has_request_context():
        attempt = vars(_request()).get(ATTEMPT)
    return attempt if attempt and attempt.fork_depth == forks.depth else None


def running_attempt() -> Attempt | None:
    """Return the innermost attempt that has passed its gate."""
    attempt = find_attempt()
    while attempt and not attempt.has_started:
        attempt = attempt.outer
    return attempt


def current_watch() -> Watch | None:
    """Return the watch that should see a statement that starts now."""
    attempt = find_attempt()
    watch = attempt.active_watch if attempt else None
    return watch if watch and watch.is_open else None


@contextmanager
def acting_for(attempt: Attempt) -> Iterator[None]:
    """Run the block as the attempt's own code, on whichever thread this is."""
    earlier = current.get()
    current.set(attempt)
    try:
        with standing_in_for(attempt.authors.threads[0], attempt):
            yield
    finally:
        current.set(earlier)


@contextmanager
def standing_in_for(thread: object, attempt: Attempt | None) -> Iterator[None]:
    """Count this thread as an own thread of each attempt that counts ``thread`` as one."""
    with working_for(thread), ExitStack() as stack:
        while attempt:
            if thread in attempt.authors.threads:
                stack.enter_context(attempt.authors.including_this_thread())
            attempt = attempt.outer
        yield
