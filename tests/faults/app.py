"""A small ledger that runs in real server processes, and has mishaps when a request asks for them.

Headers are no part of a fingerprint, so a request with a mishap and its retry are the same request.
"""

import hashlib
import os
import signal
import uuid
from contextlib import closing
from functools import partial
from pathlib import Path

import sqlalchemy as sa
from flask import Flask, current_app, g, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import Session

from flask_idem import Idempotency, attempt, idempotent
from tests.faults import sqlite_trace
from tests.support.servers import wait_until

OPENING_BALANCE = 100
AMOUNT = 10

db = SQLAlchemy()
idem = Idempotency(db, scope=lambda: request.view_args["account"])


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


def debit(account, session=db.session):
    """Return a receipt, which differs on every run and so tells whose write was kept."""
    receipt = uuid.uuid4().hex
    session.execute(
        sa.update(Account).filter_by(id=account).values(balance=Account.balance - AMOUNT)
    )
    session.add(Entry(receipt=receipt, account=account))
    return receipt


def charge(account):
    """Call a provider, then book what it did."""
    note(f"{account}.charge", attempt.derived_key("charge"))
    receipt = debit(account)
    note(f"{account}.booked", receipt)
    return receipt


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


def only_a_step(account):
    start(account)
    return {"receipts": [attempt.step("debit", partial(debit, account))]}, 201


def once(account):
    start(account)
    return finish(idem.once("debit", account, partial(debit, account)).value)


def provider(account):
    start(account)
    return finish(charge(account))


def refund_on_failure(account):
    try:
        return provider(account)
    except Exception:
        note(f"{account}.refund", os.getpid())
        raise


def no_commit(account):
    start(account)
    receipt = debit(account)
    db.session.flush()
    return {"receipts": [receipt]}, 201


def later_hook(account):
    g.is_commit_due = True
    return no_commit(account)


def other_connection(account):
    start(account)
    with Session(db.engine) as session, session.begin():
        receipt = debit(account, session)
    return finish(receipt)


def raw_cursor(account):
    start(account)
    receipt = uuid.uuid4().hex
    mark = "?" if db.engine.name == "sqlite" else "%s"
    with closing(db.engine.raw_connection()) as connection:
        cursor = connection.cursor()
        cursor.execute(
            f"UPDATE account SET balance = balance - {AMOUNT} WHERE id = {mark}", [account]
        )
        cursor.execute(f"INSERT INTO entry VALUES ({mark}, {mark})", [receipt, account])
        connection.commit()
    return finish(receipt)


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


def commit_if_due(response):
    if g.get("is_commit_due") and response.status_code < 400:
        db.session.commit()
    return response


#: A route is a guard and a view, as in `/atomic/plain/<account>`.
GUARDS = {
    "unprotected": lambda view: view,
    "default": idempotent,
    "atomic": idempotent(atomic=True),
    "commit": idempotent(commit=True),
    "at_most_once": idempotent(atomic=False),
}
VIEWS = {
    view.__name__: view
    for view in (
        *(plain, read_after_commit, several_commits, step, once, provider, refund_on_failure),
        *(only_a_step, no_commit, later_hook, other_connection, raw_cursor, upload),
    )
}


def dispatch(view, account):
    return VIEWS[view](account)


def create_app(**config):
    app = Flask(__name__)
    app.config.from_prefixed_env()
    app.config.update(config)
    db.init_app(app)
    idem.init_app(app)
    app.before_request(authenticate)
    app.before_request(read_form_early)
    app.after_request(commit_if_due)
    for name, guard in GUARDS.items():
        app.add_url_rule(f"/{name}/<view>/<account>", name, guard(dispatch), methods=["POST"])

    if "SQLITE_TRACE" in app.config:
        sqlite_trace.install(partial(note, "statements"))
    return app
