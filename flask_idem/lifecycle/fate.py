"""Decides how an attempt ends. This is the table in docs/guarantees.md."""

from enum import Enum, auto

from ..config.terms import Terms

#: These redirects tell the client to send the same request, key and all, somewhere else.
SEND_AGAIN = frozenset({307, 308})


class Fate(Enum):
    """Says what becomes of a key when its attempt ends."""

    #: The answer is the key's outcome, and retries get it again.
    STORED = auto()
    #: A retry runs. Finished steps and derived keys still bind the key to this request.
    FREED = auto()
    #: No retry runs until an operator has found out what happened. If the only commit's reply was
    #: lost, the case was in that commit: both have committed, or neither has and a retry runs.
    CASE = auto()


def decide(
    status: int | None,
    terms: Terms,
    *,
    is_given_up: bool,
    recovered: bool | None,
    free_was_called: bool,
    left_writes: bool,
    left_progress: bool,
    skipped_steps: bool,
) -> Fate:
    """Return the fate of an attempt that answered with ``status``, which is ``None`` if it failed.

    :param is_given_up: A task has given up, and its ``on_give_up`` task is deferred.
    :param recovered: Whether ``recover`` has given an answer, or ``None`` if the view has run.
    :param free_was_called: The view has called ``attempt.free()``.
    :param left_writes: A write has committed outside any step, or may have. Under
        ``atomic=False`` that is always so.
    :param left_progress: A step has finished, or a derived key has been handed out.
    :param skipped_steps: An earlier attempt finished a step that this one did not get as far as.
        A refusal then cannot be the outcome, for it would strand that step's work.
    """
    left_something = left_writes or left_progress
    if is_given_up:
        return Fate.CASE
    if recovered is not None:
        return Fate.STORED if recovered and status is not None and status < 500 else Fate.CASE
    if free_was_called:
        return Fate.FREED
    if status is None or status >= 500 or (status >= 400 and skipped_steps):
        return Fate.CASE if left_writes else Fate.FREED
    if status < 400:
        return Fate.STORED if left_something or status not in SEND_AGAIN else Fate.FREED
    if status in terms.policy.stored_refusals:  # The default policy has none.
        return Fate.STORED
    # "keep" keeps the writes, and frees the key.
    stores_refusal = left_something and terms.options.get("on_refusal") != "keep"
    return Fate.STORED if stores_refusal else Fate.FREED
