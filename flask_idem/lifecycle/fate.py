"""How an attempt ends: the table in docs/guarantees.md."""

from enum import Enum, auto
from typing import NamedTuple

from ..config.terms import Terms

#: These redirects tell the client to send the same request, key and all, somewhere else.
SEND_AGAIN = frozenset({307, 308})


class Fate(Enum):
    #: The answer is the key's outcome, and retries get it again.
    STORED = auto()
    #: A retry runs. Finished steps and derived keys still bind the key to this request.
    FREED = auto()
    #: No retry runs until an operator has found out what happened.
    CASE = auto()


class Left(NamedTuple):
    """What an attempt has left behind."""

    #: A committed write outside any step. Under ``atomic=False`` there always may be one.
    writes: bool
    #: A finished step, or a derived key.
    progress: bool
    #: A step of an earlier attempt that this one did not get as far as.
    unreached_steps: bool = False


def decide(status: int | None, left: Left, terms: Terms, *, is_freed: bool) -> Fate:
    """``status`` is ``None`` after an exception. ``is_freed`` is the view's ``attempt.free()``."""
    left_something = left.writes or left.progress
    if is_freed:
        return Fate.FREED
    if status is None or status >= 500 or (status >= 400 and left.unreached_steps):
        return Fate.CASE if left.writes else Fate.FREED
    if status < 400:
        return Fate.STORED if left_something or status not in SEND_AGAIN else Fate.FREED
    if status in terms.policy.stored_refusals:
        return Fate.STORED
    keeps_key = left_something and terms.options.get("on_refusal") != "keep"
    return Fate.STORED if keeps_key else Fate.FREED
