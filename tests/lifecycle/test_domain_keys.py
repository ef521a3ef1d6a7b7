from contextlib import suppress
from datetime import timedelta

import pytest
import sqlalchemy as sa
from flask import request

from flask_idem import IdempotencyError, UsageError, attempt, policies
from flask_idem.testing import expire_keys
from tests.support.bank import EVERYWHERE, SERVERS, in_parallel, problem

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*EVERYWHERE)]


def award(bank, trigger=1, name="award"):
    def grant():
        payment = bank.add()
        bank.session.flush()
        return {"id": payment.id}

    return bank.idem.once(name, trigger, grant)


def test_once_across_http_keys_callers_and_expiry(make_bank):
    bank = make_bank()

    @bank.route()
    def view():
        result = award(bank, request.json)
        bank.session.commit()
        return result._asdict()

    assert bank.post(json=7).json == {"value": {"id": 1}, "ran": True}
    again = [bank.post(json="7", key="other"), bank.post(json=7, caller="bob")]
    expire_keys(bank.app)
    bank.cli("sweep")
    again.append(bank.post(json=7))
    assert [answer.json for answer in again] == [{"value": {"id": 1}, "ran": False}] * 3
    assert bank.amounts() == [5]


def test_it_is_undone_with_a_failed_attempt(bank):
    bank.route(atomic=True)(
        lambda: award(bank) and (bank.session.commit() or "", 500 if bank.runs == 1 else 200)
    )
    bank.post(), bank.post()
    assert bank.amounts() == [5]


def test_from_a_worker_it_follows_the_callers_transaction(bank):
    with bank.app.app_context():
        assert award(bank).ran
        bank.session.rollback()
        assert [award(bank).ran, award(bank).ran, award(bank, name="bonus").ran] == [
            True,
            False,
            True,
        ]
        assert [bank.idem.once("quiet", 1, lambda: None) for _ in range(2)] == [
            (None, True),
            (None, False),
        ]
        bank.session.commit()
    assert bank.amounts() == [5, 5]


@pytest.mark.parametrize("failure", [lambda bank: 1 / 0, lambda bank: bank.add(None) and None])
@pytest.mark.parametrize("earlier", [[], [1]], ids=["first in its transaction", "after a write"])
def test_a_function_that_fails_leaves_the_key_free_even_if_the_caller_commits(
    bank, failure, earlier
):
    with bank.app.app_context():
        for amount in earlier:
            bank.add(amount)
        with suppress(ZeroDivisionError, sa.exc.DBAPIError):
            bank.idem.once("award", 1, lambda: bank.add(9) and failure(bank))
        bank.session.commit()
        assert award(bank).ran
        bank.session.commit()
    assert bank.amounts() == [*earlier, 5]


@pytest.mark.databases("sqlite")
def test_a_function_that_fails_takes_no_earlier_callback_along(bank):
    called = []
    with bank.app.app_context():
        attempt.on_commit(lambda: called.append(True))
        with suppress(ZeroDivisionError):
            bank.idem.once("award", 1, lambda: 1 / 0)
        bank.pay()
    assert called == [True]


@pytest.mark.databases("sqlite")
def test_a_function_that_fails_leaves_loaded_objects_loaded(make_bank):
    bank = make_bank(session_options={"expire_on_commit": False})
    with bank.app.app_context():
        payment = bank.add()
        bank.session.commit()
        with suppress(ZeroDivisionError):
            bank.idem.once("award", 1, lambda: 1 / 0)
        assert not sa.inspect(payment).expired


@pytest.mark.databases("sqlite", "postgresql", "psycopg2", "mariadb")
@pytest.mark.parametrize("by_statement", [False, True])
def test_it_does_not_claim_to_have_run_in_a_transaction_that_was_rolled_back(bank, by_statement):
    def roll_back():
        bank.run("ROLLBACK") if by_statement else bank.session.connection().connection.rollback()

    with bank.app.app_context():
        with pytest.raises(UsageError, match="rolled back"):
            bank.idem.once("award", 1, roll_back)
        bank.session.commit()
    assert bank.count("records") == 0


