"""No task's failure refunds another's payment, and none repeats an effect that it cannot record."""

import time
from contextlib import closing, suppress
from datetime import timedelta

import pytest

from flask_idem import GiveUp, UsageError, attempt
from flask_idem.testing import run_tasks
from tests.support.bank import THREE, UNKNOWN, Bank, Gate, problem
from tests.tasks.test_compensation import refunded

pytestmark = pytest.mark.databases(*THREE)


def finish(bank, task, *arguments):
    with bank.app.app_context():
        task.defer(*arguments)
        bank.session.commit()
    for _ in range(4):
        run_tasks(bank.app)


def raising(bank, error, **options):
    def send_receipt():
        raise error

    return bank.task(send_receipt, **options)


def seconds_until_due(bank):
    return bank.sql("SELECT due_at FROM idempotency_tasks")[0][0] / 1000 - time.time()


@pytest.mark.parametrize("error", [GiveUp("No such mailbox."), LookupError()])
def test_an_inner_tasks_failure_refunds_nothing(bank, error):
    finish(bank, refunded(bank, retries=1)(raising(bank, error)), 5)
    assert (bank.amounts(), len(bank.cases())) == ([-5], 1)


def test_a_task_that_answers_an_inner_give_up_with_its_own_is_refunded(bank):
    inner = raising(bank, GiveUp("The account is closed."))

    @refunded(bank)
    def pay_out():
        try:
            inner()
        except GiveUp as error:
            raise GiveUp("Nothing was sent.") from error

    finish(bank, pay_out, 5)
    assert bank.amounts() == [-5, 5]


def test_calling_a_task_that_has_on_give_up_is_a_case_even_if_caught(bank, caplog):
    inner = raising(bank, GiveUp("Closed."), on_give_up=bank.task(lambda: None, name="undo"))

    @refunded(bank)
    def pay_out():
        with suppress(Exception):
            inner()

    finish(bank, pay_out, 5)
    assert (bank.amounts(), len(bank.cases())) == ([-5], 1)
    assert "send_receipt.defer()" in caplog.text


@pytest.mark.parametrize("is_caught", [False, True])
@pytest.mark.parametrize("where", ["task", "view"])
def test_a_result_that_cannot_be_stored_is_a_case_at_once(make_bank, where, is_caught):
    bank, charges = make_bank(TESTING=False), []

    def charge():
        with suppress(*[Exception] * is_caught):
            attempt.step("charge", lambda: charges.append(1) or object())
        return {}

    if where == "task":
        finish(bank, refunded(bank)(charge), 5)
    else:
        bank.route()(charge)
        assert bank.post().status_code == 500
        assert problem(bank.post()) == UNKNOWN
    assert (len(charges), len(bank.cases())) == (1, 1)
    assert 5 not in bank.amounts()


@pytest.mark.parametrize("is_broken", [False, True])
def test_backoff_may_be_a_function(bank, caplog, is_broken):
    error, calls = LookupError(), []

    def backoff(*arguments):
        calls.append(arguments)
        return 600 if is_broken else timedelta(minutes=10)

    with bank.app.app_context():
        raising(bank, error, backoff=backoff).defer()
        bank.session.commit()
    assert (bank.work(), calls) == ((0, 1), [(1, error)])
    assert (seconds_until_due(bank) > 500) != is_broken
    assert ("backoff function" in caplog.text) == is_broken


def test_a_defer_during_a_failing_call_keeps_its_delay(bank):
    gate = Gate()

    @bank.task
    def collect():
        gate.wait()
        raise LookupError

    def call():
        with bank.app.app_context(), suppress(LookupError):
            collect.using(key=1)()

    with gate.holding(call), bank.app.app_context():
        collect.using(key=1, delay=timedelta(days=30)).defer()
        bank.session.commit()
    assert seconds_until_due(bank) / 86400 == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize("part", ["key", "caller", "step", "domain key", "domain name"])
def test_a_lone_surrogate_works_or_is_refused_clearly(bank, part):
    def text(name):
        return "a\ud800" if part == name else "a"

    @bank.task
    def pay():
        attempt.step(text("step"), lambda: None)
        bank.idem.once(text("domain name"), text("domain key"), lambda: bank.add() and None)

    with bank.app.app_context():
        try:
            pay.using(key=text("key"), caller=text("caller"))()
        except UsageError as error:
            assert "surrogate" in str(error)  # noqa: PT017
        else:
            assert bank.amounts() == [5]


@pytest.mark.databases("sqlite")
def test_deferring_in_memory_warns_once(database_url, caplog):
    with closing(Bank("sqlite://")) as bank:
        task = bank.task(lambda: None, name="mail")
        finish(bank, task), finish(bank, task)
    assert caplog.text.count("run_tasks") == 1
