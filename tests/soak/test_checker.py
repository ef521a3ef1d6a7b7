"""The checker names each kind of violation, and only that kind. Each case is given its cause."""

import json
from types import SimpleNamespace

import pytest

from tests.soak import checker
from tests.soak.cases import EXCEPTION, OTHER, Case, count_by_cause
from tests.soak.clients import Answer
from tests.soak.faults import Strike
from tests.soak.ledger import Ledger
from tests.soak.plan import AT_RANDOM, DATABASE, KILL, Fault, Operation, Posting, make_plan
from tests.soak.visits import Visit

DEPOSIT = Posting("deposit", account=1, amount=50)
CRASH = Strike(Fault(DATABASE, AT_RANDOM), began_at=100, repaired_at=105)
KILL_OF_THE_WRITER = Strike(Fault(KILL, AT_RANDOM), began_at=200, worker=7)
RUN = Visit("key", "writer", server=1, worker=7, arrived_at=0, began_at=0)


def success(receipt, nonce="first", **details):
    return Answer(201, json.dumps({"receipts": [receipt], "nonce": nonce}).encode(), **details)


def problem(status, code, retryable, **details):
    return Answer(status, json.dumps({"code": code, "retryable": retryable}).encode(), **details)


def unknown(retryable=False):
    return problem(409, "IDEMPOTENCY_OUTCOME_UNKNOWN", retryable)


def unavailable(**details):
    return problem(503, "IDEMPOTENCY_STORE_UNAVAILABLE", retryable=True, **details)


def entry(receipt, posting=DEPOSIT):
    return SimpleNamespace(receipt=receipt, request="writer", worker=7, **posting._asdict())


def kinds_found(
    answers=None, entries=None, balance=50, case=None, may_leave_a_case=True, visits=(), **more
):
    """Check a sound history of one deposit, but for what the arguments change."""
    answers = [success("a")] if answers is None else answers
    entries = [entry("a")] if entries is None else entries
    operation = Operation("key", "/deposits", [DEPOSIT], may_leave_a_case, answers=answers, **more)
    cases = [] if case is None else [Case(operation, case)]
    ledger = Ledger(entries, {1: balance})
    return {kind for kind, _ in checker.check([operation], ledger, cases, [CRASH], {"key": visits})}


@pytest.mark.parametrize(
    "history",
    [
        {"answers": [Answer(None), unavailable(), success("a"), success("a")]},
        {"answers": [Answer(500, asked_to_raise=True), unknown()], "case": ["a"]},
        {"answers": [Answer(500, database_failed=True), unknown()], "case": ["a"]},
        {"answers": [success("a"), unknown()], "case": ["a"]},
        {"answers": [unknown(), success("a")]},
        {"answers": [success("a", sent_at=99, heard_at=101), success("a", nonce="second")]},
    ],
    ids=["retries", "exception", "crash", "response lost", "late finisher", "answered afresh"],
)
def test_sound_history_passes(history):
    assert kinds_found(**history) == set()


@pytest.mark.parametrize(
    ("kind", "history"),
    [
        (checker.LOST, {"entries": [], "balance": 0}),
        (checker.LOST, {"entries": [entry("a", DEPOSIT._replace(amount=5))], "balance": 5}),
        (checker.STUCK, {"answers": [unavailable()], "entries": [], "balance": 0}),
        (checker.STUCK, {"given_up": True}),
        (checker.TWO_SUCCESSES, {"answers": [success("a"), success("a", nonce="second")]}),
        (checker.WRONG_ENTRY, {"entries": [entry("a"), entry("b", Posting("other", 1, 0))]}),
        (checker.WRONG_BALANCE, {"balance": 100}),
        (checker.WRONG_ANSWER, {"answers": [Answer(500), success("a")]}),
        (checker.WRONG_ANSWER, {"answers": [Answer(422), success("a")]}),
        (checker.WRONG_ANSWER, {"answers": [unknown(retryable=True)], "case": ["a"]}),
        (
            checker.WRONG_ANSWER,
            {"answers": [unavailable(request="writer"), unknown()], "case": ["a"]},
        ),
        (checker.WRONG_ANSWER, {"answers": [unknown(), success("a")], "may_leave_a_case": False}),
        (checker.NEEDLESS_CASE, {"answers": [unknown()], "case": [], "entries": [], "balance": 0}),
        (checker.WRONG_CASE, {"answers": [unknown()], "case": ["a", "b"]}),
        (checker.WRONG_CASE, {"answers": [success("a"), unknown()]}),
        (checker.WRONG_CASE, {"case": ["a"]}),
        (checker.RAN_TWICE, {"visits": [RUN, RUN], "runs_at_most_once": True}),
    ],
)
def test_violation_is_found(kind, history):
    assert kinds_found(**history) == {kind}


@pytest.mark.parametrize("history", [{}, {"answers": [unknown()], "case": ["a"]}])
def test_double_is_found_beside_a_success_or_a_case(history):
    assert checker.DOUBLED in kinds_found(entries=[entry("a"), entry("b")], **history)


def test_any_case_is_needless_where_the_response_commits_with_the_writes():
    history = {"answers": [unknown()], "case": ["a"], "may_leave_a_case": False}

    assert checker.NEEDLESS_CASE in kinds_found(**history)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Answer(None, sent_at=99, heard_at=201), KILL_OF_THE_WRITER.fault),
        (Answer(500, asked_to_raise=True), EXCEPTION),
        (Answer(500, database_failed=True, sent_at=99, heard_at=101), CRASH.fault),
        (success("a", sent_at=99, heard_at=99.5), CRASH.fault),
        (Answer(500, database_failed=True, sent_at=110, heard_at=111), OTHER),
    ],
)
def test_case_is_owed_to_what_befell_its_writer(answer, cause):
    answers = [unavailable(), answer._replace(request="writer"), unknown()]
    case = Case(Operation("key", "/deposits", [DEPOSIT], answers=answers), ["a"])

    counts = count_by_cause([case], Ledger([entry("a")], {}), [CRASH, KILL_OF_THE_WRITER])

    assert counts == {cause: 1}


def test_the_seed_decides_the_plan():
    assert make_plan(200, seed=1, fault_every=10) == make_plan(200, seed=1, fault_every=10)
    assert make_plan(200, seed=1, fault_every=10) != make_plan(200, seed=2, fault_every=10)
