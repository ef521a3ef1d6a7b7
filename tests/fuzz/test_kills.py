"""Wherever a request's process is killed, its retries neither double a write nor lose one."""

import pytest

from tests.fuzz.hooks import HOOKS, charge_a_fee
from tests.fuzz.kills import Kill, send_in_child
from tests.fuzz.moves import MOVES
from tests.fuzz.prepared import commit_prepared
from tests.fuzz.retries import CASE, RAN, REPLAYED, check_retry
from tests.fuzz.views import View, named_on_failure, random_views

pytestmark = [
    pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


def check_kill(stage, view, unprotected, kill):
    """Kill the request and retry it twice. Return whether it died, and how its retry ended."""
    with named_on_failure(view, kill):
        stage.reset(view)
        was_killed = send_in_child(stage, kill) is None
        commit_prepared(stage)
        stage.bank.lapse_reservations()
        first, second = check_retry(stage, unprotected), check_retry(stage, unprotected)
        assert first in (RAN, second), "A replay or a case has to stay what it is."
    return was_killed, first


def count_moments(stage, view):
    with named_on_failure(view):
        stage.reset(view)
        return send_in_child(stage)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("count", [2, pytest.param(12, marks=pytest.mark.thorough)])
def test_random_views_killed_at_random_moments(stage, count):
    for view, chance in random_views(stage, "kills", count):
        unprotected = stage.play(view, guarded=False)
        moments = sorted(count_moments(stage, view).items())
        kills = [Kill(kind, chance.randint(1, most)) for kind, most in moments]
        if unprotected.marks:
            kills.append(Kill("write"))
        for kill in kills:
            check_kill(stage, view, unprotected, kill)


@pytest.mark.databases("sqlite", "postgresql", "psycopg2", "mariadb")
def test_each_move_killed_as_soon_as_its_write_has_committed(stage):
    failures = []
    for name, move in MOVES.items():
        view = View([name, "commit"])
        if stage.driver in move.drivers and (unprotected := stage.play(view, guarded=False)).marks:
            try:
                assert check_kill(stage, view, unprotected, Kill("write")) == (True, CASE)
            except AssertionError as error:
                failures.append(f"{name}: {error}".splitlines()[0])
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("hook", [charge_a_fee])
@pytest.mark.parametrize("name", ["assign", "assign_twice"])
def test_a_column_that_a_hook_has_assigned_too(stage, name):
    view = View([name, "commit"])
    assert check_kill(stage, view, stage.play(view, guarded=False), Kill("write")) == (True, CASE)


@pytest.mark.parametrize(
    ("view", "endings"),
    [
        (View(["add", "commit"]), {RAN, CASE}),
        (View(["add"], mode="commit"), {RAN, REPLAYED}),
        (View(["add", "commit", "update", "commit"], mode="atomic"), {RAN, REPLAYED}),
    ],
    ids=["default", "commit", "atomic"],
)
def test_kills_fall_on_both_sides_of_a_commit(stage, view, endings):
    unprotected = stage.play(view, guarded=False)
    kills = [Kill("commit", n + 1) for n in range(count_moments(stage, view)["commit"])]
    results = {check_kill(stage, view, unprotected, kill) for kill in kills}
    assert results >= {(True, ending) for ending in endings}


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("elsewhere", ["other_database", "thread_with_request_elsewhere"])
def test_a_write_elsewhere_while_sqlites_lock_is_held(stage, elsewhere):
    view = View(["insert", elsewhere, "commit"])
    unprotected = stage.play(view, guarded=False)
    assert check_kill(stage, view, unprotected, Kill("write")) == (True, CASE)
    for kind, most in count_moments(stage, view).items():
        for number in range(1, most + 1, 1 + most // 15):
            check_kill(stage, view, unprotected, Kill(kind, number))
