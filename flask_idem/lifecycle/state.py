"""The phases of an attempt, and the moves between them."""

from enum import Enum, auto
from threading import RLock


class Phase(Enum):
    #: The request has yet to pass the gate. A replay or a refusal of the gate's never does.
    WAITING = auto()
    RUNNING = auto()
    #: The view has returned a stream, and the server is pulling on it.
    STREAMING = auto()
    #: The view has answered. A later hook may yet commit its writes, or fail to.
    ANSWERED = auto()
    #: The view has raised, or its answer has turned out not to stand.
    FAILED = auto()
    #: The attempt's fate is decided, and the store has been told or is being told.
    CONCLUDED = auto()
    #: The app has done with the request, and nothing is watched any more.
    ENDED = auto()


TRANSITIONS = {
    Phase.WAITING: (Phase.RUNNING,),
    Phase.RUNNING: (Phase.STREAMING, Phase.ANSWERED, Phase.FAILED),
    Phase.STREAMING: (Phase.ANSWERED, Phase.FAILED),
    Phase.ANSWERED: (Phase.FAILED, Phase.CONCLUDED),
    Phase.FAILED: (Phase.CONCLUDED,),
    Phase.CONCLUDED: (Phase.ENDED,),
    Phase.ENDED: (),
}
#: The view has yet to answer or fail.
UNDER_WAY = Phase.RUNNING, Phase.STREAMING
#: The view has answered or failed, and the attempt has yet to conclude.
AWAITING_CONCLUSION = Phase.ANSWERED, Phase.FAILED


class State:
    """Where one attempt stands. Its journal and its steps read this too."""

    phase = Phase.WAITING
    #: The status of the view's answer. ``None`` until there is one, and if it does not stand.
    status: int | None = None
    #: Whether the view has called ``attempt.free()``, so that its answer is no outcome.
    is_freed = False
    #: Whether we have rolled back writes that the view made.
    is_undone = False

    def __init__(self) -> None:
        #: A thread that goes ahead holds this, so the attempt cannot end in the middle of that.
        self.lock = RLock()

    def move_to(self, phase: Phase, status: int | None = None) -> None:
        assert phase in TRANSITIONS[self.phase], (
            f"An attempt cannot go from {self.phase} to {phase}."
        )
        with self.lock:
            self.phase = phase
            if phase in AWAITING_CONCLUSION:
                self.status = status

    def free(self) -> None:
        self.is_freed = True

    def note_undone(self) -> None:
        self.is_undone = True

    @property
    def has_succeeded(self) -> bool:
        return self.status is not None and self.status < 400 and not self.is_freed
