"""Which attempt is running."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from ..commits.watch import Watch, current_watch
from .callbacks import Callbacks, current_callbacks

if TYPE_CHECKING:
    from .attempt import Attempt

current_attempt: ContextVar["Attempt | None"] = ContextVar("attempt", default=None)


class Surroundings(NamedTuple):
    """The context variables by which SQLAlchemy's events and ``attempt`` find their attempt."""

    watch: Watch | None
    attempt: "Attempt | None"
    callbacks: Callbacks | None

    @classmethod
    def now(cls) -> "Surroundings":
        return cls(current_watch.get(), current_attempt.get(), current_callbacks.get())

    def restore(self) -> None:
        # Not by token: an async view sets them in a context of its own, which is copied back.
        current_watch.set(self.watch)
        current_attempt.set(self.attempt)
        current_callbacks.set(self.callbacks)
