"""Short seeded soaks. The long ones are in docs/soak.md."""

import pytest

from tests.soak import checker, sabotage, timing
from tests.soak.plan import (
    AT_MOST_ONCE,
    ATOMIC,
    BLACK_HOLE,
    DATABASE,
    DEFAULT,
    FREEZE,
    KILL,
    PARTITION,
    RECOVER,
)
from tests.soak.run import soak
from tests.soak.setups import SETUPS
from tests.soak.stage import Conditions

each_mode = pytest.mark.parametrize(
    "mode", [DEFAULT, pytest.param(ATOMIC, marks=pytest.mark.thorough)]
)


def short_soak(setup, mode, deck, fault_every=10, **options):
    if not SETUPS[setup].installed():
        pytest.skip(f"{setup} is not installed")
    return soak(Conditions(setup, 80, mode=mode, fault_every=fault_every, deck=deck, **options))


def thorough(*values, marks=()):
    return pytest.param(*values, marks=[pytest.mark.thorough, *marks])


@pytest.mark.parametrize(
    ("setup", "mode", "outage", "options"),
    [
        ("postgresql", DEFAULT, DATABASE, {}),
        ("mariadb", DEFAULT, DATABASE, {}),
        ("postgresql", ATOMIC, DATABASE, {}),
        ("postgresql", RECOVER, DATABASE, {}),
        thorough("sqlite", DEFAULT, DATABASE, {}),
        thorough("postgresql", ATOMIC, BLACK_HOLE, {"driver": "psycopg2"}),
        thorough("postgresql", AT_MOST_ONCE, PARTITION, {"gevent": True}),
        thorough("mysql", DEFAULT, BLACK_HOLE, {}, marks=[pytest.mark.mysql]),
        thorough("failover", ATOMIC, DATABASE, {}),
        thorough("demotion", DEFAULT, DATABASE, {}),
        thorough("pgbouncer", DEFAULT, DATABASE, {}),
    ],
)
def test_no_violation_under_faults(setup, mode, outage, options):
    report = short_soak(setup, mode, deck=[KILL, KILL, FREEZE, outage], **options)

    # A busy machine can starve a worker of a lease this short, so time is for the long soaks.
    assert [found for found in report.violations if found.kind not in timing.KINDS] == []
    kinds = {fault.kind for fault in report.faults}
    assert kinds >= {KILL, FREEZE}
    assert (outage in kinds) == SETUPS[setup].can_crash


@each_mode
def test_without_the_shared_transaction_a_killed_worker_doubles_a_write(mode):
    report = short_soak("postgresql", mode, deck=[KILL], sabotaged=sabotage.SHARED_TRANSACTION)

    assert {kind for kind, _ in report.violations} >= {checker.DOUBLED, checker.WRONG_BALANCE}


@each_mode
def test_without_the_fence_a_frozen_worker_doubles_a_write(mode):
    report = short_soak("postgresql", mode, deck=[FREEZE], sabotaged=sabotage.FENCE)

    assert {kind for kind, _ in report.violations} >= {checker.DOUBLED, checker.WRONG_BALANCE}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("sabotaged", "mode", "violation"),
    [
        (sabotage.RENEWAL, DEFAULT, timing.OVERLAP),
        (sabotage.EXPIRY, DEFAULT, timing.LATE),
        (sabotage.EARLY_CASE, AT_MOST_ONCE, checker.RAN_TWICE),
    ],
)
def test_the_checker_misses_no_other_guarantee(sabotaged, mode, violation):
    # Only the one slow view needs a renewal, so no kill may take it first.
    fault_every = 1000 if sabotaged == sabotage.RENEWAL else 10
    report = short_soak("postgresql", mode, [KILL], fault_every, sabotaged=sabotaged)

    assert violation in {kind for kind, _ in report.violations}
