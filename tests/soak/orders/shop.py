"""The extensions and the two actions that the shop's views and tasks share."""

import uuid

from flask import current_app, has_request_context, request
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency
from tests.soak.orders import books
from tests.soak.orders.mishaps import Mishaps

db = SQLAlchemy(metadata=books.metadata)
idem = Idempotency(db, scope=lambda: request.headers["Caller"])


def post(kind, reference, amount):
    """Write an entry to the ledger without committing, and return its receipt."""
    receipt = uuid.uuid4().hex
    entry = {"receipt": receipt, "kind": kind, "reference": reference, "amount": amount}
    db.session.execute(books.entries.insert(), entry | {"in_request": has_request_context()})
    return receipt


def meet(moment, reference):
    """Raise, or wait for a fault, if the plan says so for this moment of this operation."""
    Mishaps(current_app.config["MISHAPS_DIRECTORY"]).meet(moment, reference)
