"""An operator runs or cancels a task that waits, and reads what a case's work has touched."""

from contextlib import suppress
from datetime import timedelta

import pytest
import sqlalchemy as sa

from flask_idem import UsageError, attempt
from tests.support.bank import THREE, Gate
from tests.tasks.test_keys import in_context

pytestmark = pytest.mark.databases(*THREE)

WHO = {"by": "ann", "reason": "Asked to."}


@pytest.fixture
def bank(make_bank):
    return make_bank(TESTING=False)


def waiting(bank, function, delay=timedelta(days=1), **options):
    task = bank.task(function, name="pay", **options)
    with bank.app.app_context():
        task.using(key=1, delay=delay).defer()
        bank.session.commit()
        return task, next(iter(bank.idem.tasks())).id


def resolve(bank, its_id, **decision):
    with bank.app.app_context():
        bank.idem.resolve(its_id, **decision, **WHO)
        return [entry.action for entry in bank.idem.history()]


def test_freeing_runs_it_now(bank):
    _, its_id = waiting(bank, lambda: bank.add() and None)
    assert (bank.work(), resolve(bank, its_id, free=True)) == ((0, 0), ["run"])
    assert (bank.work(), bank.amounts()) == ((1, 0), [5])


def test_a_cancelled_task_never_runs_and_its_key_stays_used(bank):
    task, its_id = waiting(bank, lambda: bank.add() and None, timedelta(0))
    assert bank.cli("resolve", its_id, "--discard", "--reason", "Asked to.").exit_code == 0
    with bank.app.app_context():
        task.using(key=1).defer()
        bank.session.commit()
    bank.work()
    assert (bank.amounts(), bank.count("tasks"), bank.cases()) == ([], 0, [])


def test_cancelling_a_tried_task_opens_a_case_and_refunds_nothing(bank):
    def pay():
        attempt.step("hold", lambda: bank.add(-5) and None)
        raise LookupError

    refund = bank.task(lambda: bank.add(5) and None, name="refund")
    _, its_id = waiting(bank, pay, timedelta(0), on_give_up=refund, backoff=timedelta(hours=1))
    assert (bank.work(), resolve(bank, its_id, discard=True)) == ((0, 1), ["stop"])
    assert (bank.work(), bank.amounts()) == ((0, 0), [-5])
    assert [case["steps"] for case in bank.cases()] == [["hold"]]


@pytest.mark.databases("postgresql", "mariadb")
def test_a_running_task_is_refused(bank):
    gate = Gate()
    _, its_id = waiting(bank, lambda: gate.wait() or (bank.add() and None), timedelta(0))
    with gate.holding(bank.work), pytest.raises(UsageError, match="running"):
        resolve(bank, its_id, discard=True)
    assert bank.amounts() == [5]


def test_an_id_that_has_been_freed_needs_its_revision(bank):
    bank.route()(lambda: bank.pay() and ("", 500))
    bank.post()
    resolve(bank, bank.cases()[0]["id"], free=True)
    bank.post()
    (case,) = bank.cases()
    with pytest.raises(UsageError, match="freed before"):
        resolve(bank, case["id"], free=True)
    assert resolve(bank, case["id"], free=True, revision=case["revision"]) == ["free", "free"]


def test_a_case_lists_changed_rows_apart_from_new_ones(bank):
    bank.sql("INSERT INTO payment (amount) VALUES (1), (2)")

    @bank.route()
    def view():
        bank.session.get(bank.Payment, 1).amount = 11
        bank.session.delete(bank.session.get(bank.Payment, 2))
        bank.session.commit()
        raise LookupError

    bank.post()
    (case,) = bank.cases()
    assert (case["commits"], case["changed_rows"]) == ([{"payment": []}], {"payment": ["1", "2"]})


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("shape", ["alias", "lambda", "from_statement"])
def test_an_update_whose_rows_are_not_known_runs_as_usual(bank, shape):
    bank.sql("INSERT INTO payment (amount) VALUES (1)")
    model = bank.Payment
    update = sa.update(model).values(amount=2)
    statement = {
        "alias": sa.update(model.__table__.alias()).values(amount=2),
        "lambda": sa.lambda_stmt(lambda: update),
        "from_statement": sa.select(model).from_statement(update.returning(model)),
    }[shape]
    bank.route(commit=True)(lambda: bank.session.execute(statement) and {})
    assert (bank.post().status_code, bank.amounts()) == (200, [2])


def test_a_case_shows_its_derived_key_and_freeing_warns_of_its_age(bank):
    keys = []

    def pay():
        with suppress(UsageError):
            keys.append(attempt.derived_key("send"))
        raise TimeoutError

    _, its_id = waiting(bank, pay, timedelta(0), retries=0)
    bank.work()
    assert bank.cases()[0]["derived_keys"] == {"send": keys[0]}
    assert "hours old" in bank.cli("resolve", its_id, "--free", "--reason", "Retry.").output


def test_discarding_a_task_that_a_keyed_call_has_tried_opens_a_case(bank):
    sent = []

    def pay():
        sent.append(attempt.derived_key("send"))
        raise TimeoutError

    task, its_id = waiting(bank, pay)
    with pytest.raises(TimeoutError):
        in_context(bank, task.using(key=1))
    assert (len(sent), resolve(bank, its_id, discard=True)) == (1, ["stop"])


def test_the_case_of_a_keyed_call_shows_its_derived_key(bank):
    sent = []

    @bank.task
    def pay():
        sent.append(attempt.derived_key("send"))
        raise TimeoutError

    with pytest.raises(TimeoutError):
        in_context(bank, pay.using(key=1))
    with bank.app.app_context():
        its_id = next(iter(bank.idem.tasks())).id
    assert resolve(bank, its_id, discard=True) == ["stop"]
    assert bank.cases()[0]["derived_keys"] == {"send": sent[0]}


def test_discarding_just_after_a_failed_first_try_opens_a_case(bank):
    gate, sent = Gate(), []

    def pay():
        sent.append(attempt.derived_key("send"))
        raise TimeoutError

    _, its_id = waiting(
        bank, pay, timedelta(0), backoff=lambda *_: gate.wait() or timedelta(hours=1)
    )
    with gate.holding(bank.work):
        actions = resolve(bank, its_id, discard=True)
    assert (len(sent), actions, len(bank.cases())) == (1, ["stop"], 1)


def test_discarding_a_task_whose_key_has_expired(bank):
    task, _ = waiting(bank, lambda: None, timedelta(0))
    bank.work()
    bank.sql("UPDATE idempotency_records SET expires_at = 1")
    with bank.app.app_context():
        task.using(key=1, delay=timedelta(days=1)).defer()
        bank.session.commit()
        its_id = next(iter(bank.idem.tasks())).id
    assert resolve(bank, its_id, discard=True) == ["discard"]
