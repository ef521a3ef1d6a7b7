"""Views that each use one feature, and write one ledger row as `pay` does."""

import json
import secrets
from functools import cache, wraps

import flask
import sqlalchemy as sa
from flask import Response, current_app, flash, redirect, request
from flask.views import MethodView
from flask_smorest import Blueprint
from marshmallow import EXCLUDE, Schema, fields

from benchmarks.client import JSON
from benchmarks.ledger import Entry, Total, add_entry, describe, pay, session
from flask_idem import attempt


@cache
def lines(size):
    """About `size` bytes of a statement of account."""
    return [{"entry": 1_000_000 + n, "amount": n * 7919 % 10_000} for n in range(size // 35)]


@cache
def encoded_lines(size):
    return json.dumps(lines(size)).encode()


def charge():
    return describe(add_entry(request.json["amount"]))


def passing_through(view):
    @wraps(view)
    def wrapper():
        return view()

    return wrapper


def authenticated(view):
    """Reads the database, so the view's transaction is open when the request reaches the gate."""

    @wraps(view)
    def wrapper():
        session().scalar(sa.select(Total.amount).where(Total.id == 1))
        return view()

    return wrapper


pay_beneath_decorators = passing_through(passing_through(passing_through(pay)))
pay_when_authenticated = authenticated(pay)


class PaymentSchema(Schema):
    id = fields.Integer(dump_only=True)
    amount = fields.Integer(required=True)


class Payments(MethodView):
    api = Blueprint("payments", __name__)

    @api.arguments(PaymentSchema(unknown=EXCLUDE))
    @api.response(201, PaymentSchema)
    def post(self, arguments):
        payment = describe(add_entry(arguments["amount"]))
        session().commit()
        return payment


pay_with_smorest = Payments.as_view("payments")


def pay_by_form():
    receipt = f"/receipts/{add_entry(int(request.form['amount'])).id}"
    session().commit()
    flash("Thank you.")
    return redirect(receipt, 303)


def pay_and_remember():
    payment, status = pay()
    flask.session["last_payment"] = payment["id"]
    return payment, status


def pay_with_a_secret():
    payment, status = pay()
    return payment | {"apiKey": secrets.token_hex()}, status


def pay_and_commit_again():
    answer = pay()
    session().execute(sa.insert(Total).values(amount=1))
    session().commit()
    return answer


def pay_with_a_callback():
    attempt.on_commit(lambda: None)
    return pay()


def pay_with_a_derived_key():
    attempt.derived_key("provider")
    return pay()


def pay_in_a_step():
    return attempt.step("charge", charge), 201


def pay_and_fail():
    return pay()[0], 502


def find_payment(case):
    return describe(session().get(Entry, int(case.commits[0]["ledger"][0]))), 201


def commit_alone(_name, function):
    function()
    session().commit()


PART_RUNNERS = attempt.step, commit_alone


def in_parts(count, size, run):
    """A view that has `run` commit `count` rows one by one. The last is the payment."""

    def add_total():
        session().execute(sa.insert(Total).values(amount=1))
        return lines(size)

    def pay_in_parts():
        for number in range(count - 1):
            run(f"part {number}", add_total)
        payment = {}
        run("charge", lambda: payment.update(charge()))
        return payment, 201

    return pay_in_parts


def pay_in_a_task():
    return current_app.tasks["pay"](), 201


def paying_once(size=0):
    """A view whose domain key keeps a result of about `size` bytes."""

    def pay_once():
        key = request.json["operationId"]
        result, ran = current_app.idem.once("pay", key, lambda: charge() | {"lines": lines(size)})
        session().commit()
        return {"id": result["id"]}, 201, {} if ran else {"Idempotent-Replayed": "true"}

    return pay_once


def answering(size, chunks=None):
    """A view whose response has about `size` bytes. With `chunks` it is streamed."""

    def pay_with_a_statement():
        payment, status = pay()
        body = b'{"id": %d, "apiKey": "0123", "lines": %s}' % (payment["id"], encoded_lines(size))
        if not chunks:
            return Response(body, status, mimetype=JSON)
        step = len(body) // chunks + 1
        stream = (body[at : at + step] for at in range(0, len(body), step))
        return Response(stream, status, mimetype=JSON)

    return pay_with_a_statement
