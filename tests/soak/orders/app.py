"""The shop under soak. Each view hands work to a task in another way."""

from datetime import timedelta
from functools import partial

from flask import Blueprint, request

from flask_idem import GiveUp, idempotent
from tests.soak.factory import AppFactory
from tests.soak.orders import books, plan, sabotage
from tests.soak.orders.shop import db, idem, meet, post
from tests.soak.orders.tasks import pay_out, reward, ship

#: A second claim may find its prize's task waiting, running or finished.
REWARD_DELAY = timedelta(seconds=0.1)

views = Blueprint("shop", __name__)
factory = AppFactory(db, idem, lambda app: app.register_blueprint(views))


def create_app():
    """Flask's command line takes a function, and refuses a method."""
    return factory.for_server()


@views.post(plan.ORDERS)
@idempotent
def order():
    reference, amount = asked()
    receipt = place_order(reference, amount)
    db.session.commit()
    meet(plan.AFTER_ORDER, reference)
    return {"receipts": [receipt]}, 201


@views.post(plan.QUICK_ORDERS)
@idempotent(commit=True)
def quick_order():
    return {"receipts": [place_order(*asked())]}, 201


@views.post(plan.LATE_ORDERS)
@idempotent
def late_order():
    reference, amount = asked()
    receipt = post(books.ORDER, reference, amount)
    db.session.commit()
    ship.defer(receipt, reference, amount)
    meet(plan.AFTER_LATE_DEFER, reference)
    return {"receipts": [receipt]}, 201


@views.post(plan.BASKETS)
@idempotent(commit=True)
def basket():
    receipt = place_order(*asked())
    sold_out = db.session.begin_nested()
    place_order("sold out", 1)
    sold_out.rollback()
    return {"receipts": [receipt]}, 201


@views.post(plan.DECLINED_ORDERS)
@idempotent
def declined_order():
    place_order(*asked())
    db.session.rollback()
    return {"error": "declined"}, 402


@views.post(plan.CLAIMS)
@idempotent(commit=True)
def claim():
    return {"receipts": [claim_prize()]}, 201


@views.post(plan.DECLINED_CLAIMS)
@idempotent
def declined_claim():
    claim_prize()
    db.session.rollback()
    return {"error": "declined"}, 402


@views.post(plan.PAYOUTS)
@idempotent
def payout():
    reference, amount = asked()
    try:
        return {"receipts": pay_out(reference, amount)}, 201
    except TimeoutError:
        return {"status": "pending"}, 202
    except GiveUp:
        if amount % 2:  # Some apps will catch it, and some will not.
            raise
        return {"error": "refused"}, 402


@views.post(plan.DEFERRED_PAYOUTS)
@idempotent(commit=True)
def deferred_payout():
    reference, amount = asked()
    receipt = post(books.PAYOUT_REQUEST, reference, amount)
    delay = timedelta(seconds=0.2 * (amount == plan.CANCELLED_EARLY))
    pay_out.using(delay=delay).defer(reference, amount)
    meet(plan.AFTER_DEFER, reference)
    return {"receipts": [receipt]}, 201


def asked():
    posting = request.json["postings"][0]
    return posting["reference"], posting["amount"]


def place_order(reference, amount):
    receipt = post(books.ORDER, reference, amount)
    sabotage.enqueue(db, partial(ship.defer, receipt, reference, amount))
    meet(plan.AFTER_DEFER, reference)
    return receipt


def claim_prize():
    reference, amount = asked()
    prize = request.json["postings"][-1]["reference"]
    receipt = post(books.CLAIM, reference, amount)
    reward.using(key=sabotage.task_key(prize), delay=REWARD_DELAY).defer(prize)
    meet(plan.AFTER_DEFER, reference)
    return receipt
