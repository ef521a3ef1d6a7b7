"""Requests a second from many threads of one process, with PostgreSQL far away.

The threads mostly wait for the database. So a guard should cost in proportion to its round trips,
and any more means that the threads are waiting for each other.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.client import Client, expect
from benchmarks.guards import BASELINE, OURS, paying_view, unprotected
from benchmarks.ledger import count_entries, create_app
from benchmarks.relay import Relay
from benchmarks.report import print_table, rate_cells
from benchmarks.timing import in_rounds
from tests.support.databases import PostgreSQL

THREADS = 32
DELAY_SECONDS = 0.05
POOL = {"pool_size": THREADS, "max_overflow": 0}
#: Long enough to open the connections and prepare the statements on each.
WARMING_SECONDS = 3


def run(quick):
    seconds, rounds = (1, 1) if quick else (4, 3)
    print(
        f"{THREADS} threads, an app pool of {THREADS}, and {DELAY_SECONDS * 1000:.0f} ms added to"
        f" each round trip. A sample is {seconds} s of load."
    )
    with PostgreSQL(durable=True) as server:
        url = server.url(server.create_database())
        with Relay(url, DELAY_SECONDS) as relay:
            cases = {
                name: partial(sample_rate, url, relay, name, guard, seconds)
                for name, guard in {BASELINE: unprotected, **OURS}.items()
            }
            rates = in_rounds(cases, rounds)
    print_table([{"Guard": name} | rate_cells(rates[name], rates[BASELINE]) for name in rates])


def sample_rate(url, relay, name, guard, seconds):
    """Each sample has an app of its own, so that only one app's connections are open at a time."""
    app = create_app(relay.url, guard, SQLALCHEMY_ENGINE_OPTIONS=POOL)
    clients = [Client(app, paying_view(name)) for _ in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        start = time.monotonic() + WARMING_SECONDS
        rate = sum(pool.map(partial(one_threads_rate, start, start + seconds), clients))
    for client in clients:
        expect("ledger rows", count_entries(url, client.caller), len(client.completed))
    if hasattr(app, "idem"):
        app.idem.close(app)
    with app.app_context():
        app.extensions["sqlalchemy"].engine.dispose()
    return rate


def one_threads_rate(start, end, client):
    """Send one request after another, and count those that begin between `start` and `end`."""
    while (began := time.monotonic()) < start:
        client.first()
    count = 0
    while not count or time.monotonic() < end:
        client.first()
        count += 1
    return count / (time.monotonic() - began)
