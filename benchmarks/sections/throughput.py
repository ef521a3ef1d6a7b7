"""Requests a second under new keys, over HTTP with gunicorn and PostgreSQL."""

from contextlib import ExitStack
from functools import partial

from benchmarks.guards import BASELINE, paying_view, views_by_case
from benchmarks.load import CONNECTIONS, WORKERS, LedgerServer
from benchmarks.peer_guards import CONTENDERS
from benchmarks.report import print_table, rate_cells
from benchmarks.timing import in_rounds
from tests.support.databases import PostgreSQL


def run(quick):
    print(f"{WORKERS} sync workers and {CONNECTIONS} connections. A sample is one second of load.")
    with PostgreSQL(durable=True) as database, ExitStack() as stack:
        url = database.url(database.create_database())
        servers = {name: stack.enter_context(LedgerServer(url, name)) for name in CONTENDERS}
        cases = {
            (shape, name): partial(servers[name].rate, view, seconds=1)
            for (shape, name), view in views_by_case(servers).items()
        }
        for name, server in servers.items():
            server.load(paying_view(name), seconds=1)  # warms it up
        rates = in_rounds(cases, 1 if quick else 3)
    print_table(
        [
            {"View": shape, "Guard": name} | rate_cells(rate, rates[shape, BASELINE])
            for (shape, name), rate in rates.items()
        ]
    )
