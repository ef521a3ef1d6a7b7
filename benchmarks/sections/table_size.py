"""The same requests against a small and a large table of stored responses, on PostgreSQL."""

from benchmarks.client import Client
from benchmarks.guards import decorator
from benchmarks.ledger import create_app, pay
from benchmarks.records import Records
from benchmarks.report import ms, print_table
from benchmarks.timing import time_clients
from tests.support.databases import PostgreSQL

SMALL = 10_000


def run(quick):
    large = 100_000 if quick else 10_000_000
    with PostgreSQL(durable=True) as server:
        clients = {}
        for count in (large, SMALL):
            records = Records(server)
            records.fill(count)
            print(f"{count:,} records take {records.megabytes():,.0f} MB with their indexes.")
            clients[count] = Client(create_app(records.url, decorator), pay)
        times = time_clients(clients, seconds=1 if quick else 6)
    pairs = zip(times[SMALL], times[large], strict=True)
    print_table(
        [
            {
                "Work": work,
                f"{SMALL:,} records": ms(on_small),
                f"{large:,} records": ms(on_large),
                "Gap": f"{on_large / on_small - 1:+.1%}",
            }
            for work, (on_small, on_large) in zip(("first request", "replay"), pairs, strict=True)
        ]
    )
