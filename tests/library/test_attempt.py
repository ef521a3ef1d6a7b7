"""`attempt.on_commit` and `attempt.derived_key`."""

from contextlib import suppress

import pytest
from flask import redirect, request

from flask_idem import attempt, policies
from tests.support.bank import EVERYWHERE, is_replay

pytestmark = pytest.mark.databases("sqlite")


@pytest.mark.databases(*EVERYWHERE)
def test_on_commit_runs_once_after_the_real_commit(bank):
    seen = []

    @bank.route()
    def view():
        response, _ = bank.pay()
        attempt.on_commit(lambda: seen.append(bank.amounts()))
        attempt.on_commit(lambda: bank.pay(6))
        return response, 500 if bank.runs == 1 else 201

    for _ in range(3):
        bank.post()
    assert (seen, bank.amounts()) == ([[5]], [5, 6])


@pytest.mark.parametrize("key", ["key", None])
def test_on_commit_shares_the_fate_of_the_writes_before_it(bank, key):
    called = []

    def write_then_register(name):
        bank.add()
        bank.session.flush()
        attempt.on_commit(lambda: called.append(name))

    @bank.route(required=False)
    def view():
        attempt.on_commit(lambda: called.append("before a rollback of everything"))
        bank.add()
        bank.session.rollback()
        write_then_register("committed")
        with suppress(LookupError), bank.session.begin_nested():
            write_then_register("savepoint rolled back")
            raise LookupError
        with bank.session.begin_nested():
            write_then_register("savepoint released")
        bank.session.commit()
        attempt.on_commit(lambda: called.append("between a commit and a rollback"))
        write_then_register("rolled back")
        bank.session.rollback()
        attempt.on_commit(lambda: called.append("after the commit"))
        write_then_register("closed")
        bank.session.close()
        return {}

    bank.post(key=key)
    assert called == ["committed", "savepoint released", "after the commit"]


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


def test_with_no_key_a_callback_does_not_commit_half_done_work(bank):
    @bank.route(required=False)
    def view():
        bank.pay(1)
        attempt.on_commit(lambda: bank.pay(2))
        bank.add(3)
        return "", 500

    bank.post(key=None)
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


def test_a_derived_key_depends_on_the_caller_the_key_and_the_name_alone(bank):
    bank.route(required=False)(lambda: (attempt.derived_key(request.json["name"]), 500))

    def derive(name="charge", amount=5, **options):
        return bank.post(json={"name": name, "amount": amount}, **options).text

    assert derive() == derive() == derive(amount=6)
    others = [derive("refund"), derive(caller="bob"), derive(key="other")]
    assert len({derive(), *others, derive(key=None), derive(key=None)}) == 6
