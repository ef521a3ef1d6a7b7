"""Short seeded soaks. The long ones are in docs/soak.md."""

import pytest

from tests.soak import checker, sabotage
from tests.soak.plan import DATABASE, FREEZE, KILL
from tests.soak.run import soak
from tests.soak.setups import SETUPS


def short_soak(setup, deck, **options):
    if not SETUPS[setup].installed():
        pytest.skip(f"{setup} is not installed")
    return soak(setup, operations=160, seed=1, fault_every=20, deck=deck, clients=16, **options)


@pytest.mark.parametrize("setup", ["postgresql", "mariadb", "sqlite", "failover"])
def test_no_violation_under_faults(setup):
    report = short_soak(setup, deck=[KILL, KILL, FREEZE, DATABASE])

    assert report.violations == []
    assert report.faults.keys() >= {KILL, FREEZE}
    assert (DATABASE in report.faults) == SETUPS[setup].can_crash


def test_without_the_shared_transaction_a_killed_worker_doubles_a_write():
    report = short_soak("postgresql", deck=[KILL], sabotaged=sabotage.SHARED_TRANSACTION)

    assert {kind for kind, _ in report.violations} >= {checker.DOUBLED, checker.WRONG_BALANCE}


def test_without_the_fence_a_frozen_worker_doubles_a_write():
    report = short_soak("postgresql", deck=[FREEZE], sabotaged=sabotage.FENCE)

    assert {kind for kind, _ in report.violations} >= {checker.DOUBLED, checker.TWO_SUCCESSES}
