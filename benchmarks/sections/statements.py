"""Round trips to PostgreSQL in one request, counted on the wire. BEGIN and COMMIT count too."""

from benchmarks.client import Client
from benchmarks.guards import BASELINE, OURS, paying_view, unprotected
from benchmarks.ledger import create_app, pay
from benchmarks.report import print_table
from benchmarks.tasks import deferring_guard, pay_and_defer
from tests.support.databases import PostgreSQL
from tests.support.proxy import Proxy

#: Past the fifth use of a statement, at which psycopg spends a round trip on preparing it.
WARM_UP = 8

CASES = {
    BASELINE: (unprotected, pay),
    **{name: (guard, paying_view(name)) for name, guard in OURS.items()},
    "flask_idem, and one `defer`": (deferring_guard, pay_and_defer),
}
NO_BACKGROUND_JOBS = {"IDEMPOTENCY_POLL_SECONDS": 0, "IDEMPOTENCY_SWEEP_SECONDS": 0}


def run(quick):
    rows = []
    with PostgreSQL() as server, Proxy(server.url(server.create_database())) as proxy:
        for name, (guard, view) in CASES.items():
            client = Client(create_app(proxy.url, guard, [view], **NO_BACKGROUND_JOBS), view)
            row = {"Guard": name, "First request": round_trips(proxy, client.first)}
            if client.can_replay:
                row["Replay"] = round_trips(proxy, client.replay)
            client.finish()
            rows.append(row)
    print_table(rows)


def round_trips(proxy, send):
    for _ in range(WARM_UP):
        send()
    with proxy.recording() as statements:
        send()
    return len(statements)
