"""However a failure inside a payout is passed on, money that was sent stays sent, once."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from flask_idem import GiveUp, attempt
from tests.support.bank import THREE
from tests.tasks.test_keys import in_context

pytestmark = pytest.mark.databases(*THREE)


@pytest.fixture
def bank(make_bank):
    return make_bank(TESTING=False)


@pytest.mark.parametrize("how", ["plain", "first_of_two", "thread", "cause", "group", "free"])
def test_an_inner_tasks_failure_never_refunds(bank, how):
    sent = []
    refund = bank.task(lambda: bank.add(5) and None, name="refund")

    def gives_up():
        raise GiveUp("No such address.")

    mail, sms = bank.task(gives_up, name="mail"), bank.task(gives_up, name="sms")
    later = bank.task(lambda: attempt.free(), name="later")

    def errors_of(*tasks):
        errors = []
        for task in tasks:
            try:
                task()
            except Exception as error:
                errors.append(error)
        return errors

    def in_thread():
        with bank.app.app_context():
            mail()

    @bank.task(on_give_up=refund, retries=1, backoff=timedelta(0))
    def pay_out():
        attempt.step("hold", lambda: bank.add(-5) and None)
        attempt.step("send", lambda: sent.append(5))
        if how == "plain":
            mail()
        elif how == "first_of_two":
            raise errors_of(mail, sms)[0]
        elif how == "thread":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(in_thread).result()
        elif how == "cause":  # as tenacity's RetryError is raised
            raise RuntimeError from errors_of(mail)[0]
        elif how == "group":
            raise ExceptionGroup("", errors_of(mail))
        else:
            later()

    in_context(bank, pay_out.defer)
    bank.work(), bank.work()
    assert (sent, bank.amounts(), len(bank.cases())) == ([5], [-5], 1)


def test_a_keyed_call_inside_a_payout_does_not_refund(bank):
    sent = []
    refund = bank.task(lambda: bank.add(5) and None, name="refund")
    mail = bank.task(lambda: None, name="mail")

    @bank.task(on_give_up=refund, retries=1, backoff=timedelta(0))
    def pay_out():
        attempt.step("send", lambda: sent.append(5))
        mail.using(key=1)()

    in_context(bank, pay_out.defer)
    bank.work(), bank.work()
    assert (sent, bank.amounts()) == ([5], [])


@pytest.mark.parametrize("where", ["task", "view"])
def test_an_unstorable_result_is_a_case_even_if_caught_and_freed(bank, where):
    charges = []

    def pay():
        try:
            attempt.step("charge", lambda: charges.append(1) or object())
        except Exception:
            attempt.free()  # "the provider is down, so try again"
            return "", 503

    if where == "task":
        in_context(bank, bank.task(pay, backoff=timedelta(0)).defer)
        bank.work()
    else:
        bank.route()(pay)
        for _ in range(3):
            bank.post()
    assert (len(charges), len(bank.cases())) == (1, 1)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_inner_tasks_error_on_another_thread_does_not_refund(bank, is_wrapped):
    refund = bank.task(lambda: bank.add(5) and None, name="refund")
    mail = bank.task(lambda: 1 / 0, name="mail")

    @bank.task(on_give_up=refund, retries=0)
    def pay_out():
        attempt.step("send", lambda: bank.add(-5) and None)
        with ThreadPoolExecutor(1) as pool:
            error = pool.submit(in_context, bank, mail).exception()
        raise ExceptionGroup("", [error]) if is_wrapped else error

    in_context(bank, pay_out.defer)
    bank.work(), bank.work()
    assert (bank.amounts(), len(bank.cases())) == ([-5], 1)
