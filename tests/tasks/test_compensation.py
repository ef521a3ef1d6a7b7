"""Whatever goes wrong around a give-up, no payout is both sent and refunded."""

import asyncio
from contextlib import closing, suppress
from datetime import timedelta

import pytest

from flask_idem import GiveUp, UsageError, attempt
from flask_idem.testing import run_tasks
from tests.support.bank import THREE, Bank, Gate
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.tasks.test_giving_up import CLOSED, Payouts
from tests.tasks.test_keys import in_context, reason_of

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]


def refunded(bank, **options):
    """Declare a task that holds an amount before it calls the function, and has a refund."""
    refund = bank.task(lambda amount: bank.add(amount) and None, name="refund")

    def declare(send):
        def pay_out(amount):
            attempt.step("hold", lambda: bank.add(-amount) and None)
            return send()

        return bank.task(pay_out, on_give_up=refund, backoff=timedelta(0), **options)

    return declare


class LostReply:
    """Loses the reply to the commit that parks a task, and then the statement that follows."""

    def __init__(self):
        self.stage = "running"

    def __call__(self, moment, sql):
        if self.stage == "running" and "UPDATE" in sql and "idempotency_tasks" in sql:
            self.stage = "parked"
        elif self.stage == "parked" and (moment, sql.strip()) == ("after", "COMMIT"):
            self.stage = "lost"
            raise ConnectionError
        elif self.stage == "lost" and moment == "before" and sql.strip():
            self.stage = "over"
            raise ConnectionError


@pytest.mark.databases("postgresql", "mariadb")
def test_a_give_up_whose_reply_is_lost_stands(database_url):
    with Proxy(database_url) as proxy, closing(Bank(proxy.url, TESTING=False)) as bank:
        payouts, fault = Payouts(bank, CLOSED), LostReply()
        bank.route()(lambda: payouts.task(5) or {})
        with proxy.watching(fault):
            bank.post()
        wait_until(lambda: not bank.count("reservations"))
        run_tasks(bank.app), bank.post()
        assert (fault.stage, bank.amounts(), payouts.sent) == ("over", [-5, 5], [])


def test_a_try_that_has_lost_its_lease_cannot_give_up_under_its_successor(bank):
    first, second, sent = Gate(), Gate(), []
    gates = [second, first]

    @refunded(bank, retries=0)
    def pay_out():
        (gate := gates.pop()).wait()
        if gate is first:
            raise TimeoutError
        sent.append(5)

    in_context(bank, pay_out.defer, 5)
    with first.holding(lambda: run_tasks(bank.app)) as frozen:
        bank.lapse_reservations()
        with second.holding(lambda: run_tasks(bank.app)):
            first.open(), frozen.result()
    run_tasks(bank.app)
    assert (bank.amounts(), sent, bank.cases()) == ([-5], [5], [])


def test_a_result_that_cannot_be_stored_is_a_case_with_no_refund(bank):
    sent = []
    pay_out = refunded(bank)(lambda: sent.append(5) or object())
    with pytest.raises(UsageError, match="must be JSON"):
        in_context(bank, pay_out.using(key=1), 5)
    run_tasks(bank.app)
    assert (bank.amounts(), len(sent), len(bank.cases())) == ([-5], 2, 1)


def test_a_callback_that_is_cancelled_does_not_refund(bank):
    def cancel():
        raise asyncio.CancelledError

    pay_out = refunded(bank, retries=0)(lambda: attempt.on_commit(cancel) and None)
    in_context(bank, pay_out.defer, 5)
    run_tasks(bank.app), run_tasks(bank.app)
    assert (bank.amounts(), bank.cases(), bank.count("tasks")) == ([-5], [], 0)


def test_a_view_cannot_call_a_task_again_once_it_has_given_up(make_bank):
    bank, errors, sent = make_bank(TESTING=False), [CLOSED], []

    @bank.task(on_give_up=bank.task(lambda: bank.add(5) and None, name="refund"))
    def send():
        if errors:
            raise errors.pop()
        sent.append(attempt.derived_key("send"))

    @bank.route()
    def view():
        attempt.step("hold", lambda: bank.add(-5) and None)
        with suppress(GiveUp):
            send()
        return send() or {}

    assert bank.post().status_code == 500
    run_tasks(bank.app)
    assert (bank.amounts(), sent) == ([-5, 5], [])


def test_a_repeat_of_a_keyed_call_does_not_run_its_case(bank):
    payouts = Payouts(bank, CLOSED, is_refunded=False)
    with pytest.raises(GiveUp):
        in_context(bank, payouts.task.using(key=1), 5)
    assert (reason_of(bank, payouts.task.using(key=1), 5), payouts.sent) == ("outcome_unknown", [])


@pytest.mark.databases("sqlite")
def test_any_message_of_a_give_up_can_be_stored(bank):
    payouts = Payouts(bank, GiveUp("\ud83d" + "x" * 10**6))
    in_context(bank, payouts.task.defer, 5)
    run_tasks(bank.app)
    assert (bank.amounts(), payouts.sent) == ([-5, 5], [])
    assert len(bank.cases()[0]["error"]) < 1100
