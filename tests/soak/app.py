"""The API under soak. Each view posts to the ledger in another way, and returns the receipts."""

import gc
import os
import threading
import time
import uuid
from pathlib import Path

import sqlalchemy as sa
from flask import Blueprint, Flask, current_app, g, request
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, attempt, idempotent
from tests.soak import sabotage
from tests.soak.ledger import accounts, entries, metadata, open_accounts

PAUSE_SECONDS = 1

if "FAKETIME" in os.environ:
    # libfaketime 0.9.10 fails the system call behind time.sleep with EINVAL. This waits as long.
    time.sleep = threading.Event().wait

db = SQLAlchemy(metadata=metadata)
idem = Idempotency(db, scope=lambda: g.caller)

decorated = Blueprint("decorated", __name__)
hooked = Blueprint("hooked", __name__)
idem.protect(hooked)

FIND_CALLER = sa.select(accounts.c.id).where(accounts.c.id == sa.bindparam("caller"))
ADD_ENTRY = entries.insert()
ADD_TO_BALANCE = (
    accounts.update()
    .where(accounts.c.id == sa.bindparam("account"))
    .values(balance=accounts.c.balance + sa.bindparam("amount"))
)


def create_app(**config):
    app = Flask(__name__)
    app.config.from_prefixed_env()
    app.config.update(config)
    db.init_app(app)
    idem.init_app(app)
    app.before_request(authenticate)
    app.after_request(tell_whether_the_view_ran)
    app.register_blueprint(decorated)
    app.register_blueprint(hooked)
    return app


def create_preloaded_app():
    app = create_app()
    gc.freeze()  # or each new worker's collector would copy the master's memory, page by page
    return app


def create_tables(url, sabotaged=None):
    app = create_app(SQLALCHEMY_DATABASE_URI=url)
    with app.app_context():
        db.create_all()
        open_accounts(db.session)
        if sabotaged == sabotage.FENCE:
            sabotage.remove_fence(db.session)
        db.session.commit()
        db.session.close()
        db.engine.dispose()
    idem.close(app)


def authenticate():
    # As in most apps, this opens the session's transaction before the key is looked at.
    g.caller = db.session.scalar(FIND_CALLER, {"caller": request.headers.get("Caller", type=int)})


def tell_whether_the_view_ran(response):
    response.headers["View-Ran"] = "true" if g.get("view_ran") else "false"
    return response


@decorated.post("/deposits")
@idempotent
def deposit():
    (credit,) = postings()
    receipt = post(credit)
    db.session.commit()
    between_commit_and_answer()
    return answer(receipt)


@hooked.post("/transfers")
def transfer():
    debit, credit = postings()
    debited = post(debit)
    db.session.commit()
    between_commit_and_answer()
    credited = post(credit)
    db.session.commit()
    return answer(debited, credited)


@decorated.post("/payouts")
@idempotent
def payout():
    hold, fee = postings()
    held = attempt.step("hold", lambda: post(hold))
    between_commit_and_answer()
    charged = attempt.step("fee", lambda: post(fee))
    return answer(held, charged)


@decorated.post("/awards")
@idempotent
def award():
    (prize,) = postings()
    receipt, _ = idem.once("award", prize["reference"], lambda: post(prize))
    db.session.commit()
    between_commit_and_answer()
    return answer(receipt)


def postings():
    g.view_ran = True
    return request.json["postings"]


def answer(*receipts):
    # The nonce sets two runs apart even when steps or a domain key give them the same receipts.
    return {"receipts": receipts, "nonce": uuid.uuid4().hex}, 201


def post(posting):
    if current_app.config.get("SABOTAGED") == sabotage.SHARED_TRANSACTION:
        with sabotage.separate_transaction(db.engine.url) as connection:
            return write(posting, connection)
    return write(posting, db.session)


def write(posting, connection):
    receipt = uuid.uuid4().hex
    connection.execute(ADD_ENTRY, {"receipt": receipt, **posting})
    connection.execute(ADD_TO_BALANCE, {name: posting[name] for name in ("account", "amount")})
    return receipt


def between_commit_and_answer():
    """The worst moment for a failure. A request can ask to fail here, or to wait for a fault."""
    match request.headers.get("After-Commit"):
        case "raise":
            raise RuntimeError("The request asked for this exception.")
        case "pause":
            key = uuid.UUID(request.headers["Idempotency-Key"])
            Path(current_app.config["PAUSED_DIRECTORY"], f"{key}.{os.getpid()}").touch()
            time.sleep(PAUSE_SECONDS)
