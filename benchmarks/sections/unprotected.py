"""GET routes on PostgreSQL, in apps with and without the extension.

The control is a second set of apps without it. Its gap is the noise of the measurement.
"""

from functools import partial
from itertools import product
from statistics import mean

import sqlalchemy as sa
from werkzeug.test import create_environ

from benchmarks.client import Client, call, expect
from benchmarks.guards import OURS, unprotected
from benchmarks.ledger import Entry, create_app, pay, session
from benchmarks.report import goal, print_table
from benchmarks.timing import interleave
from tests.support.databases import PostgreSQL

WITHOUT, CONTROL = "no extension", "no extension (control)"
GUARDS = {WITHOUT: unprotected, CONTROL: unprotected, **OURS}
TOLERANCE = 0.02

# Two equal apps differ a little, by their place in memory and their connection, so use several.
COPIES = 4


def no_query():
    return {"amount": 1250}


def one_query():
    return {"amount": session().scalar(sa.select(Entry.amount).where(Entry.id == 1))}


ROUTES = {"no query": no_query, "one query": one_query}


def run(quick):
    with PostgreSQL(durable=True) as server:
        url = server.url(server.create_database())
        clients = {
            (name, copy): client_of_new_app(url, GUARDS[name])
            for copy, name in product(range(COPIES), GUARDS)
        }
        rows = []
        for route, view in ROUTES.items():
            print(f"With {route}.", end=" ")
            times = time_route(clients, view, seconds=1 if quick else 12)
            rows += [row(route, name, times) for name in times]
        for client in clients.values():
            client.finish()
    print_table(rows)


def client_of_new_app(url, guard):
    app = create_app(url, guard)
    for view in ROUTES.values():
        app.get(f"/{view.__name__}")(view)
    client = Client(app, pay)
    client.first()  # starts whatever the extension runs in the background
    return client


def time_route(clients, view, seconds):
    """Map each kind of app to the mean of its copies' medians."""
    environ = create_environ(f"/{view.__name__}")
    medians = interleave(
        {key: partial(get, client.app, environ) for key, client in clients.items()},
        seconds,
        block=20,
    )
    return {name: mean(medians[name, copy] for copy in range(COPIES)) for name in GUARDS}


def get(app, environ):
    seconds, status, _, body = call(app, environ.copy())
    expect("the answer", (status, body), (200, b'{"amount":1250}\n'))
    return seconds


def row(route, name, times):
    gap, noise = (times[each] / times[WITHOUT] - 1 for each in (name, CONTROL))
    cells = {"Route": route, "App": name, "Request": f"{times[name] * 1e6:.1f} µs"}
    if name != WITHOUT:
        cells["Gap"] = f"{gap:+.1%}"
    if name in OURS:
        cells |= goal(f"within {TOLERANCE:.0%}", gap <= TOLERANCE)
        if abs(noise) > min(TOLERANCE, abs(gap - TOLERANCE)):
            cells["Result"] = "too noisy to tell"
    return cells
