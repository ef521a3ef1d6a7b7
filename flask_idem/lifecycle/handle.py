"""Defines ``attempt``, through which a view or a task uses its current attempt."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar, cast

from ..commits.confinement import unconfined
from ..errors import UsageError
from .attempt import Attempt
from .callbacks import Callbacks
from .context import acting_for, current_watch, running_attempt
from .runtime import current_runtime

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[[], object])


class CurrentAttempt:
    """A proxy for whichever attempt is running."""

    def on_commit(self, function: Function, /) -> Function:
        """Run ``function`` after the real commit: at most once, and never after a rollback.

        This works in any app context, with or without an attempt.

        :param function: What to call, with no arguments. Its exceptions are only logged. It is
            returned, so ``on_commit`` also works as a decorator.
        """
        sessions, running = current_runtime().sessions, running_attempt()
        if running and (running.is_on_own_thread() or running.session.is_this(sessions.current())):
            running.on_commit(function)
        else:
            Callbacks.of_session(sessions).add(function)
        return function

    def derived_key(self, name: str) -> str:
        """Return a key for a downstream API, which is the same on every retry of this attempt.

        :param name: Tells this call from the operation's other calls. Each name gives another UUID.
        """
        return _running().derived_key(name)

    def step(self, name: str, function: Callable[[], T], /) -> T:
        """Run ``function``, commit its writes together with its result, and return the result.

        A retry gets the stored result, and does not run the function again.

        :param name: The name by which a retry recognises the step. It is unique in the attempt.
        :param function: What to call, with no arguments. Its result is made of JSON, ``Decimal``,
            ``UUID``, ``date`` and ``datetime`` values. If it raises, its writes are undone.
        """
        running = _running()
        if not running.can_be_joined():
            raise UsageError(
                f"Step {name!r} is on another thread's session. Call it from the view."
            )
        with acting_for(running):
            return cast(T, running.steps.run(name, function))

    def note(self, /, **facts: object) -> None:
        """Add facts to the case that this attempt may leave. They are stored with its next record.

        :param facts: Values for an operator to see, of the types that a step may return. An
            attempt's notes can total 4 KiB of JSON.
        """
        _running().note(facts)

    def free(self) -> None:
        """Free the key so that a retry runs. The answer is not stored, whatever its status."""
        _running().free()

    @contextmanager
    def outside_transaction(self) -> Iterator[None]:
        """Ignore this block's writes through other binds, engines, connections and sessions.

        They do not count as the view's, and a retry repeats them. Outside an attempt this has no
        effect, so code that runs anywhere, such as a log handler, may use it.
        """
        watch = current_watch()
        leaving_out = watch.authors.leaving_out() if watch else nullcontext()
        with leaving_out, unconfined():
            yield


def _running() -> Attempt:
    if running := running_attempt():
        return running
    raise UsageError(
        "`attempt` works only inside a view that @idempotent or protect() guards, or a task."
    )


attempt = CurrentAttempt()
