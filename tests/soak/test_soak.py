"""Short seeded soaks. The long ones are in docs/soak.md."""

import pytest

from tests.soak import checker, sabotage
from tests.soak.plan import ATOMIC, DATABASE, DEFAULT, FREEZE, KILL
from tests.soak.run import soak
from tests.soak.setups import SETUPS

each_mode = pytest.mark.parametrize(
    "mode", [DEFAULT, pytest.param(ATOMIC, marks=pytest.mark.thorough)]
)


def short_soak(setup, mode, deck, **options):
    if not SETUPS[setup].installed():
        pytest.skip(f"{setup} is not installed")
    return soak(setup, 80, seed=1, mode=mode, fault_every=10, deck=deck, clients=16, **options)


@pytest.mark.parametrize(
    ("setup", "mode"),
    [
        ("postgresql", DEFAULT),
        ("mariadb", DEFAULT),
        ("sqlite", DEFAULT),
        pytest.param("failover", ATOMIC, marks=pytest.mark.thorough),
        ("postgresql", ATOMIC),
    ],
)
def test_no_violation_under_faults(setup, mode):
    report = short_soak(setup, mode, deck=[KILL, KILL, FREEZE, DATABASE])

    assert report.violations == []
    kinds = {fault.kind for fault in report.faults}
    assert kinds >= {KILL, FREEZE}
    assert (DATABASE in kinds) == SETUPS[setup].can_crash


@each_mode
def test_without_the_shared_transaction_a_killed_worker_doubles_a_write(mode):
    report = short_soak("postgresql", mode, deck=[KILL], sabotaged=sabotage.SHARED_TRANSACTION)

    assert {kind for kind, _ in report.violations} >= {checker.DOUBLED, checker.WRONG_BALANCE}


@each_mode
def test_without_the_fence_a_frozen_worker_doubles_a_write(mode):
    report = short_soak("postgresql", mode, deck=[FREEZE], sabotaged=sabotage.FENCE)

    assert {kind for kind, _ in report.violations} >= {checker.DOUBLED, checker.WRONG_BALANCE}
