"""Each of the checker's rules, on a ledger that breaks it."""

from types import SimpleNamespace

import pytest

from tests.soak.clients import Answer
from tests.soak.orders import books, checker, plan
from tests.soak.plan import Posting

#: An entry is a kind and a reference. Its receipt is its place in the ledger.
SHIPPED = [(books.ORDER, "a"), (books.SHIPMENT, "receipt 0")]
CLAIMED = [(books.CLAIM, "a"), (books.CLAIM, "b")]
REQUESTED, HELD = [(books.PAYOUT_REQUEST, "a")], [(books.HOLD, "a")]
SETTLED, REFUNDED = [(books.SETTLEMENT, "a")], [(books.REFUND, "a")]
REWARDED, TOPPED_UP = [(books.REWARD, "a")], [(books.TOP_UP, "a")]
PAID = {"payments": ["a"]}
REFUSED = {"refusals": ["a"], "cases": ["failed task"]}
CUT_OFF = {"cases": ["outcome unknown"], "may_leave_a_case": True}
SUCCESS = Answer(201, b'{"receipts": ["receipt 0"]}')
UNKNOWN = Answer(409, b"IDEMPOTENCY_OUTCOME_UNKNOWN")


def violations(path, entries, payments=(), refusals=(), cases=(), stats=(), **about_the_checkout):
    """Check the checkout "a", and "b", which is a second claim to the same prize."""
    first = plan.Checkout("a", path, [Posting("a", 1, 5)], **about_the_checkout)
    second = plan.Checkout("b", plan.CLAIMS, [Posting("b", 2, 5), *first.postings])
    entries = [
        SimpleNamespace(receipt=f"receipt {number}", kind=kind, reference=reference)
        for number, (kind, reference) in enumerate(entries)
    ]
    cases = [SimpleNamespace(kind=kind, caller=("1",)) for kind in cases]
    stats = {"waiting_tasks": 0, "unfinished_steps": 0} | dict(stats)
    found = checker.Findings(entries, payments, refusals, cases, stats)
    return [kind for kind, _ in checker.check([first, second], found)]


@pytest.mark.parametrize(
    ("path", "entries", "facts"),
    [
        (plan.ORDERS, SHIPPED, {"answers": [SUCCESS]}),
        (plan.ORDERS, SHIPPED, CUT_OFF | {"answers": [UNKNOWN]}),
        (plan.LATE_ORDERS, SHIPPED, CUT_OFF),
        (plan.LATE_ORDERS, SHIPPED[:1], CUT_OFF),
        (plan.DECLINED_ORDERS, [], {}),
        (plan.CLAIMS, CLAIMED + REWARDED, {}),
        (plan.DECLINED_CLAIMS, CLAIMED[1:] + REWARDED, {}),
        (plan.TOP_UP_MESSAGES, TOPPED_UP, {"answers": [SUCCESS, SUCCESS]}),
        (plan.PAYOUTS, HELD + SETTLED, PAID),
        (plan.PAYOUTS, HELD + REFUNDED, REFUSED | {"answers": [Answer(500), UNKNOWN]}),
        (plan.DEFERRED_PAYOUTS, REQUESTED + HELD + REFUNDED, REFUSED),
        (plan.PAYOUT_MESSAGES, HELD + REFUNDED, REFUSED | {"answers": [Answer(402), UNKNOWN]}),
    ],
)
def test_finished_work_passes(path, entries, facts):
    assert violations(path, entries, **facts) == []


BROKEN = {
    checker.DOUBLED: [
        (plan.ORDERS, SHIPPED + SHIPPED[1:], {}),
        (plan.CLAIMS, CLAIMED + REWARDED * 2, {}),
        (plan.TOP_UP_MESSAGES, TOPPED_UP * 2, {}),
        (plan.PAYOUTS, HELD * 2 + SETTLED, PAID),
        (plan.PAYOUTS, HELD + SETTLED, {"payments": ["a", "a"]}),
        (plan.PAYOUTS, HELD + REFUNDED * 2, REFUSED),
        (plan.PAYOUTS, HELD + REFUNDED, REFUSED | {"refusals": ["a", "a"]}),
    ],
    checker.NO_EFFECT: [
        (plan.ORDERS, SHIPPED[:1], CUT_OFF),
        (plan.LATE_ORDERS, SHIPPED[:1], {}),
        (plan.LATE_ORDERS, SHIPPED[:1], CUT_OFF | {"answers": [SUCCESS]}),
        (plan.CLAIMS, CLAIMED, {}),
        (plan.DECLINED_CLAIMS, CLAIMED[1:], {}),
        (plan.TOP_UP_MESSAGES, [], {}),
        (plan.PAYOUT_MESSAGES, [], {}),
        (plan.DEFERRED_PAYOUTS, REQUESTED, {}),
    ],
    checker.STRAY_EFFECT: [
        (plan.DECLINED_ORDERS, SHIPPED[1:], {}),
        (plan.DECLINED_CLAIMS, REWARDED, {}),
        (plan.DEFERRED_PAYOUTS, HELD + SETTLED, PAID),
    ],
    checker.STILL_HELD: [(plan.PAYOUTS, HELD, {})],
    checker.WRONG_PAYMENT: [(plan.PAYOUTS, HELD + SETTLED, {}), (plan.PAYOUTS, [], PAID)],
    checker.NOT_REFUNDED: [(plan.PAYOUTS, HELD, REFUSED)],
    checker.PAID_AND_REFUNDED: [(plan.PAYOUTS, HELD + SETTLED + REFUNDED, PAID)],
    checker.STRAY_REFUND: [(plan.PAYOUTS, HELD + REFUNDED, {}), (plan.PAYOUTS, REFUNDED, REFUSED)],
    checker.LOST: [(plan.ORDERS, [], {"answers": [SUCCESS]})],
    checker.STUCK: [(plan.ORDERS, [], {"given_up": True})],
    checker.WRONG_ANSWER: [
        (plan.PAYOUTS, HELD + SETTLED, PAID | {"answers": [UNKNOWN]}),
        (plan.TOP_UP_MESSAGES, TOPPED_UP, {"answers": [Answer(422)]}),
    ],
    checker.WRONG_CASE: [(plan.PAYOUTS, HELD + REFUNDED, {"refusals": ["a"]})],
    checker.NEEDLESS_CASE: [
        (plan.QUICK_ORDERS, SHIPPED, {"cases": ["outcome unknown"]}),
        (plan.ORDERS, SHIPPED, CUT_OFF | {"cases": ["failed task"]}),
        (plan.PAYOUTS, HELD + REFUNDED, REFUSED | {"cases": ["failed task"] * 2}),
    ],
    checker.LEFT_OVER: [
        (plan.ORDERS, [], {"stats": {"waiting_tasks": 1}}),
        (plan.ORDERS, [], {"stats": {"unfinished_steps": 1}}),
    ],
}


@pytest.mark.parametrize(
    ("violation", "path", "entries", "facts"),
    [(violation, *example) for violation, examples in BROKEN.items() for example in examples],
)
def test_each_fault_is_reported(violation, path, entries, facts):
    assert violations(path, entries, **facts) == [violation]
