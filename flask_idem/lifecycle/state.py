"""Defines the phases of an attempt, and the transitions between them."""

from enum import IntEnum, auto


class Phase(IntEnum):
    """Says how far an attempt has come."""

    #: The request has yet to pass the gate. One that the gate answers itself never does.
    WAITING = auto()
    #: The view is running, or the server is reading the stream that it has returned.
    RUNNING = auto()
    #: The view has answered. A later hook may yet commit its writes, or fail to.
    ANSWERED = auto()
    #: The view has raised, or its answer has turned out not to stand.
    FAILED = auto()
    #: The attempt's fate is decided, and the store has been told or is being told.
    CONCLUDED = auto()


TRANSITIONS = {
    Phase.WAITING: (Phase.RUNNING,),
    Phase.RUNNING: (Phase.ANSWERED, Phase.FAILED),
    Phase.ANSWERED: (Phase.FAILED, Phase.CONCLUDED),
    Phase.FAILED: (Phase.CONCLUDED,),
    Phase.CONCLUDED: (),
}
#: The view has answered or failed, and the attempt has yet to conclude.
AWAITING_CONCLUSION = Phase.ANSWERED, Phase.FAILED


class AttemptState:
    """Holds one attempt's phase and answer, which its steps and its conclusion read too."""

    phase = Phase.WAITING
    #: The status of the view's answer. ``None`` until there is one, and if it does not stand.
    status: int | None = None
    #: Whether the view has called ``attempt.free()``, so that its answer is no outcome.
    free_was_called = False
    #: Whether we have rolled back writes that the view made.
    is_undone = False
    #: Whether the attempt has found a case, and whether ``recover`` has given an answer for it.
    is_recovery = has_recovered = False
    #: Whether ``recover`` is running. It may call a view, which then runs as usual.
    is_in_recover = False
    _may_free = True

    def move_to(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self.phase], f"No move leads from {self.phase!r} to {phase!r}."
        self.phase = phase

    def answer(self, status: int) -> None:
        self.move_to(Phase.ANSWERED)
        self.status = status

    def fail(self) -> None:
        self.move_to(Phase.FAILED)
        self.status = None

    def free(self) -> None:
        if self.phase is not Phase.CONCLUDED:  # A write that is retried must not change its mind.
            self.free_was_called = self._may_free

    def forbid_freeing(self) -> None:
        """Overrule the view, which cannot know that a retry would repeat what it has done."""
        self._may_free = self.free_was_called = False

    def note_undone(self) -> None:
        self.is_undone = True

    @property
    def has_succeeded(self) -> bool:
        return self.status is not None and self.status < 400 and not self.free_was_called
