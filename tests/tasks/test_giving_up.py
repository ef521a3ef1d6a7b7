"""`GiveUp` and `on_give_up`: a payout that can never succeed is refunded once, and never sent."""

from datetime import timedelta

import pytest
import sqlalchemy as sa
from flask import request

from flask_idem import GiveUp, UsageError, attempt, policies
from flask_idem.testing import run_tasks
from tests.support.bank import THREE, UNKNOWN, Gate, problem
from tests.tasks.test_keys import in_context, reason_of

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]


class Payouts:
    """Holds an amount and sends it. Each error in `errors` is raised in place of one send."""

    def __init__(self, bank, *errors, is_refunded=True, **options):
        self.errors, self.sent = [*errors], []
        refund = bank.task(lambda amount: bank.add(amount) and None, name="refund")
        options |= {"on_give_up": refund} if is_refunded else {}

        @bank.task(backoff=timedelta(0), **options)
        def pay_out(amount):
            attempt.step("hold", lambda: bank.add(-amount) and None)
            bank.add(1)  # It goes with a failed try.
            bank.session.flush()
            if self.errors and (error := self.errors.pop(0)) is not None:
                raise error() if callable(error) else error
            self.sent.append(amount)

        self.task = pay_out


CLOSED = GiveUp("The account is closed.")


@pytest.mark.databases("memory", "psycopg2", "pg8000", "mysqlclient", *THREE)
def test_give_up_makes_a_case_at_once_and_defers_the_refund(bank):
    payouts = Payouts(bank, CLOSED)
    in_context(bank, payouts.task.using(caller="ann").defer, 5)
    assert (bank.work(), run_tasks(bank.app), bank.amounts()) == ((1, 1), 0, [-5, 5])
    (case,) = bank.cases()
    assert (case["kind"], case["error"]) == ("failed task", "GiveUp: The account is closed.")
    assert (case["caller"], case["steps"], case["arguments"]) == (["ann"], ["hold"], [[5], {}])

    refused = bank.cli("resolve", case["id"], "--free")
    assert (refused.exit_code, "must not run again" in refused.output) == (1, True)
    assert bank.cli("resolve", case["id"], "--status", "200").exit_code == 0
    assert (run_tasks(bank.app), bank.cases(), payouts.sent) == (0, [], [])


def test_spent_retries_defer_it_too(bank):
    payouts = Payouts(bank, *[TimeoutError] * 3, retries=2)
    in_context(bank, payouts.task.defer, 5)
    assert (bank.work(), bank.amounts(), payouts.sent) == ((1, 3), [-5, 5], [])
    assert [case["error"] for case in bank.cases()] == ["TimeoutError"]


def test_with_no_such_task_the_case_can_be_tried_again(bank):
    payouts = Payouts(bank, CLOSED, is_refunded=False)
    in_context(bank, payouts.task.defer, 5)
    assert bank.work() == (0, 1)
    assert bank.cli("resolve", bank.cases()[0]["id"], "--free").exit_code == 0
    assert (bank.work(), bank.amounts(), payouts.sent, bank.cases()) == ((1, 0), [-5, 1], [5], [])


@pytest.mark.parametrize("atomic", [None, True])
@pytest.mark.parametrize("who", ["the view", "the view, which answers", "a worker"])
def test_no_retry_of_the_request_resumes_it(make_bank, who, atomic):
    bank = make_bank(TESTING=False)
    payouts = Payouts(bank, *[TimeoutError] * (who == "a worker"), CLOSED)
    bank.route(atomic=atomic)(lambda: payouts.task(request.json["amount"]) or {})
    if who == "the view, which answers":
        bank.app.errorhandler(GiveUp)(lambda error: (str(error), 402))
    first = bank.post()
    assert first.status_code == (402 if who == "the view, which answers" else 500)
    assert ("Retry-After" in first.headers) == (first.status_code == 500)
    run_tasks(bank.app)
    assert (problem(bank.post()), run_tasks(bank.app)) == (UNKNOWN, 0)
    assert (bank.amounts(), payouts.sent) == ([-5, 5], [])
    (case,) = bank.cases()
    assert (case["kind"], case["route"], case["task"]) == ("failed task", "POST /pay", "pay_out")


def test_no_repeat_of_its_key_resumes_it(bank):
    payouts = Payouts(bank, CLOSED)
    keyed = payouts.task.using(key=1)
    with pytest.raises(GiveUp):
        in_context(bank, keyed, 5)
    in_context(bank, keyed.defer, 5)
    assert (reason_of(bank, keyed, 5), run_tasks(bank.app)) == ("outcome_unknown", 1)
    assert (bank.amounts(), payouts.sent) == ([-5, 5], [])


@pytest.mark.databases("sqlite")
def test_a_call_with_no_key_is_refunded_too(bank):
    with pytest.raises(GiveUp):
        in_context(bank, Payouts(bank, CLOSED).task, 5)
    assert (run_tasks(bank.app), bank.amounts(), bank.cases()) == (1, [-5, 5], [])


