"""Ways to take a guarantee away from outside the library, so that the checker has to fail."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from flask import current_app

from flask_idem import attempt

EARLY, LATE = "early-enqueue", "late-enqueue"
FRESH_KEYS, NO_REFUND, SPENT_RETRIES = "fresh-keys", "no-refund", "spent-retries"
SABOTAGES = EARLY, LATE, FRESH_KEYS, NO_REFUND, SPENT_RETRIES

# Tasks are declared before there is an app whose settings could be read.
_CHOSEN = os.environ.get("FLASK_SABOTAGED")


def enqueue(db, defer):
    """Call `defer`, in the order's transaction unless it is to be taken out of it."""
    if _CHOSEN == EARLY:
        _defer_at_once(db, defer)
    elif _CHOSEN == LATE:
        attempt.on_commit(partial(_defer_at_once, db, defer))
    else:
        defer()


def task_key(key):
    """Return the key, unless each asker is to make up its own."""
    return uuid.uuid4().hex if _CHOSEN == FRESH_KEYS else key


def retries(usual):
    """Return how many retries a payout has."""
    return 0 if _CHOSEN == SPENT_RETRIES else usual


def loses_every_answer():
    """Return whether the provider is never heard from after it has paid."""
    return _CHOSEN == SPENT_RETRIES


def drop_the_refund(db):
    """Roll the refund's entry back, if refunds are to have no effect."""
    if _CHOSEN == NO_REFUND:
        db.session.rollback()


def _defer_at_once(db, defer):
    """Defer in a transaction that the attempt cannot see, as if to a broker."""
    app = current_app._get_current_object()

    def commit():
        with app.app_context():
            defer()
            db.session.commit()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(commit).result()
