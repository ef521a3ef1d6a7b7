"""Ways to take the outbox row out of the order's transaction, from outside the library."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from flask import current_app

from flask_idem import attempt


def _defer_at_once(db, defer):
    """In a transaction of its own, which the attempt cannot see: as if to a broker."""
    app = current_app._get_current_object()

    def enqueue():
        with app.app_context():
            defer()
            db.session.commit()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(enqueue).result()


def _defer_after_the_commit(db, defer):
    attempt.on_commit(partial(_defer_at_once, db, defer))


EARLY, LATE = "early", "late"
SABOTAGES = {EARLY: _defer_at_once, LATE: _defer_after_the_commit}
