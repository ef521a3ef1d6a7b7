"""Which mode fits a view, judging by what it did after its commit."""

from enum import IntEnum
from typing import NamedTuple

from ..config.terms import Mode
from .aftermath import Aftermath


class Fit(IntEnum):
    """Of two runs of one view, the greater finding stands."""

    NO_CASE = 0
    ATOMIC = 1
    UNKNOWN = 2
    REAL_COMMITS = 3
    BROKEN = 4


ADVICE = {
    Fit.NO_CASE: "Its mode fits: a crash would leave no recovery case.",
    Fit.ATOMIC: (
        "atomic=True fits, or commit=True in place of its commit: it does nothing outside after"
        " committing. As the view stands, a crash after its commit would leave a recovery case."
    ),
    Fit.UNKNOWN: "Whether atomic=True fits could not be seen.",
    Fit.REAL_COMMITS: (
        "Keep its commits real, for atomic=True would break it. To have no recovery cases, put its"
        " writes in attempt.step()."
    ),
    Fit.BROKEN: (
        "atomic=True breaks it, for the real commit comes only with the response. Remove that"
        " option, put its writes in attempt.step(), or move what follows to attempt.on_commit()."
    ),
}


class Advice(NamedTuple):
    fit: Fit
    reasons: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ADVICE[self.fit] + (f" It {', and '.join(self.reasons)}." if self.reasons else "")


def advise(mode: Mode, aftermath: Aftermath) -> Advice | None:
    """``None`` for ``atomic=False``, which is chosen for a provider's sake and not the view's."""
    if mode is Mode.AT_MOST_ONCE:
        return None
    if not aftermath.is_followed:
        return Advice(Fit.UNKNOWN, ("ran under a profiler",))
    if aftermath.has_committed and aftermath.effects:
        reasons = tuple(f"{effect} ({place})" for effect, place in aftermath.effects.items())
        return Advice(Fit.BROKEN if mode is Mode.ATOMIC else Fit.REAL_COMMITS, reasons)
    if aftermath.mock_call:
        return Advice(Fit.UNKNOWN, (f"calls a mock after its commit ({aftermath.mock_call})",))
    return Advice(Fit.ATOMIC if aftermath.has_committed and mode is Mode.DEFAULT else Fit.NO_CASE)
