"""Each of the checker's rules, on a ledger that breaks it."""

from types import SimpleNamespace

import pytest

from tests.soak.orders import checker
from tests.soak.orders.books import HOLD, ORDER, SETTLEMENT, SHIPMENT

SHIPPED = [(ORDER, "o"), (SHIPMENT, "receipt 0")]
SETTLED = [(HOLD, "p"), (SETTLEMENT, "p")]


def violations(entries=(), payments=(), routes=(), **stats):
    entries = [
        SimpleNamespace(receipt=f"receipt {number}", kind=kind, reference=reference)
        for number, (kind, reference) in enumerate(entries)
    ]
    cases = [SimpleNamespace(route=route) for route in routes]
    stats = {"waiting_tasks": 0, "unfinished_steps": 0} | stats
    return [kind for kind, _ in checker.check([], entries, payments, cases, stats)]


def test_finished_work_passes():
    assert violations(SHIPPED + SETTLED, ["p"], ["POST /orders"]) == []


@pytest.mark.parametrize(
    ("facts", "violation"),
    [
        ({"entries": SHIPPED + SHIPPED[1:]}, checker.DOUBLED),
        ({"entries": SETTLED + SETTLED[:1], "payments": ["p"]}, checker.DOUBLED),
        ({"entries": SETTLED, "payments": ["p", "p"]}, checker.DOUBLED),
        ({"entries": SHIPPED[:1]}, checker.NO_EFFECT),
        ({"entries": SHIPPED[1:]}, checker.STRAY_EFFECT),
        ({"entries": SETTLED[:1]}, checker.STILL_HELD),
        ({"entries": SETTLED}, checker.WRONG_PAYMENT),
        ({"payments": ["p"]}, checker.WRONG_PAYMENT),
        ({"waiting_tasks": 1}, checker.LEFT_OVER),
        ({"unfinished_steps": 1}, checker.LEFT_OVER),
        ({"routes": ["task ship"]}, checker.NEEDLESS_CASE),
        ({"routes": ["POST /payouts"]}, checker.NEEDLESS_CASE),
    ],
)
def test_each_fault_is_reported(facts, violation):
    assert violations(**facts) == [violation]
