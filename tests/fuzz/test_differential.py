"""Any view gives the same answer and the same rows, at the same moments, with the guard as without.

Its retry then changes nothing, and nor would one after a kill between any two of its moves.
"""

from dataclasses import replace

import pytest

from tests.fuzz.hooks import HOOKS, no_hook
from tests.fuzz.moves import MOVES
from tests.fuzz.retries import CASE, RAN, REPLAYED, check_retry, expected_marks
from tests.fuzz.views import View, named_on_failure, random_views

pytestmark = pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning")

HELD_AND_ROLLED_BACK = ["add", "commit", "raw_cursor", "rollback", "hidden_write", "commit"]
HELD_AND_REMOVED = ["add", "commit", "failed_flush", "insert", "savepoint", "remove", "add"]
EXAMPLES = [
    View(["read", "commit"], 400),
    View(["update_nothing", "commit"], 400),
    View(["hidden_write", "commit"], 400),
    View(["hidden_write"], 500),
    View(["add", "commit", "hidden_write", "commit_later"], 201),
    View(["raw_cursor", "raw_commit"], "raise"),
    View(["raw_cursor", "other_connection", "commit_statement"], "abort 404"),
    View(["savepoint"], 500),
    View(["commit_statement", "insert"], 201),
    View(["add", "rollback_statement", "hidden_write"], 500),
    View(["autocommit", "add", "commit"], 307),
    View(["add", "commit", "update"], 400, "commit"),
    *(View(HELD_AND_ROLLED_BACK, ending, "atomic") for ending in (201, 500)),
    *(View([*HELD_AND_REMOVED, "commit"], ending, "atomic") for ending in (201, "raise")),
    View(["assign", "commit"], "raise"),
    View(["assign_twice", "commit"], "raise"),
    View(["assign_twice"], 400),
    View(["own_engine_reads", "other_database_reads_in_autocommit"], 400),
    View(["own_engine_reads_in_autocommit", "other_database_reads"], 500),
    View(["thread_with_variables_reads", "thread_with_request_reads"], 500),
    View(["insert", "other_database", "rollback"], 500),
    View(["own_engine", "thread_with_request", "add", "commit"], 500, "atomic"),
    View(["nested_request_in_own_context", "add", "commit"], 201, "atomic"),
    View(["insert", "other_database", "rollback", "other_database"], 500),
    View(["replace_behind_with"], 500),
    *(
        View([f"{lock}{write}", "commit"], 500)
        for lock in ("", "locked_")
        for write in ("large_object", "notification", "notification_in_a_block", "function")
    ),
]


def expected_play(view, unprotected, guarded):
    """Return the unprotected play, less what atomic=True holds back or undoes."""
    # The modes differ in whether a hook's fee is undone with the view's writes.
    if view.mode != "default" and not view.succeeds:
        unprotected = replace(unprotected, fees=guarded.fees)
    if view.mode != "atomic":
        return unprotected
    not_held = view.marks_not_held()
    shown = [[mark for mark in marks if mark in not_held] for marks in unprotected.shown]
    return replace(unprotected, shown=shown, marks=expected_marks(view, unprotected))


def allowed_endings(status):
    if status < 307:
        return {REPLAYED}
    return {RAN, REPLAYED} if status < 500 else {RAN, CASE}


def check(stage, view):
    with named_on_failure(view):
        unprotected = stage.play(view, guarded=False)
        guarded = stage.play(view)
        assert guarded == expected_play(view, unprotected, guarded)
        assert not guarded.unrecorded, "A kill after these moves would have freed the key."

        ending = check_retry(stage, unprotected)
        # An answer is no outcome if the hook's commit of its writes has failed.
        if stage.hook is no_hook or "failed_statement" not in view.moves:
            assert ending in allowed_endings(guarded.status)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("count", [12, pytest.param(120, marks=pytest.mark.thorough)])
def test_the_guard_changes_nothing(stage, count):
    for view in EXAMPLES:
        if all(stage.driver in MOVES[name].drivers for name in view.moves):
            check(stage, view)
    for view, _ in random_views(stage, "differential", count):
        check(stage, view)
