"""What must hold for a retry, however the attempt before it has ended."""

from tests.fuzz.hooks import commit_in_teardown
from tests.fuzz.moves import MOVES
from tests.support.bank import UNKNOWN, is_replay, problem

RAN, REPLAYED, CASE = "ran", "replayed", "case"


def may_go_ahead(stage):
    """Say whether the view makes a move whose record may commit before its write."""
    moves = stage.view.moves
    # This hook also commits for a thread that has only read.
    if stage.hook is commit_in_teardown and any(name.startswith("thread") for name in moves):
        return True
    return any(stage.driver in MOVES[name].ahead_on for name in moves)


def may_keep_key(stage):
    """Say whether the view can keep its key even though it leaves nothing."""
    # The database cannot always tell that a savepoint has taken a write back.
    return may_go_ahead(stage) or "undone_savepoint" in stage.view.moves


def expected_marks(view, unprotected):
    """Return the marks that a whole run of the guarded view leaves."""
    if view.mode == "atomic" and view.fails:
        return [mark for mark in unprotected.marks if mark in view.marks_not_held()]
    return unprotected.marks


def check_retry(stage, unprotected):
    """Send the request again under the same key, check what it does, and return how it ended."""
    view, left, runs = stage.view, stage.marks(), stage.bank.runs
    retry = stage.send()
    assert len(set(retry.marks)) == len(retry.marks), f"A write was doubled: {retry.marks}"

    if stage.bank.runs > runs:
        assert not left, f"The view ran again, though it had left {left}."
        ending = RAN
    else:
        assert retry.marks == left, "The view did not run, and yet its rows changed."
        ending = REPLAYED if is_replay(retry.response) else CASE
        if not left and not (ending == REPLAYED and retry.status < 307):
            assert may_keep_key(stage), "The view left nothing, so its key should be free."

    if ending == CASE:
        assert problem(retry.response) == UNKNOWN
        assert view.mode != "atomic" or may_go_ahead(stage), "atomic=True left a case."
    else:
        # A refusal is stored as the view gave it, even if a later hook turns it into a 500.
        if not (ending == REPLAYED and retry.status >= 400 and unprotected.status == 500):
            assert (retry.status, retry.body) == (unprotected.status, unprotected.body)
        assert retry.marks == expected_marks(view, unprotected), "A write was lost."
    return ending
