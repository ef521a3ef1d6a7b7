"""`attempt.on_commit` and `attempt.derived_key`."""

from contextlib import suppress

import pytest
from flask import abort, redirect, request

from flask_idem import attempt, policies
from tests.support.bank import EVERYWHERE, THREE, is_replay, problem

pytestmark = [pytest.mark.any_session, pytest.mark.databases("sqlite")]


@pytest.mark.databases(*EVERYWHERE)
def test_on_commit_runs_once_after_the_real_commit(bank):
    seen = []

    @bank.route(atomic=True)
    def view():
        response, _ = bank.pay()
        attempt.on_commit(lambda: seen.append(bank.amounts()))
        attempt.on_commit(lambda: bank.pay(6))
        return response, 500 if bank.runs == 1 else 201

    for _ in range(3):
        bank.post()
    assert (seen, bank.amounts()) == ([[5]], [5, 6])


@pytest.mark.parametrize(("key", "atomic"), [("key", None), ("key", True), (None, None)])
def test_on_commit_shares_the_fate_of_the_writes_before_it(bank, key, atomic):
    called = []

    def write_then_register(name):
        bank.add()
        bank.session.flush()
        attempt.on_commit(lambda: called.append(name))

    @bank.route(required=False, atomic=atomic)
    def view():
        attempt.on_commit(lambda: called.append("before a rollback of everything"))
        bank.add()
        bank.session.rollback()
        write_then_register("committed")
        with suppress(LookupError), bank.session.begin_nested():
            write_then_register("savepoint rolled back")
            raise LookupError
        with suppress(LookupError), bank.session.begin_nested():
            attempt.on_commit(lambda: called.append("first in a savepoint that is rolled back"))
            raise LookupError
        with bank.session.begin_nested():
            write_then_register("savepoint released")
        bank.session.commit()
        bank.Payment.query.count()
        attempt.on_commit(lambda: called.append("before an unrelated rollback"))
        bank.run("DELETE FROM payment")
        attempt.on_commit(lambda: called.append("after a statement that is rolled back"))
        write_then_register("rolled back")
        bank.session.rollback()
        attempt.on_commit(lambda: called.append("after the commit"))
        write_then_register("closed")
        bank.session.close()
        return {}

    bank.post(key=key)
    assert called == [
        "committed",
        "savepoint released",
        "before an unrelated rollback",
        "after the commit",
    ]


@pytest.mark.parametrize(("on_refusal", "calls"), [("keep", [1]), ("undo", [])])
def test_on_commit_follows_on_refusal(bank, on_refusal, calls):
    called = []

    @bank.route(on_refusal=on_refusal)
    def view():
        bank.pay()
        attempt.on_commit(lambda: called.append(1))
        return "", 403

    bank.post()
    assert called == calls


def test_a_stored_refusal_drops_the_callbacks_of_its_discarded_writes(bank):
    called = []

    @bank.route(policy=policies.WALLET)
    def view():
        attempt.on_commit(lambda: called.append(1))
        bank.add()
        bank.session.flush()
        return "", 402

    assert (bank.post(json={"operationId": 1}).status_code, called) == (402, [])


@pytest.mark.parametrize("key", ["key", None])
def test_a_callback_outlives_a_failure_and_commits_no_half_done_work(bank, key):
    @bank.route(required=False)
    def view():
        bank.pay(1)
        attempt.on_commit(lambda: bank.pay(2))
        bank.add(3)
        return "", 500

    bank.post(key=key)
    assert bank.amounts() == [1, 2]


def test_a_redirect_with_a_callback_is_an_outcome(bank):
    called = []
    bank.route()(lambda: attempt.on_commit(lambda: called.append(1)) and redirect("/sent"))
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert called == [1]


def test_a_failing_callback_is_logged_and_the_response_stands(bank, caplog):
    @bank.route()
    def view():
        attempt.on_commit(lambda: bank.pay(None))
        attempt.on_commit(lambda: bank.pay(6))
        return bank.pay()

    assert bank.post().status_code == 201
    assert is_replay(bank.post())
    assert bank.amounts() == [5, 6]
    assert "IntegrityError" in caplog.text


