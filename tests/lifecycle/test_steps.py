from contextlib import suppress

import pytest
from flask import abort

from flask_idem import UsageError, attempt
from flask_idem.testing import expire_keys
from tests.support.bank import EVERYWHERE, SERVERS, THREE, UNKNOWN, Gate, is_replay, problem

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*EVERYWHERE)]


def step(bank, amount, calls=None):
    def function():
        bank.add(amount)
        if calls is not None:
            calls.append(amount)
        return (amount, bank.runs)

    return attempt.step(f"pay {amount}", function)


def test_a_retry_resumes_after_the_committed_steps(bank):
    calls = []

    @bank.route(atomic=True)
    def view():
        first = step(bank, 1, calls)
        if bank.runs == 1:
            abort(502)
        second = step(bank, 2, calls)
        bank.pay(3)
        return [first, second], 500 if bank.runs == 2 else 201

    assert [bank.post().status_code for _ in range(2)] == [502, 500]
    assert bank.amounts() == [1, 2]
    assert bank.post(json={"other": "request"}).status_code == 422
    assert bank.post().json == [[1, 1], [2, 2]]
    assert is_replay(bank.post())
    assert (calls, bank.amounts()) == ([1, 2], [1, 2, 3])


def test_a_step_that_raises_is_undone_even_if_the_view_carries_on(bank):
    called = []

    def failing():
        bank.pay(9)
        attempt.on_commit(lambda: called.append(9))
        raise LookupError

    @bank.route()
    def view():
        with suppress(LookupError):
            attempt.step("first choice", failing)
        attempt.step(
            "fallback", lambda: attempt.on_commit(lambda: called.append(1)) and bank.pay(1)
        )
        abort(500)

    bank.post()
    assert (bank.amounts(), called) == ([1], [1])


def test_what_is_pending_after_a_step_is_undone_before_a_hook_can_commit_it(bank):
    bank.app.after_request(lambda response: bank.session.commit() or response)
    bank.route(commit=True)(lambda: step(bank, 1) and bank.add(2) and ("", 502))
    bank.post()
    assert bank.amounts() == [1]


def test_a_refusal_after_the_steps_is_stored_and_one_before_them_is_not(bank):
    @bank.route()
    def view():
        if bank.runs == 2:
            return "", 402  # As a check for the funds would, which the step has taken.
        step(bank, 1)
        return abort(502) if bank.runs == 1 else bank.pay(-1) and abort(409)

    assert [bank.post().status_code for _ in range(4)] == [502, 402, 409, 409]
    assert (bank.runs, bank.amounts()) == (3, [1, -1])


@pytest.mark.databases(*THREE)
def test_a_step_is_visible_as_soon_as_it_returns(bank):
    bank.route()(lambda: attempt.step("pay", bank.pay) and bank.amounts())
    assert bank.post().json == [5]


@pytest.mark.parametrize(
    "view",
    [
        lambda bank: bank.add(2) and step(bank, 1),
        lambda bank: bank.pay(2) and step(bank, 1),
        lambda bank: step(bank, 1) and bank.pay(2),
    ],
    ids=["uncommitted before", "before", "after"],
)
def test_a_write_outside_the_steps_makes_a_failure_a_case(bank, view):
    bank.route()(lambda: view(bank) and abort(502))
    bank.post()
    assert (problem(bank.post()), sorted(bank.amounts())) == (UNKNOWN, [1, 2])

    bank.sql("DELETE FROM payment WHERE amount = 2")
    bank.cli("resolve", bank.cases()[0]["id"], "--free")
    bank.post()
    assert bank.amounts().count(1) == 1


@pytest.mark.databases("mariadb")
def test_a_procedure_may_commit_so_it_is_no_part_of_its_step(bank):
    bank.sql("CREATE PROCEDURE debit() INSERT INTO payment (amount) VALUES (5)")
    bank.route()(
        lambda: attempt.step("debit", lambda: bank.run("CALL debit()") and 1) and ("", 502)
    )
    assert [bank.post().status_code for _ in range(2)] == [502, 409]
    assert bank.amounts() == [5]


