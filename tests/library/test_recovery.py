"""`atomic=False`: at most once, with an operator to settle what is in doubt."""

import json

import pytest
from flask import abort, redirect

from flask_idem import UsageError
from flask_idem.testing import expire_keys
from tests.support.bank import EVERYWHERE, KEY, SERVERS, Gate, is_replay, problem

pytestmark = pytest.mark.databases(*EVERYWHERE)

UNKNOWN = (409, "IDEMPOTENCY_OUTCOME_UNKNOWN")


def cases(bank):
    return json.loads(bank.cli("cases", "--json").stdout)


@pytest.fixture
def case(bank):
    bank.route(atomic=False)(lambda: bank.pay() if bank.runs > 1 else bank.pay() and abort(502))
    bank.post()
    (case,) = cases(bank)
    return case


@pytest.mark.parametrize("view", [lambda: ({}, 201), lambda: redirect("/sent")])
def test_a_success_or_any_redirect_replays(bank, view):
    bank.route(atomic=False)(view)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert cases(bank) == []


def test_a_failure_becomes_a_case_that_is_never_rerun_or_swept(bank, case):
    assert (case["route"], case["caller"], case["key"]) == ("POST /pay", ["ann"], KEY)
    expire_keys(bank.app)
    bank.cli("sweep")
    assert bank.cli("forget", "--id", case["id"], "--yes").exit_code == 1
    retry = bank.post()
    assert (problem(retry), retry.json["retryable"]) == (UNKNOWN, False)
    assert (bank.runs, bank.amounts()) == (1, [5])


def test_an_exception_is_a_case_whatever_its_handler_answers(bank):
    bank.app.register_error_handler(TimeoutError, lambda _: ("", 400))

    @bank.route(atomic=False)
    def view():
        raise TimeoutError

    assert bank.post().status_code == 400
    assert problem(bank.post()) == UNKNOWN


def test_a_refusal_frees_the_key_unless_it_wrote_without_on_refusal(bank):
    bank.route("/clean", atomic=False)(lambda: abort(400))
    bank.route("/keep", atomic=False, on_refusal="keep")(lambda: bank.pay() and abort(400))
    bank.route(atomic=False)(lambda: bank.pay() and abort(400))
    assert [bank.post(path).status_code for path in ["/clean", "/keep"] * 2] == [400] * 4
    with pytest.raises(UsageError, match="on_refusal"):
        bank.post()
    assert problem(bank.post()) == UNKNOWN


def test_an_operator_frees_the_key(bank, case):
    assert bank.cli("resolve", case["id"], "--free").exit_code == 0
    assert (bank.post().status_code, bank.runs, cases(bank)) == (201, 2, [])


def test_an_operator_supplies_the_outcome(bank, case):
    outcome = ["--status", "201", "--body", '{"id": 1}', "--header", "Location: /payments/1"]
    for wrong in ([], ["--free", *outcome], ["--status", "201", "--body", "{"]):
        assert bank.cli("resolve", case["id"], *wrong).exit_code == 2
    assert [bank.cli("resolve", case["id"], *outcome).exit_code for _ in range(2)] == [0, 1]
    retry = bank.post()
    assert (retry.status_code, retry.json, retry.location) == (201, {"id": 1}, "/payments/1")
    assert bank.sql("SELECT expires_at - written_at FROM idempotency_records") == [(86_400_000,)]


@pytest.mark.databases("sqlite", *SERVERS)
def test_a_running_attempt_is_no_case_and_a_lapsed_one_can_still_finish(bank):
    gate = Gate()
    bank.route(atomic=False)(lambda: [bank.pay(), gate.wait()][0])
    with gate.holding(bank.post) as first:
        assert bank.amounts() == [5]
        assert (problem(bank.post())[1], cases(bank)) == ("IDEMPOTENCY_KEY_IN_PROGRESS", [])
        bank.lapse_reservations()
        assert problem(bank.post()) == UNKNOWN
    assert first.result().json == bank.post().json == {"id": 1}
