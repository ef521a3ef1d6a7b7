"""The checker names each kind of violation, and only that kind."""

import json
from types import SimpleNamespace

import pytest

from tests.soak import checker
from tests.soak.clients import Answer
from tests.soak.ledger import Ledger
from tests.soak.plan import Operation, Posting, make_plan

DEPOSIT = Posting("deposit", account=1, amount=50)


def success(receipt, nonce="first"):
    return Answer(201, json.dumps({"receipts": [receipt], "nonce": nonce}).encode())


def entry(receipt, posting=DEPOSIT):
    return SimpleNamespace(receipt=receipt, **posting._asdict())


def kinds_found(answers=None, entries=None, balance=50, given_up=False):
    """Check a sound history of one deposit, but for what the arguments change."""
    answers = [success("a")] if answers is None else answers
    entries = [entry("a")] if entries is None else entries
    operation = Operation("key", "/deposits", [DEPOSIT], answers=answers, given_up=given_up)
    return {kind for kind, _ in checker.check([operation], Ledger(entries, {1: balance}))}


def test_retryable_errors_and_replays_are_sound():
    failures = [Answer(None), Answer(409), Answer(503), Answer(500, asked_to_raise=True)]
    assert kinds_found(answers=[*failures, success("a"), success("a")]) == set()


@pytest.mark.parametrize(
    ("kind", "history"),
    [
        (checker.DOUBLED, {"entries": [entry("a"), entry("b")]}),
        (checker.LOST, {"entries": []}),
        (checker.LOST, {"entries": [entry("b")]}),
        (checker.STUCK, {"answers": [Answer(409)]}),
        (checker.STUCK, {"given_up": True}),
        (checker.TWO_SUCCESSES, {"answers": [success("a"), success("a", nonce="second")]}),
        (checker.WRONG_ENTRY, {"entries": [entry("a"), entry("b", DEPOSIT._replace(amount=5))]}),
        (checker.WRONG_BALANCE, {"balance": 100}),
        (checker.WRONG_ANSWER, {"answers": [Answer(500), success("a")]}),
        (checker.WRONG_ANSWER, {"answers": [Answer(422), success("a")]}),
    ],
)
def test_violation_is_found(kind, history):
    assert kinds_found(**history) == {kind}


def test_the_seed_decides_the_plan():
    assert make_plan(200, seed=1, fault_every=10) == make_plan(200, seed=1, fault_every=10)
    assert make_plan(200, seed=1, fault_every=10) != make_plan(200, seed=2, fault_every=10)
