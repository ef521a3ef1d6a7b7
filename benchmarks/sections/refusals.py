"""Answers that write no ledger row, and `idem.lookup`, on PostgreSQL in the default mode."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

from benchmarks.client import Client, expect, payment
from benchmarks.feature_views import answering
from benchmarks.guards import decorator, unprotected
from benchmarks.ledger import create_app, pay
from benchmarks.report import ms, print_table
from benchmarks.timing import interleave
from flask_idem import policies
from tests.support.databases import PostgreSQL

started, measured = Event(), Event()


def refuse():
    return {"error": "No funds"}, 402


def refuse_slowly():
    started.set()
    measured.wait(60)
    return refuse()


def run(quick):
    with PostgreSQL(durable=True) as server, ThreadPoolExecutor() as pool:
        url = server.url(server.create_database())

        def client(view, guard=decorator):
            return Client(create_app(url, guard, [view]), view)

        bare, refused, waiting = client(refuse, unprotected), client(refuse), client(refuse_slowly)
        wallet = client(refuse, partial(decorator, policy=policies.WALLET))
        paid, paid_at_length = client(pay), client(answering(1_000_000))
        used, long_used = used_key(paid), used_key(paid_at_length)
        running = pool.submit(send, waiting, 402, "running")
        started.wait(60)
        cases = {
            "a replay, for scale": paid.replay,
            "the view's 402, with no guard": partial(send, bare, 402),
            "the view's 402, which frees the key": partial(send, refused, 402),
            "the view's 402, which `WALLET` stores": partial(send, wallet, 402),
            "no key (400)": partial(send, paid, 400, key=""),
            "in progress (409)": partial(send, waiting, 409, "running"),
            "another request under a used key (422)": partial(send, paid, 422, used),
            "the same, where 1 MB is stored": partial(send, paid_at_length, 422, long_used),
            "`idem.lookup` of an unknown key": partial(look_up, paid, "unknown", None),
            "`idem.lookup` of a used key": partial(look_up, paid, used, 201),
            "`idem.lookup` of a 1 MB response": partial(look_up, paid_at_length, long_used, 201),
        }
        try:
            times = interleave(cases, seconds=0 if quick else 4)
        finally:
            measured.set()
        running.result()
        for each in (bare, refused, waiting, wallet, paid, paid_at_length):
            each.finish()
    print_table([{"Answer": name, "Takes": ms(seconds)} for name, seconds in times.items()])


def used_key(client):
    client.first()
    return client.completed[0][0]


def send(client, status, key=None):
    """Send another amount than `Client.first` does, by default under a new key."""
    key = str(uuid.uuid4()) if key is None else key
    return client.send(key, payment(key, amount=1), status)[0]


def look_up(client, key, status):
    with client.app.app_context():
        began = time.perf_counter()
        record = client.app.idem.lookup(client.caller, key)
        seconds = time.perf_counter() - began
    expect("the status that was looked up", record and record.status, status)
    return seconds
