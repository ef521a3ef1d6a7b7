"""Bytes of PostgreSQL's write-ahead log for one request, which a standby and a backup also carry.

The figures leave out vacuuming, and the whole pages that are logged after a checkpoint.
"""

from benchmarks.client import Client, expect
from benchmarks.guards import BASELINE, OURS, paying_view, unprotected
from benchmarks.ledger import create_app
from benchmarks.report import print_table
from tests.support.databases import PostgreSQL

QUIET = {"autovacuum": "off", "full_page_writes": "off", "checkpoint_timeout": "1h"}


def run(quick):
    count = 100 if quick else 5000
    print(f"Each figure is the mean of {count:,} requests.\n")
    with PostgreSQL(settings=QUIET) as server:
        guards = {BASELINE: unprotected, **OURS}
        print_table([measure(server, name, guard, count) for name, guard in guards.items()])


def measure(server, name, guard, count):
    database = server.create_database()
    app = create_app(server.url(database), guard, IDEMPOTENCY_SWEEP_SECONDS=0)
    client = Client(app, paying_view(name))

    def logged(action, times):
        before = log_position(server)
        for _ in range(times):
            action()
        return f"{(log_position(server) - before) / count:,.0f} B"

    def sweep():
        expect(
            "the sweep's exit code", app.test_cli_runner().invoke(args="idem sweep").exit_code, 0
        )
        expect("records left", server.execute("SELECT id FROM idempotency_records", database), [])

    row = {"Guard": name, "First request": logged(client.first, count)}
    if client.can_replay:
        row["Replay"] = logged(client.replay, count)
        for table in ("records", "reservations"):
            server.execute(f"UPDATE idempotency_{table} SET expires_at = 0", database)
            server.execute(f"VACUUM idempotency_{table}", database)  # of what that update left
        row["Sweeping its rows"] = logged(sweep, 1)
    client.finish()
    return row


def log_position(server):
    """Where the next entry will go. Unlike the flushed position, this counts every commit."""
    return int(server.execute("SELECT pg_current_wal_insert_lsn() - '0/0'")[0][0])
