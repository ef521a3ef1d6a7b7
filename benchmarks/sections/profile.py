"""Where a protected request spends its time on PostgreSQL, in the view that ends at its commit."""

import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median
from unittest.mock import patch

from benchmarks.client import Client
from benchmarks.guards import decorator
from benchmarks.ledger import create_app, pay
from benchmarks.report import ms, print_table
from benchmarks.timing import BLOCK
from flask_idem import lifecycle
from flask_idem.lifecycle import Lifecycle
from flask_idem.storage.records import Records
from flask_idem.storage.reservations import Reservations
from tests.support.databases import PostgreSQL

PARTS = {
    "caller, key and fingerprint": (lifecycle, "admit"),
    "claim, with our pool": (Lifecycle, "_reserve"),
    "of which its one statement": (Reservations, "_claim"),
    "the record's insert": (Records, "write"),
    "building the replay": (Lifecycle, "_answer_duplicate"),
    "the whole guard, with any view and commit": (Lifecycle, "guard"),
}


def run(quick):
    samples, kind = defaultdict(list), None

    def timed(part, function):
        def call(*args, **kwargs):
            started = time.perf_counter()
            result = function(*args, **kwargs)
            samples[part, kind].append(time.perf_counter() - started)
            return result

        return call

    with PostgreSQL(durable=True) as server, ExitStack() as patches:
        client = Client(create_app(server.url(server.create_database()), decorator), pay)
        for part, (owner, name) in PARTS.items():
            patches.enter_context(patch.object(owner, name, timed(part, getattr(owner, name))))
        kinds = {"First request": client.first, "Replay": client.replay}
        for _ in range(10 if quick else 200):
            for kind, send in kinds.items():
                samples["the whole request", kind] += [send() for _ in range(BLOCK)]
        client.finish()

    print_table(
        [
            {"Part": part}
            | {kind: ms(median(found)) if (found := samples[part, kind]) else "" for kind in kinds}
            for part in [*PARTS, "the whole request"]
        ]
    )
