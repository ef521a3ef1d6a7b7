"""Short seeded soaks of the shop. The long ones are in docs/soak.md."""

import pytest

from tests.soak.orders import books, checker, plan, sabotage
from tests.soak.orders.run import soak
from tests.soak.plan import ATOMIC, BLACK_HOLE, DATABASE, DEFAULT, FREEZE, KILL, PARTITION
from tests.soak.setups import SETUPS
from tests.soak.stage import Conditions


def short_soak(setup, operations, moments=plan.FAULT_MOMENTS, **options):
    if not SETUPS[setup].installed():
        pytest.skip(f"{setup} is not installed")
    return soak(Conditions(setup, operations, **options), moments=moments)


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("setup", "mode", "outages"),
    [
        ("postgresql", DEFAULT, [DATABASE]),
        thorough("postgresql", ATOMIC, [BLACK_HOLE, PARTITION]),
        thorough("mariadb", DEFAULT, [BLACK_HOLE, DATABASE]),
        thorough("sqlite", DEFAULT, []),
    ],
)
def test_all_work_is_finished_once_under_faults(setup, mode, outages):
    deck = [KILL, KILL, FREEZE, *outages]

    report = short_soak(setup, 80, mode=mode, fault_every=10, deck=deck)

    assert report.violations == []
    assert {kind for kind, _, _ in report.faults} == set(deck)
    effects = books.SHIPMENT, books.REWARD, books.TOP_UP, books.SETTLEMENT, books.REFUND
    assert [kind for kind in effects if not report.entries[kind]] == []


@pytest.mark.thorough
def test_a_payout_is_refunded_once_if_the_reply_to_giving_up_is_lost():
    # With this lease the partition outlasts the library's second try, on a new connection.
    options = {"fault_every": 1, "clients": 1, "deck": [PARTITION], "lease": 2}

    report = short_soak("postgresql", 3, [plan.AFTER_REFUSAL], **options)

    assert report.violations == []
    assert report.entries[books.REFUND] > 0


@pytest.mark.parametrize(
    ("sabotaged", "moment", "violation"),
    [
        (sabotage.EARLY, plan.AFTER_DEFER, checker.STRAY_EFFECT),
        (sabotage.LATE, plan.AFTER_ORDER, checker.NO_EFFECT),
        thorough(sabotage.FRESH_KEYS, plan.BEFORE_ACKNOWLEDGING, checker.DOUBLED),
        thorough(sabotage.NO_REFUND, plan.AFTER_REFUSAL, checker.NOT_REFUNDED),
        thorough(sabotage.SPENT_RETRIES, plan.AFTER_SENDING, checker.PAID_AND_REFUNDED),
    ],
)
def test_the_checker_fails_when_a_guarantee_is_taken_away(sabotaged, moment, violation):
    report = short_soak("postgresql", 6, [moment], fault_every=2, deck=[KILL], sabotaged=sabotaged)

    assert violation in {kind for kind, _ in report.violations}
