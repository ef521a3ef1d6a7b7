"""The shop under soak. No task commits: each leaves its writes to the library."""

import uuid
from datetime import timedelta
from functools import partial

from flask import Blueprint, current_app, has_request_context, request
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, attempt, idempotent
from tests.soak.factory import AppFactory
from tests.soak.orders import books, plan
from tests.soak.orders.mishaps import Mishaps
from tests.soak.orders.sabotage import SABOTAGES

BACKOFF = timedelta(seconds=0.2)

db = SQLAlchemy(metadata=books.metadata)
idem = Idempotency(db, scope=lambda: request.headers["Caller"])
shop = Blueprint("shop", __name__)


factory = AppFactory(db, idem, lambda app: app.register_blueprint(shop))
create_app, local_app = factory.for_server, factory.local


@idem.task(backoff=BACKOFF)
def ship(order, reference, amount):
    post(books.SHIPMENT, order, amount)
    attempt.on_commit(partial(meet, plan.AFTER_TASK, reference))
    meet(plan.IN_TASK, reference)


@idem.task(backoff=BACKOFF)
def pay_out(reference, amount):
    def send():
        provider = books.Provider(current_app.config["PROVIDER_DIRECTORY"])
        provider.pay(attempt.derived_key("send"), reference)
        try:
            meet(plan.AFTER_SENDING, reference)
        except RuntimeError as error:
            raise TimeoutError("The provider has paid, and its answer is lost.") from error

    held = attempt.step("hold", lambda: post(books.HOLD, reference, amount))
    meet(plan.AFTER_HOLD, reference)
    attempt.step("send", send)
    settled = post(books.SETTLEMENT, reference, amount)
    meet(plan.IN_SETTLEMENT if has_request_context() else plan.IN_RESUMPTION, reference)
    return [held, settled]


@shop.post(plan.ORDERS)
@idempotent
def order():
    reference, amount = asked()
    receipt = place_order(reference, amount)
    db.session.commit()
    meet(plan.AFTER_ORDER, reference)
    return {"receipts": [receipt]}, 201


@shop.post(plan.QUICK_ORDERS)
@idempotent(commit=True)
def quick_order():
    return {"receipts": [place_order(*asked())]}, 201


@shop.post(plan.BASKETS)
@idempotent(commit=True)
def basket():
    receipt = place_order(*asked())
    sold_out = db.session.begin_nested()
    place_order("sold out", 1)
    sold_out.rollback()
    return {"receipts": [receipt]}, 201


@shop.post(plan.DECLINED_ORDERS)
@idempotent
def declined_order():
    place_order(*asked())
    db.session.rollback()
    return {"error": "declined"}, 402


@shop.post(plan.PAYOUTS)
@idempotent
def payout():
    try:
        return {"receipts": pay_out(*asked())}, 201
    except TimeoutError:
        return {"status": "pending"}, 202


def asked():
    (posting,) = request.json["postings"]
    return posting["reference"], posting["amount"]


def place_order(reference, amount):
    receipt = post(books.ORDER, reference, amount)
    if sabotage := SABOTAGES.get(current_app.config["SABOTAGED"]):
        sabotage(db, partial(ship.defer, receipt, reference, amount))
    else:
        ship.defer(receipt, reference, amount)
    meet(plan.AFTER_DEFER, reference)
    return receipt


def post(kind, reference, amount):
    receipt = uuid.uuid4().hex
    entry = {"receipt": receipt, "kind": kind, "reference": reference, "amount": amount}
    db.session.execute(books.entries.insert(), entry | {"in_request": has_request_context()})
    return receipt


def meet(moment, reference):
    Mishaps(current_app.config["MISHAPS_DIRECTORY"]).meet(moment, reference)