@pytest.mark.databases("postgresql")
def test_it_does_not_claim_to_have_run_in_a_transaction_that_has_failed(bank):
    def swallow_an_error():
        with suppress(sa.exc.DBAPIError):
            bank.run("SELECT 1 / 0")

    with bank.app.app_context(), pytest.raises(sa.exc.DBAPIError):
        bank.idem.once("award", 1, swallow_an_error)


@pytest.mark.databases("postgresql", "mariadb")
def test_it_refuses_a_session_that_autocommits(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "AUTOCOMMIT"})
    with bank.app.app_context(), pytest.raises(UsageError, match="AUTOCOMMIT"):
        award(bank)
    assert (bank.amounts(), bank.count("records")) == ([], 0)


ENDINGS = {
    "commit": lambda session: session.commit(),
    "rollback": lambda session: session.rollback(),
    "the transaction's commit": lambda session: session.get_transaction().commit(),
    "commit under a savepoint": lambda session: session.begin_nested() and session.commit(),
}


@pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)
@pytest.mark.parametrize("after_a_read", [False, True])
def test_the_function_may_not_end_the_transaction(bank, end, after_a_read):
    with bank.app.app_context():
        if after_a_read:
            bank.run("SELECT 1")
        with pytest.raises(UsageError, match="must not commit or roll back"):
            bank.idem.once("award", 1, lambda: bank.add() and end(bank.session()))
        bank.session.commit()
    assert (bank.amounts(), bank.count("records")) == ([], 0)


def test_the_function_may_use_savepoints_and_other_domain_keys(bank):
    def grant():
        with bank.session.begin_nested():
            bank.add(1)
        return award(bank, name="inner").ran

    with bank.app.app_context():
        assert bank.idem.once("outer", 1, grant) == (True, True)
        bank.session.commit()
    assert (bank.amounts(), bank.count("records")) == ([1, 5], 2)


@pytest.mark.databases("sqlite", *SERVERS)
def test_rivals_get_the_first_result(bank):
    def work(_):
        with bank.app.app_context():
            bank.Payment.query.count()  # takes a snapshot on MariaDB
            result = award(bank)
            bank.session.commit()
            return result

    results = in_parallel(work, 8)
    assert sorted(result.ran for result in results) == [False] * 7 + [True]
    assert {result.value["id"] for result in results} == {1}
    assert bank.amounts() == [5]


def test_a_known_key_with_another_payload_is_the_policys_mismatch(bank):
    @bank.route(policy=policies.TANITAR, commit=True)
    def view():
        return [bank.idem.once("award", 1, lambda: bank.add() and 1, payload=request.json).ran]

    assert bank.post(key="a", json={"to": 1, "points": 5}).json == [True]
    assert bank.post(key="b", json={"points": 5, "to": 1}).json == [False]
    assert problem(bank.post(key="c", json={"to": 1, "points": 6})) == (409, "ACCESS_REPLAYED")
    with bank.app.app_context():
        with pytest.raises(IdempotencyError, match="other details"):
            bank.idem.once("award", 1, dict, payload=None)
        assert bank.idem.once("award", 1, dict) == (1, False)
        with pytest.raises(UsageError, match="must be JSON"):
            bank.idem.once("award", 2, dict, payload=object())
    assert bank.amounts() == [5]


@pytest.mark.parametrize("swept", [False, True])
def test_a_key_with_a_retention_runs_again_once_it_has_expired(bank, swept):
    def grant():
        with bank.app.app_context():
            result = bank.idem.once("daily", 1, lambda: 7, retention=timedelta(days=1))
            bank.session.commit()
        return result.ran

    assert [grant(), grant()] == [True, False]
    assert bank.sql("SELECT expires_at - written_at FROM idempotency_records") == [(86_400_000,)]
    assert expire_keys(bank.app) == 1
    if swept:
        bank.cli("sweep")
        assert bank.count("records") == 0
    assert [grant(), grant()] == [True, False]
