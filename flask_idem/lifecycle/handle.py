"""``attempt``: what a view can ask of the attempt that it is running in."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from flask import current_app

from ..errors import UsageError
from .attempt import Attempt
from .callbacks import Callbacks
from .runtime import runtime_of
from .surroundings import current_attempt

Function = TypeVar("Function", bound=Callable[[], object])


class CurrentAttempt:
    """Stands for whichever attempt is running."""

    def on_commit(self, function: Function, /) -> Function:
        """Run ``function`` after the real commit: at most once, and never after a rollback.

        Unlike the other methods, this works in any app context.
        """
        running = current_attempt.get()
        if running is None:
            Callbacks.of_session(runtime_of(current_app).sessions).add(function)
        else:
            running.callbacks.add(function)
        return function

    def derived_key(self, name: str) -> str:
        """A key for a downstream API, which is the same on every retry of this caller's key."""
        return _running().derived_key(name)

    def step(self, name: str, function: Callable[[], Any], /) -> Any:
        """Really commit ``function``'s writes with its JSON result, which a retry gets back."""
        return _running().steps.run(name, function)

    def free(self) -> None:
        """Say that the answer is no outcome, whatever its status, so that a retry runs."""
        _running().free()

    def outside_transaction(self) -> AbstractContextManager[None]:
        """Leave writes through other binds, connections and sessions out. A retry repeats them."""
        return _running().outside_transaction()


def _running() -> Attempt:
    if running := current_attempt.get():
        return running
    raise UsageError("`attempt` works only inside a view that @idempotent or protect() guards.")


attempt = CurrentAttempt()