@pytest.mark.parametrize("commits", [True, False])
def test_a_callback_waits_for_the_apps_later_commit(bank, commits):
    seen = []
    bank.app.after_request(lambda response: (commits and bank.session.commit()) or response)

    @bank.route()
    def view():
        attempt.on_commit(lambda: seen.append(bank.amounts()))
        bank.add()
        attempt.on_commit(lambda: seen.append(request.path))
        return {}

    bank.post()
    assert seen == ([[5], "/pay"] if commits else [])


def test_the_response_is_stored_before_a_callback_runs(bank):
    states = []

    @bank.route()
    def view():
        bank.pay()
        attempt.on_commit(lambda: states.extend(bank.sql("SELECT state FROM idempotency_records")))
        return [bank.Payment.query.count()]

    bank.post()
    assert states == [("done",)]


@pytest.mark.parametrize("in_a_view", [True, False])
def test_a_callback_registers_another(bank, in_a_view):
    seen = []

    def invoice():
        bank.add(2)
        attempt.on_commit(lambda: seen.append(bank.amounts()))
        bank.session.commit()
        attempt.on_commit(lambda: seen.append("last"))

    def order():
        with bank.session.begin():
            attempt.on_commit(invoice)
            bank.add(1)
        return {}

    if in_a_view:
        bank.route()(order)
        bank.post()
    else:
        with bank.app.app_context():
            order()
    assert seen == [[1, 2], "last"]


def test_outside_a_request(bank):
    seen = []
    with bank.app.app_context():
        attempt.on_commit(lambda: seen.append(bank.amounts()))
        assert (bank.pay(), seen) == (({"id": 1}, 201), [[5]])
        attempt.on_commit(lambda: seen.append("at once"))
        bank.run("DELETE FROM payment")
        attempt.on_commit(lambda: seen.append("rolled back"))
        bank.session.rollback()
        bank.pay()
    assert seen == [[5], "at once"]


def test_a_derived_key_depends_on_the_caller_the_key_and_the_name_alone(bank):
    @bank.route(required=False)
    def view():
        attempt.free()
        return attempt.derived_key(request.json["name"])

    def derive(name="charge", amount=5, **options):
        return bank.post(json={"name": name, "amount": amount}, **options).text

    assert derive() == derive() == derive(amount=6)
    others = [derive("refund"), derive(caller="bob"), derive(key="other")]
    assert len({derive(), *others, derive(key=None), derive(key=None)}) == 6


@pytest.mark.databases("memory", *THREE)
@pytest.mark.parametrize("atomic", [None, True])
def test_a_derived_key_binds_the_request_whatever_is_rolled_back(bank, atomic):
    @bank.route(atomic=atomic)
    def view():
        bank.add()
        bank.session.flush()
        attempt.derived_key("charge")
        return abort(502) if bank.runs == 1 else bank.pay(6)

    bank.post()
    assert problem(bank.post(json={"amount": 6})) == (422, "IDEMPOTENCY_KEY_REUSED")
    assert [bank.post().status_code, bank.amounts(), bank.count("records")] == [201, [5, 6], 1]


@pytest.mark.databases("postgresql", "mariadb")
def test_a_derived_key_is_bound_before_it_is_returned_and_a_step_still_commits(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "REPEATABLE READ"})

    def charge():
        bank.Payment.query.count()
        attempt.derived_key("charge")
        bank.add()
        with bank.engine.connect() as onlooker:
            return list(onlooker.exec_driver_sql("SELECT state FROM idempotency_records").scalars())

    bank.route()(lambda: attempt.step("charge", charge))
    assert (bank.post().json, bank.amounts()) == (["bound"], [5])


def test_free_does_not_unbind_what_an_earlier_attempt_has_sent(bank):
    @bank.route()
    def view():
        attempt.derived_key("charge")
        return (attempt.free() if bank.runs > 1 else None) or ("", 502)

    bank.post(), bank.post()
    assert bank.post(json={}).status_code == 422