@pytest.mark.databases("postgresql", "mariadb")
@pytest.mark.parametrize("is_refunded", [True, False])
def test_a_frozen_try_that_gives_up_does_not_refund_what_another_has_sent(bank, is_refunded):
    gate = Gate()
    payouts = Payouts(bank, lambda: gate.wait() or CLOSED, is_refunded=is_refunded)
    in_context(bank, payouts.task.defer, 5)
    with gate.holding(lambda: run_tasks(bank.app)):
        bank.lapse_reservations()
        assert run_tasks(bank.app) == 1
    assert (run_tasks(bank.app), bank.amounts(), payouts.sent, bank.cases()) == (
        0,
        [-5, 1],
        [5],
        [],
    )


@pytest.mark.databases("postgresql", "mariadb")
def test_a_frozen_try_does_not_finish_what_another_has_refunded(bank):
    gate = Gate()
    refund = bank.task(lambda: bank.add(5) and None, name="refund")

    @bank.task(on_give_up=refund)
    def pay_out():
        is_first = not gate._reached.is_set()
        gate.wait()
        if not is_first:
            raise CLOSED
        bank.add(-5)

    in_context(bank, pay_out.defer)
    with gate.holding(lambda: run_tasks(bank.app)):
        bank.lapse_reservations()
        run_tasks(bank.app)
    assert (run_tasks(bank.app), bank.amounts(), len(bank.cases())) == (0, [5], 1)


@pytest.mark.databases("postgresql")
def test_the_refund_and_the_case_commit_together(bank):
    payouts = Payouts(bank, CLOSED, CLOSED)
    in_context(bank, payouts.task.defer, 5)
    bank.sql("ALTER TABLE idempotency_tasks ADD CONSTRAINT full_up CHECK (name <> 'refund')")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(payouts.task, "backoff", timedelta(hours=1))
        assert bank.work() == (0, 1)
    assert (bank.cases(), bank.sql("SELECT state FROM idempotency_records")) == ([], [("steps",)])
    bank.sql("ALTER TABLE idempotency_tasks DROP CONSTRAINT full_up")
    assert (run_tasks(bank.app), bank.amounts(), len(bank.cases())) == (1, [-5, 5], 1)


OUTAGE = sa.exc.OperationalError("COMMIT", None, OSError(), connection_invalidated=True)


@pytest.mark.parametrize(
    ("atomic", "commits", "error", "is_refunded"),
    [
        (None, True, TimeoutError(), False),
        (None, True, CLOSED, False),
        (False, False, TimeoutError(), False),
        (None, False, OUTAGE, False),
        (False, False, CLOSED, True),
        (True, True, CLOSED, True),
    ],
    ids=str,
)
def test_an_unknown_outcome_is_never_refunded(bank, atomic, commits, error, is_refunded):
    refund = bank.task(lambda: bank.add(5) and None, name="refund")

    @bank.task(on_give_up=refund, atomic=atomic, retries=0)
    def pay_out():
        if commits:
            bank.pay(-5)
        raise error

    in_context(bank, pay_out.defer)
    bank.work()
    assert (5 in bank.amounts(), len(bank.cases())) == (is_refunded, 1)


@pytest.mark.databases("memory")
def test_mistakes(bank):
    with pytest.raises(UsageError, match="takes another task"):
        bank.task(name="a", on_give_up=print)(lambda: None)
    pay = bank.task(lambda amount: None, name="b", on_give_up=bank.task(lambda: None, name="c"))
    with pytest.raises(UsageError, match="do not fit its on_give_up task 'c'"):
        in_context(bank, pay.defer, 5)


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("leaves", ["nothing", "a step", "a derived key", "a commit"])
def test_a_5xx_says_when_a_retry_will_go_on(make_bank, leaves):
    bank = make_bank(TESTING=False)

    @bank.route(policy=policies.STRIPE)
    def view():
        match leaves:
            case "a step":
                attempt.step("hold", bank.pay)
            case "a derived key":
                attempt.derived_key("charge")
            case "a commit":
                bank.pay()
        return ("Ours", 502, {"Retry-After": "7"}) if bank.runs == 2 else 1 / 0

    first, second = bank.post(), bank.post()
    is_of_use = leaves != "nothing"
    told = first.headers.get("Retry-After"), first.headers.get("Stripe-Should-Retry")
    assert (first.status_code, told) == (500, ("1", "true") if is_of_use else (None, None))
    if leaves in ("a step", "a derived key"):
        assert (second.status_code, second.text, second.headers["Retry-After"]) == (
            502,
            "Ours",
            "7",
        )


@pytest.mark.parametrize("atomic", [None, True])
def test_the_refund_does_not_wait_in_a_transaction_that_is_then_dropped(make_bank, atomic):
    bank = make_bank(TESTING=False)
    refund = bank.task(lambda: bank.add(5) and None, name="refund")

    class Refused(GiveUp):
        pass

    @bank.task(on_give_up=refund)
    def pay_out():
        bank.run("DELETE FROM payment")  # It finds no row, but takes SQLite's lock.
        raise Refused("No.")

    bank.route(atomic=atomic)(pay_out)
    assert (bank.post().status_code, run_tasks(bank.app), bank.amounts()) == (500, 1, [5])
    assert [case["error"] for case in bank.cases()] == ["GiveUp: No."]
