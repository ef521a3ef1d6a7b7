"""Requests a second under new keys, over HTTP with gunicorn and PostgreSQL."""

from contextlib import ExitStack
from functools import partial
from itertools import product

from benchmarks.guards import BASELINE, CONTENDERS, OURS, PEERS
from benchmarks.ledger import SHAPES
from benchmarks.load import CONNECTIONS, WORKERS, LedgerServer
from benchmarks.report import goal, print_table
from benchmarks.timing import interleave
from tests.support.databases import PostgreSQL


def run(quick):
    print(f"{WORKERS} sync workers and {CONNECTIONS} connections. A sample is one second of load.")
    with PostgreSQL(durable=True) as database, ExitStack() as stack:
        url = database.url(database.create_database())
        servers = {name: stack.enter_context(LedgerServer(url, name)) for name in CONTENDERS}
        cases = {
            (shape, name): partial(sample_rate, servers[name], SHAPES[shape])
            for shape, name in product(SHAPES, servers)
        }
        rates = interleave(cases, seconds=0 if quick else 70, block=1)
    print_table([row(shape, name, rates) for shape, name in rates])


def sample_rate(server, view):
    return server.load(view, seconds=1).rate


def row(shape, name, rates):
    rate = rates[shape, name]
    share = rate / rates[shape, BASELINE]
    cells = {
        "View": shape,
        "Guard": name,
        "Requests a second": f"{rate:,.0f}",
        "Of unprotected": f"{share:.0%}",
    }
    if name in OURS:
        ahead = all(rate > rates[shape, peer] for peer in PEERS)
        cells |= goal("at least 75%, and above each peer", share >= 0.75 and ahead)
    return cells
