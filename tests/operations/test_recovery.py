"""Recovery cases: attempts that are not run again until an operator has settled them."""

from contextlib import suppress

import pytest
import sqlalchemy as sa
from flask import abort, redirect

from flask_idem.testing import expire_keys
from tests.support.bank import KEY, SERVERS, THREE, UNKNOWN, Gate, is_replay, problem

pytestmark = pytest.mark.databases("memory", *THREE)


@pytest.fixture(params=[None, False], ids=["default", "atomic=False"])
def atomic(request):
    return request.param


@pytest.fixture
def case(bank, atomic):
    bank.route(atomic=atomic)(lambda: bank.pay() if bank.runs > 1 else bank.pay() and abort(502))
    bank.post()
    (case,) = bank.cases()
    return case


@pytest.mark.parametrize("view", [lambda: ({}, 201), lambda: redirect("/sent")])
def test_a_success_or_any_redirect_replays(bank, view):
    bank.route(atomic=False)(view)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert bank.cases() == []


def test_a_failure_becomes_a_case_that_is_never_rerun_or_swept(bank, case, atomic):
    shown_key = KEY if atomic is False else None
    assert (case["route"], case["caller"], case["key"]) == ("POST /pay", ["ann"], shown_key)
    assert (KEY.encode() in bank.stored_bytes()) == bool(shown_key)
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


def test_under_atomic_false_a_refusal_is_stored_unless_it_is_kept(bank):
    bank.route(atomic=False)(lambda: abort(404))
    bank.route("/keep", atomic=False, on_refusal="keep")(lambda: bank.pay() and abort(400))
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert [is_replay(bank.post("/keep", key="keep")) for _ in range(2)] == [False, False]


def test_a_case_says_what_each_commit_wrote(bank):
    @bank.route()
    def view():
        bank.add(1), bank.add(2)
        with suppress(LookupError), bank.session.begin_nested():
            bank.run("DELETE FROM idempotency_reservations WHERE owner = 0")
            bank.session.execute(bank.db.insert(bank.Payment).values(id=9, amount=9))
            raise LookupError
        bank.session.commit()
        bank.Payment.query.count(), bank.session.commit()
        bank.run("UPDATE payment SET reference = 'private' WHERE id = 1")
        bank.session.commit()
        bank.add(3), bank.session.flush()
        abort(500)

    bank.post()
    assert bank.cases()[0]["commits"] == [{"payment": ["1", "2"]}, {"payment": []}]
    assert "payment [1, 2], payment" in bank.cli("cases").stdout
    assert b"private" not in bank.stored_bytes()


def test_many_cases_are_resolved_by_route_and_time(bank):
    for path in ("/pay", "/other"):
        bank.route(path)(lambda: bank.pay() and abort(500))
    for key in ("old", "a", "b"):
        bank.post(key=key)
        if key == "old":
            bank.sql("UPDATE idempotency_records SET written_at = 86400000")
    bank.post("/other", key="other")
    recent = ["resolve", "--route", "POST /pay", "--since", "1970-01-03", "--status", "202"]
    assert (bank.cli(*recent, input="n\n").exit_code, len(bank.cases())) == (1, 4)
    assert bank.cli(*recent, "--yes").exit_code == 0
    assert [bank.post(key=key).status_code for key in ("old", "a", "b")] == [409, 202, 202]
    assert bank.cli("resolve", "--free").exit_code == 2
    assert bank.cli("resolve", "--until", "soon", "--free").exit_code == 2
    assert (
        bank.cli("resolve", "--until", "1970-01-02T02:00+01:00", "--free", "--yes").exit_code == 0
    )
    assert [case["route"] for case in bank.cases()] == ["POST /other"]


@pytest.mark.databases("postgresql")
def test_a_database_error_invites_a_retry_only_if_nothing_was_left(make_bank):
    bank = make_bank(TESTING=False)
    conflict = "DO $$ BEGIN RAISE serialization_failure; END $$"
    bank.route()(lambda: bank.pay() and bank.run(conflict))
    bank.route("/clean")(lambda: bank.add() and bank.run(conflict))
    assert bank.post("/clean").json["retryable"]
    assert (bank.post().status_code, problem(bank.post())) == (500, UNKNOWN)


def test_an_operator_frees_the_key(bank, case):
    assert bank.cli("resolve", case["id"], "--free").exit_code == 0
    assert (bank.post().status_code, bank.runs, bank.cases()) == (201, 2, [])


def test_an_operator_supplies_the_outcome(bank, case):
    outcome = ["--status", "201", "--body", '{"id": 1}', "--header", "Location: /payments/1"]
    for wrong in ([], ["--free", *outcome], ["--status", "201", "--body", "{"]):
        assert bank.cli("resolve", case["id"], *wrong).exit_code == 2
    assert [bank.cli("resolve", case["id"], *outcome).exit_code for _ in range(2)] == [0, 1]
    retry = bank.post()
    assert (retry.status_code, retry.json, retry.location) == (201, {"id": 1}, "/payments/1")
    assert bank.sql("SELECT expires_at - written_at FROM idempotency_records") == [(86_400_000,)]


@pytest.mark.databases("sqlite", *SERVERS)
def test_a_running_attempt_is_no_case_and_a_lapsed_one_can_still_finish(bank, atomic):
    gate = Gate()
    bank.route(atomic=atomic)(lambda: [bank.pay(), gate.wait()][0])
    with gate.holding(bank.post) as first:
        assert bank.amounts() == [5]
        assert (problem(bank.post())[1], bank.cases()) == ("IDEMPOTENCY_KEY_IN_PROGRESS", [])
        bank.lapse_reservations()
        assert problem(bank.post()) == UNKNOWN
    assert first.result().json == bank.post().json == {"id": 1}


@pytest.mark.databases("postgresql")
def test_a_lock_timeout_in_autocommit_invites_no_retry_if_it_leaves_a_case(make_bank):
    options = {"isolation_level": "AUTOCOMMIT", "connect_args": {"options": "-c lock_timeout=100"}}
    bank = make_bank(TESTING=False, SQLALCHEMY_ENGINE_OPTIONS=options)
    bank.sql("INSERT INTO payment (amount) VALUES (0)")
    bank.route()(lambda: bank.run("UPDATE payment SET amount = amount + 1") and {})
    with bank.engine.connect().execution_options(isolation_level="READ COMMITTED") as rival:
        rival.execute(sa.text("UPDATE payment SET amount = 7"))
        first = bank.post()
    assert (first.status_code, len(bank.cases())) in [(503, 0), (500, 1)]