@pytest.mark.databases("sqlite", *SERVERS)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_overtaken_attempt_cannot_commit_a_step(bank, steps_before):
    first, second = Gate(), Gate()

    @bank.route()
    def view():
        run = bank.runs
        for amount in range(steps_before):
            step(bank, amount)
        first.wait()
        with suppress(Exception):
            step(bank, 7)
        if run == 2:
            second.wait()
        return {"run": run}

    with first.holding(bank.post) as overtaken:
        bank.lapse_reservations()
        with second.holding(bank.post):
            first.open()
            assert overtaken.result().status_code == 409
    assert bank.post().json == {"run": 2}
    assert bank.amounts() == [*range(steps_before), 7]


@pytest.mark.databases("sqlite")
def test_a_completion_that_loses_straight_after_a_step_leaves_no_lock(bank):
    gate = Gate()
    bank.route()(lambda: step(bank, 1) and (gate.wait() or {}))
    with gate.holding(bank.post) as overtaken:
        bank.lapse_reservations()
        bank.post()
    assert is_replay(overtaken.result())
    assert bank.post(key="another").status_code == 200


@pytest.mark.databases("memory")
@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda bank: bank.add() and step(bank, 1), "wrote before step"),
        (lambda bank: bank.pay() and step(bank, 1), "wrote before step"),
        (lambda bank: attempt.step("outer", lambda: step(bank, 1)), "inside another"),
        (lambda bank: [attempt.step("loop", dict) for _ in range(2)], "its own name"),
        (lambda bank: attempt.step("model", bank.add), "must be JSON"),
    ],
)
def test_misuse(bank, misuse, cause):
    bank.route(atomic=True)(lambda: misuse(bank))
    with pytest.raises(UsageError, match=cause):
        bank.post()
    assert bank.amounts() == []


@pytest.mark.databases("memory")
def test_without_a_key_a_step_just_runs(bank):
    bank.route(required=False)(lambda: step(bank, 1))
    assert [bank.post(key=None).json for _ in range(2)] == [[1, 1], [1, 2]]
    assert (bank.amounts(), bank.count("records")) == ([1, 1], 0)


@pytest.mark.databases(*THREE)
@pytest.mark.parametrize("atomic", [None, True])
@pytest.mark.parametrize("change", ["renamed", "dropped"])
def test_a_changed_sequence_of_steps_becomes_a_case(bank, change, atomic):
    refunds = []

    @bank.route(atomic=atomic)
    def view():
        if bank.runs == 1:
            return step(bank, 1) and abort(502)
        try:
            return step(bank, 2) if change == "renamed" else {}
        except Exception:
            refunds.append(1)

    bank.post()
    assert problem(bank.post()) == problem(bank.post()) == UNKNOWN
    assert (bank.amounts(), bank.runs, refunds) == ([1], 2, [])
    assert [(case["kind"], case["steps"]) for case in bank.cases()] == [
        ("changed steps", ["pay 1"])
    ]


@pytest.mark.databases(*THREE)
@pytest.mark.parametrize("expiry", ["NULL", "1"], ids=["as stored now", "as format 1 stored it"])
def test_unfinished_steps_are_listed_and_never_swept(bank, expiry):
    bank.route()(lambda: step(bank, 1) and (abort(502) if bank.runs == 1 else {}))
    bank.post()
    assert bank.cases() == []  # A retry may yet come.
    bank.sql(f"UPDATE idempotency_records SET written_at = 0, expires_at = {expiry}")
    expire_keys(bank.app)
    bank.cli("sweep")
    (case,) = bank.cases()
    assert (case["kind"], case["caller"], case["steps"]) == ("unfinished steps", ["ann"], ["pay 1"])
    assert "already resumes" in bank.cli("resolve", case["id"], "--free").output
    assert (bank.post().status_code, bank.amounts(), bank.cases()) == (200, [1], [])
