"""Requests a second under new keys, over HTTP with gunicorn and PostgreSQL, and their CPU time.

That is the time of gunicorn's processes and PostgreSQL's together. It varies less than the rate.
"""

from contextlib import ExitStack
from functools import partial

from benchmarks.guards import BASELINE, paying_view, views_by_case
from benchmarks.load import CONNECTIONS, WORKERS, LedgerServer
from benchmarks.machine import cpu_seconds
from benchmarks.peer_guards import CONTENDERS
from benchmarks.report import ms, print_table, rate_cells
from benchmarks.timing import in_rounds
from tests.support.databases import PostgreSQL

BEST_PEER = "justonce"


def run(quick):
    print(f"{WORKERS} sync workers and {CONNECTIONS} connections. A sample is one second of load.")
    with PostgreSQL(durable=True) as database, ExitStack() as stack:
        url = database.url(database.create_database())
        servers = {name: stack.enter_context(LedgerServer(url, name)) for name in CONTENDERS}
        cases = {
            (shape, name): partial(measure, servers[name], database, view)
            for (shape, name), view in views_by_case(servers).items()
        }
        for name, server in servers.items():
            server.load(paying_view(name), seconds=1)  # warms it up
        found = in_rounds(cases, 1 if quick else 9)
    added = {
        (shape, name): cpu - found[shape, BASELINE][1] for (shape, name), (_, cpu) in found.items()
    }
    print_table(
        [
            {"View": shape, "Guard": name}
            | rate_cells(rate, found[shape, BASELINE][0])
            | {"CPU for a request": ms(cpu), "Added": ms(added[shape, name])}
            | {f"Of {BEST_PEER}'s": f"{added[shape, name] / added[shape, BEST_PEER]:.2f}"}
            for (shape, name), (rate, cpu) in found.items()
        ]
    )


def measure(server, database, view):
    """Return the rate of one second of load, and the CPU time for each of its requests."""
    spent = partial(cpu_seconds, server.process.pid, database.process.pid)
    before = spent()
    load = server.send(view, seconds=1)
    seconds = spent() - before
    server.check(load)  # Off the clock, since it reads the whole ledger.
    return load.rate, seconds / load.requests
