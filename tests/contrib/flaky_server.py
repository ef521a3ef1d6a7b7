"""A server on which a payment's n-th request meets the n-th mishap that its body lists."""

import os
import signal
from pathlib import Path

from flask import Flask, Response, g, request
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, idempotent, policies

db = SQLAlchemy()
idem = Idempotency(db, scope=lambda: request.headers.get("X-API-Key"))


class Payment(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    reference = db.Column(db.String)


def create_app(database_url):
    app = Flask(__name__)
    app.config.update(SQLALCHEMY_DATABASE_URI=database_url, IDEMPOTENCY_LEASE_SECONDS=1.5)
    db.init_app(app)
    idem.init_app(app)
    app.before_request(choose_mishap)
    app.after_request(pass_gateway)
    app.post("/deposits")(deposit)
    app.post("/payments")(pay)
    app.get("/seen/<reference>")(seen)
    with app.app_context():
        db.create_all()
        db.engine.dispose()
    return app


@idempotent(commit=True)
def deposit():
    return write(db.session.flush)


@idempotent
def pay():
    return write(db.session.commit)


def write(save):
    payment = Payment(reference=request.json["id"])
    db.session.add(payment)
    save()
    if g.mishap == "kill":
        note("killed")
        os.kill(os.getpid(), signal.SIGKILL)
    return {"id": payment.id}, 429 if g.mishap == "refuse" else 201


def choose_mishap():
    g.mishap = None
    if request.method == "POST":
        to_come = request.json["mishaps"][len(answers(request.json["id"])) :]
        g.mishap = next(iter(to_come), None)
    if g.mishap == "in progress":
        raise policies.DEFAULT.error("in_progress", "As if a dead worker had a long lease.")


def pass_gateway(response):
    if request.method == "POST":
        note(response.json.get("code", "paid"))
    match g.mishap:
        case "half a body":
            response.content_length += 10
        case [status, retry_after]:
            return Response(
                "<h1>Gateway</h1>", status, retry_after and {"Retry-After": retry_after}
            )
    return response


def seen(reference):
    payments = db.session.query(Payment).filter_by(reference=reference).count()
    return {"payments": payments, "answers": answers(reference)}


def note(answer):
    with log_of(request.json["id"]).open("a") as log:
        print(answer, file=log)


def answers(reference):
    log = log_of(reference)
    return log.read_text().split() if log.exists() else []


def log_of(reference):
    """A file, which outlives a killed worker and waits for no database lock."""
    return Path(db.engine.url.database).with_name(reference)
