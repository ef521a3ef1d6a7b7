"""Defines ``attempt``, through which a view speaks to the attempt that it runs in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar, cast

from ..errors import UsageError
from .attempt import Attempt
from .callbacks import Callbacks
from .context import acting_for, current_watch, running_attempt
from .domain_keys import outside_function
from .runtime import current_runtime

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[[], object])


class CurrentAttempt:
    """Stands for whichever attempt is running."""

    def on_commit(self, function: Function, /) -> Function:
        """Run ``function`` after the real commit: at most once, and never after a rollback.

        This works in any app context, with or without an attempt.
        """
        sessions, running = current_runtime().sessions, running_attempt()
        if running and (
            running.writes.authors.is_on_own_thread()
            or running.watch.session.is_this(sessions.current())
        ):
            running.callbacks.add(function)
        else:
            Callbacks.of_session(sessions).add(function)
        return function

    def derived_key(self, name: str) -> str:
        """Return a key for a downstream API, which is the same on every retry of this attempt."""
        return _running().derived_key(name)

    def step(self, name: str, function: Callable[[], T], /) -> T:
        """Really commit ``function``'s writes with its result, which a retry gets back.

        The result is made of JSON, ``Decimal``, ``UUID``, ``date`` and ``datetime`` values.
        """
        running = _running()
        if not running.can_be_joined():
            raise UsageError(
                f"Step {name!r} is on another thread's session. Call it from the view."
            )
        with acting_for(running):
            return cast(T, running.steps.run(name, function))

    def note(self, /, **facts: object) -> None:
        """Add facts to the case that this attempt may leave. They go with its next record."""
        _running().note(facts)

    def free(self) -> None:
        """Say that the answer is no outcome, whatever its status, so that a retry runs."""
        _running().state.free()

    @contextmanager
    def outside_transaction(self) -> Iterator[None]:
        """Leave out this block's writes through other binds, engines, connections and sessions.

        A retry repeats them. With no attempt there is nothing to leave them out of, so code that
        runs anywhere, such as a log handler, may use this.
        """
        watch = current_watch()
        leaving_out = watch.writes.authors.leaving_out() if watch else nullcontext()
        with leaving_out, outside_function():
            yield


def _running() -> Attempt:
    if running := running_attempt():
        return running
    raise UsageError(
        "`attempt` works only inside a view that @idempotent or protect() guards, or a task."
    )


attempt = CurrentAttempt()
