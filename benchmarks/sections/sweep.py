"""Load over HTTP on PostgreSQL, first with no sweep, then while the app sweeps expired records."""

import time
from contextlib import contextmanager
from functools import partial

from benchmarks.client import expect
from benchmarks.guards import DEFAULT
from benchmarks.ledger import pay
from benchmarks.load import LedgerServer
from benchmarks.machine import proc_mebibytes
from benchmarks.records import Records
from benchmarks.report import ms, print_table
from tests.support.databases import PostgreSQL
from tests.support.servers import wait_until

# Longer than the warm-up, so that the first sweep starts after it.
SWEEP_SECONDS = 2


def run(quick):
    expired, longest_seconds = (20_000, 20) if quick else (50_000, 60)
    with PostgreSQL(durable=True) as database:
        records = Records(database)
        records.fill(expired, expired=True)
        with warm_server(records, sweep_seconds=0) as server:
            calm = server.load(pay, seconds=2 if quick else 8)
            calm_memory = peak_memory(server)
        expect("expired records with no sweep", records.count_expired(), expired)
        oldest = records.oldest_expired()
        with warm_server(records, SWEEP_SECONDS) as server:
            wait_until(lambda: records.oldest_expired() != oldest)
            busy = server.load(pay, longest_seconds, partial(await_sweep, records, longest_seconds))
            busy_memory = peak_memory(server)
        left = records.count_expired()

    print(f"The sweep removed {expired - left:,} of {expired:,} records in {busy.seconds:.0f} s.\n")
    print_table(
        [
            row("requests a second", calm.rate, busy.rate, "{:,.0f}".format),
            row("median", calm.p50, busy.p50, ms),
            row("p99", calm.p99, busy.p99, ms),
            row("peak memory of a worker", calm_memory, busy_memory, "{:.1f} MiB".format),
        ]
    )


@contextmanager
def warm_server(records, sweep_seconds):
    with LedgerServer(records.url, DEFAULT, IDEMPOTENCY_SWEEP_SECONDS=sweep_seconds) as server:
        server.load(pay, seconds=1)
        yield server


def await_sweep(records, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.25)  # polling harder would add to the load
        if records.oldest_expired() is None:
            return


def peak_memory(server):
    return max(proc_mebibytes(f"{pid}/status", "VmHWM") for pid in server.worker_pids())


def row(measure, calm, busy, show):
    return {
        "Measure": measure,
        "No sweep": show(calm),
        "Sweeping": show(busy),
        "Ratio": f"{busy / calm:.2f}x",
    }
