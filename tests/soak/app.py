"""The API under soak. Each view posts to the ledger in another way, and returns the receipts."""

import json
import os
import threading
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa
from flask import Blueprint, current_app, g, got_request_exception, request
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, attempt, idempotent
from tests.soak import sabotage, visits
from tests.soak.factory import AppFactory
from tests.soak.ledger import accounts, entries, metadata, open_accounts
from tests.soak.operating import WHO
from tests.soak.plan import AFTER_COMMIT, BEFORE_COMMIT, COMMITS, IN_SLOW_VIEW

PAUSE_SECONDS = 1
SLOW_VIEW_LEASES = 2.5
TERMS = {"atomic": False} if os.environ.get("SOAK_AT_MOST_ONCE") else {}
RECOVERS = "SOAK_RECOVER" in os.environ

if "FAKETIME" in os.environ:
    # libfaketime 0.9.10 fails the system call behind time.sleep with EINVAL. This waits as long.
    time.sleep = threading.Event().wait

db = SQLAlchemy(metadata=metadata)
idem = Idempotency(db, scope=lambda: g.caller)

decorated = Blueprint("decorated", __name__)
hooked = Blueprint("hooked", __name__)
idem.protect(hooked, **TERMS)

FIND_CALLER = sa.select(accounts.c.id).where(accounts.c.id == sa.bindparam("caller"))
ADD_ENTRY = entries.insert()
ADD_TO_BALANCE = (
    accounts.update()
    .where(accounts.c.id == sa.bindparam("account"))
    .values(balance=accounts.c.balance + sa.bindparam("amount"))
)


def set_up(app):
    app.before_request(authenticate)
    app.after_request(tell_what_happened)
    got_request_exception.connect(note_exception, app)
    app.register_blueprint(decorated)
    app.register_blueprint(hooked)


factory = AppFactory(db, idem, set_up)
create_app, local_app = factory.for_server, factory.local


def create_tables(url, sabotaged=None):
    with local_app(url):
        db.create_all()
        open_accounts(db.session)
        sabotage.add_trigger(db.session, sabotaged)
        db.session.commit()


def list_cases(url):
    """What an operator would see, by record id."""
    with local_app(url) as app:
        listing = app.test_cli_runner().invoke(args="idem cases --json", catch_exceptions=False)
    return {case["id"]: case for case in json.loads(listing.output)}


def authenticate():
    # As in most apps, this opens the session's transaction before the key is looked at.
    g.caller = db.session.scalar(FIND_CALLER, {"caller": request.headers.get("Caller", type=int)})
    note("arrived_at")


def note(moment):
    key, headers = request.headers.get("Idempotency-Key"), request.headers
    if key and (path := current_app.config.get("VISITS_FILE")):
        visits.note(path, key, headers["Request"], moment)


def note_exception(app, exception):
    g.database_failed = isinstance(exception, sa.exc.DBAPIError)


def tell_what_happened(response):
    response.headers["Database-Failed"] = "true" if g.get("database_failed") else "false"
    response.headers["View-Ran"] = "true" if g.get("view_ran") else "false"
    return response


def recover(case):
    receipts = [receipt for commit in case.commits for receipt in commit["entries"]]
    is_finished = len(receipts) == COMMITS.get(case.route.split()[-1])
    return is_finished and ({"receipts": receipts, "nonce": ""}, 201)


def resolve_finished_cases():
    for case in idem.cases():
        if found := recover(case):
            body = current_app.json.response(found[0]).get_data()  # Byte for byte as the view's.
            idem.resolve(case, status=201, body=body, **WHO)


def count_settlers():
    return Counter(entry.by for entry in idem.history())


@decorated.post("/deposits")
@idempotent(**TERMS, **{"recover": recover} if RECOVERS else {})
def deposit():
    with running() as (credit,):
        receipt = post(credit)
        db.session.commit()
        between_commit_and_answer()
        return answer(receipt)


@hooked.post("/transfers")
@(idempotent(recover=recover) if RECOVERS else lambda view: view)
def transfer():
    with running() as (debit, credit):
        debited = post(debit)
        db.session.commit()
        between_commit_and_answer()
        credited = post(credit)
        db.session.commit()
        return answer(debited, credited)


@decorated.post("/refunds")
@idempotent(commit=True, **TERMS)
def refund():
    with running() as (credit,):
        receipt = post(credit)
        between_commit_and_answer()
        return answer(receipt)


@decorated.post("/payouts")
@idempotent(**TERMS)
def payout():
    with running() as (hold, fee):
        held = attempt.step("hold", lambda: post(hold))
        between_commit_and_answer()
        charged = attempt.step("fee", lambda: post(fee))
        return answer(held, charged)


@decorated.post("/awards")
@idempotent(**TERMS)
def award():
    with running() as (prize,):
        receipt, _ = idem.once("award", prize["reference"], lambda: post(prize))
        db.session.commit()
        between_commit_and_answer()
        return answer(receipt)


@contextmanager
def running():
    """Around each view's body. Gives the request's postings."""
    g.view_ran = True
    note("began_at")
    try:
        if request.headers.get("Pause") == IN_SLOW_VIEW:
            db.session.rollback()  # as before a call to a provider, which needs no connection
            lease = current_app.config["IDEMPOTENCY_LEASE_SECONDS"]
            wait_for_a_fault(IN_SLOW_VIEW, SLOW_VIEW_LEASES * lease)
        yield request.json["postings"]
    finally:
        note("ended_at")


def answer(*receipts):
    # The nonce sets two runs apart even when steps or a domain key give them the same receipts.
    nonce = "" if RECOVERS and request.path in COMMITS else uuid.uuid4().hex
    return {"receipts": receipts, "nonce": nonce}, 201


def post(posting):
    if current_app.config.get("SABOTAGED") == sabotage.SHARED_TRANSACTION:
        with sabotage.separate_transaction(db.engine.url) as connection:
            return write(posting, connection)
    return write(posting, db.session)


def write(posting, connection):
    receipt = uuid.uuid4().hex
    writer = {"request": request.headers["Request"], "worker": os.getpid()}
    connection.execute(ADD_ENTRY, {"receipt": receipt, **writer, **posting})
    connection.execute(ADD_TO_BALANCE, {name: posting[name] for name in ("account", "amount")})
    wait_for_a_fault(BEFORE_COMMIT)
    return receipt


def between_commit_and_answer():
    """The worst moment for a failure."""
    if "Raise" in request.headers:
        raise RuntimeError("The request asked for this exception.")
    wait_for_a_fault(AFTER_COMMIT)


def wait_for_a_fault(moment, seconds=PAUSE_SECONDS):
    if request.headers.get("Pause") == moment and not g.get("has_paused"):
        g.has_paused = True
        key = uuid.UUID(request.headers["Idempotency-Key"])
        Path(current_app.config["PAUSED_DIRECTORY"], f"{key}.{os.getpid()}").touch()
        time.sleep(seconds)
