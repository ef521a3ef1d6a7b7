"""Deletes expired rows in the background, at a pace that leaves room for requests."""

import time
from itertools import chain

from ..storage.expiry import Expiry
from .scheduler import exiting

#: The sweep rests this many times as long as it works.
_REST = 4


def sweep(expiry: Expiry, interval: float) -> None:
    """Delete batches until none is left, or the next sweep is nearly due."""
    started = time.monotonic()
    # A long backlog of records waits for the next run, so that reservations get their turn.
    deadline = started + 0.9 * interval
    for deleted in chain(expiry.sweep_reservations(), expiry.sweep_records()):
        now = time.monotonic()
        # With nothing deleted, another process is at the same rows and can carry on alone.
        if not deleted or now > deadline or exiting.is_set():
            return
        time.sleep(min(_REST * (now - started), deadline - now))
        started = time.monotonic()
