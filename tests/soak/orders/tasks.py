"""The shop's tasks. None of them commits: each leaves its writes to the library."""

from contextlib import suppress
from datetime import timedelta
from functools import partial

from flask import current_app, has_request_context

from flask_idem import GiveUp, UsageError, attempt
from tests.soak.operating import WHO
from tests.soak.orders import books, plan, sabotage
from tests.soak.orders.provider import Provider
from tests.soak.orders.shop import db, idem, meet, post

#: Faults must never spend the retries, since that too would refund a payout.
RETRIES, BACKOFF = 1000, timedelta(seconds=0.1)


@idem.task(retries=RETRIES, backoff=BACKOFF)
def ship(order, reference, amount):
    post(books.SHIPMENT, order, amount)
    meet_around_the_commit(reference)


@idem.task(retries=RETRIES, backoff=BACKOFF)
def reward(prize):
    post(books.REWARD, prize, 1)
    meet_around_the_commit(prize)


@idem.task(retries=RETRIES, backoff=BACKOFF)
def top_up(reference, amount):
    receipt = post(books.TOP_UP, reference, amount)
    meet_around_the_commit(reference)
    return [receipt]


@idem.task(retries=RETRIES, backoff=BACKOFF)
def refund(reference, amount):
    post(books.REFUND, reference, amount)
    sabotage.drop_the_refund(db)
    meet(plan.IN_REFUND, reference)


@idem.task
def send_receipt(amount):
    if amount == plan.RECEIPT_GIVES_UP:
        raise GiveUp("There is no such mailbox.")


@idem.task(retries=sabotage.retries(RETRIES), backoff=BACKOFF, on_give_up=refund)
def pay_out(reference, amount):
    held = attempt.step("hold", lambda: post(books.HOLD, reference, amount))
    meet(plan.AFTER_HOLD, reference)
    if amount == plan.CANCELLED_AFTER_HOLD:
        raise ConnectionError("The provider cannot be reached.")
    result = object() if amount == plan.UNSTORABLE else None
    attempt.step("send", lambda: send(reference, amount) or result)
    send_receipt(amount)
    settled = post(books.SETTLEMENT, reference, amount)
    meet(plan.IN_SETTLEMENT, reference)
    if not has_request_context():
        meet(plan.IN_RESUMPTION, reference)
    return [held, settled]


def cancel_payouts():
    """Race the workers, as an operator, for the payouts that the plan wants cancelled."""
    for task in idem.tasks(name=pay_out.name):
        if task.arguments[0][1] in (plan.CANCELLED_EARLY, plan.CANCELLED_AFTER_HOLD):
            with suppress(UsageError):
                idem.resolve(task, discard=True, **WHO)


def send(reference, amount):
    provider = Provider(current_app.config["PROVIDER_DIRECTORY"])
    if not provider.pay(attempt.derived_key("send"), reference, amount):
        meet(plan.AFTER_REFUSAL, reference)
        raise GiveUp("The provider has refused.")
    with suppress(RuntimeError):
        meet(plan.AFTER_SENDING, reference)
        if not sabotage.loses_every_answer():
            return
    raise TimeoutError("The provider has paid, and its answer is lost.")


def meet_around_the_commit(reference):
    attempt.on_commit(partial(meet, plan.AFTER_TASK, reference))
    meet(plan.IN_TASK, reference)
