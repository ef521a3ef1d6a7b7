"""A domain key or a task commits with the write that it goes with, or neither of them does."""

from contextlib import closing

import pytest

from tests.fuzz.kills import Kill, send_in_child
from tests.fuzz.pair_stage import PairStage
from tests.fuzz.pair_views import random_pair_views
from tests.fuzz.views import named_on_failure
from tests.support.bank import THREE

pytestmark = [
    pytest.mark.any_session,
    pytest.mark.databases(*THREE),
    pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


@pytest.fixture
def stage(make_bank, database_url, sessions):
    with closing(PairStage(make_bank, database_url, sessions)) as stage:
        yield stage


def check_together(pairs, writes, ours):
    assert ours <= writes, f"The keys or tasks {ours - writes} committed without their writes."
    assert writes & pairs <= ours, f"The writes {writes & pairs - ours} committed alone."


def check_view(stage, view, caplog):
    """Play the view, check what it has committed, and return its status."""
    stage.reset(view)
    caplog.clear()
    status, account = stage.send(), stage.account
    writes, ours = stage.look()
    # A kill just before a commit would have left what the onlooker saw then.
    for moment in [*account.moments, (writes, ours)]:
        check_together(account.pairs, *moment)
    if status == 201:
        assert account.committed <= writes, "A commit raised nothing, and yet lost a write."
        lost = account.kept() - writes
        if view.mode == "commit":
            assert not lost, f"A success lacks the rows {lost}."
        for n in (lost & account.watched()) | (writes & account.late - ours):
            assert f"'mark {n}'" in caplog.text, f"Pair {n} was dropped in silence."
    elif view.mode == "commit":
        assert not stage.has_stored_a_success()
    return status


@pytest.mark.parametrize("count", [250, pytest.param(3000, marks=pytest.mark.thorough)])
def test_random_views(stage, database, sessions, caplog, count):
    with_pairs = 0
    for view, _ in random_pair_views(f"{database} {sessions}", count):
        with named_on_failure(view):
            with_pairs += check_view(stage, view, caplog) == 201 and bool(stage.look()[1])
    assert with_pairs > count // 10, "Refusing everything must not pass."


@pytest.mark.parametrize("count", [4, pytest.param(40, marks=pytest.mark.thorough)])
def test_random_views_killed_at_random_moments(stage, database, sessions, caplog, count):
    for view, chance in random_pair_views(f"kills {database} {sessions}", count):
        with named_on_failure(view):
            check_view(stage, view, caplog)
            whole = stage.account
            stage.reset(view)
            moments = send_in_child(stage)
        for kind in sorted({"commit", "statement"}.intersection(moments)):
            kill = Kill(kind, chance.randint(1, moments[kind]))
            with named_on_failure(view, kill):
                stage.reset(view)
                send_in_child(stage, kill)
                writes, ours = stage.look()
                check_together(whole.pairs, writes, ours)
                if view.mode == "commit" and stage.has_stored_a_success():
                    assert whole.kept() <= writes, "A stored success lacks rows."
