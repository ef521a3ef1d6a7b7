"""A small ledger that runs in real server processes, and has mishaps when a request asks for them.

Headers are no part of a fingerprint, so a request with a mishap and its retry are the same request.
"""

import hashlib
import os
import signal
import uuid
from functools import partial
from pathlib import Path

import sqlalchemy as sa
from flask import Flask, current_app, request
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, attempt, idempotent
from tests.faults import sqlite_trace
from tests.support.servers import wait_until

OPENING_BALANCE = 100
AMOUNT = 10

db = SQLAlchemy()
idem = Idempotency(db, scope=lambda: "the only caller")


class Account(db.Model):
    id = sa.Column(sa.String(32), primary_key=True)
    balance = sa.Column(sa.Integer, nullable=False)


class Entry(db.Model):
    receipt = sa.Column(sa.String(32), primary_key=True)
    account = sa.Column(sa.String(32), nullable=False, index=True)


def note(name, line):
    """Leave a trace that no rollback or kill takes back."""
    with Path(current_app.config["NOTES"], name).open("a") as notes:
        print(line, file=notes)


def reach(spot):
    """Have the mishaps that the request names for this spot, as in `At-Start: freeze raise`."""
    account = request.view_args["account"]
    for mishap in request.headers.get(f"At-{spot}", "").split():
        note(f"{account}.{mishap}", os.getpid())
        match mishap:
            case "kill":
                signal.raise_signal(signal.SIGKILL)
            case "freeze":
                signal.raise_signal(signal.SIGSTOP)
            case "hold":
                wait_until(Path(current_app.config["NOTES"], f"{account}.release").exists, 60)
            case "raise":
                raise RuntimeError("The view has a bug.")


def start(account):
    note(f"{account}.run", os.getpid())
    reach("Start")


def debit(account):
    """Return a receipt, which differs on every run and so tells whose write was kept."""
    receipt = uuid.uuid4().hex
    db.session.execute(
        sa.update(Account).filter_by(id=account).values(balance=Account.balance - AMOUNT)
    )
    db.session.add(Entry(receipt=receipt, account=account))
    return receipt


def charge(account):
    """Call a provider, then book what it did."""
    note(f"{account}.charge", attempt.derived_key("charge"))
    return debit(account)


def finish(*receipts):
    db.session.commit()
    reach("Commit")
    return {"receipts": receipts}, 201


def plain(account):
    start(account)
    return finish(debit(account))


def read_after_commit(account):
    body, status = plain(account)
    return body | {"balance": db.session.get(Account, account).balance}, status


def several_commits(account):
    start(account)
    first = debit(account)
    db.session.commit()
    debit(account)
    db.session.rollback()
    return finish(first, debit(account))


def step(account):
    start(account)
    return finish(attempt.step("charge", partial(charge, account)), debit(account))


def once(account):
    start(account)
    return finish(idem.once("debit", account, partial(debit, account)).value)


def not_atomic(account):
    start(account)
    return finish(charge(account))


def upload(account):
    start(account)
    if request.form:
        return request.form.to_dict(), 201
    stream = request.files["file"].stream if request.files else request.stream
    digest = hashlib.sha256()
    while chunk := stream.read(65536):
        digest.update(chunk)
    return {"sha256": digest.hexdigest()}, 201


def authenticate():
    if "Authenticate" in request.headers:
        db.session.get(Account, request.view_args["account"])


def read_form_early():
    """Do as CSRF protection does."""
    if "Read-Form-Early" in request.headers:
        request.form.get("csrf_token")


def create_app(**config):
    app = Flask(__name__)
    app.config.from_prefixed_env()
    app.config.update(config)
    db.init_app(app)
    idem.init_app(app)
    app.before_request(authenticate)
    app.before_request(read_form_early)

    views = [plain, read_after_commit, several_commits, step, once, upload]
    routes = {view.__name__: idempotent(view) for view in views}
    routes["not_atomic"] = idempotent(atomic=False)(not_atomic)
    routes["unprotected_plain"] = plain
    routes["unprotected_read_after_commit"] = read_after_commit
    for name, view in routes.items():
        app.add_url_rule(f"/{name}/<account>", name, view, methods=["POST"])

    if "SQLITE_TRACE" in app.config:
        sqlite_trace.install(partial(note, "statements"))
    return app
