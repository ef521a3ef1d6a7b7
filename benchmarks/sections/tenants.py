"""What idle tenants cost a process that has one app for each tenant's PostgreSQL database.

Each app declares a task and has the default settings. It serves one request and is then left alone,
so all that remains is polling and sweeping. The connections in the apps' own pools are not counted.
"""

import threading
import time
from statistics import mean

import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from benchmarks.apart import run_apart
from benchmarks.client import expect
from benchmarks.report import print_table
from flask_idem import Idempotency, idempotent
from tests.support.databases import PostgreSQL
from tests.support.processes import wait_until

TENANTS = (1, 50)
#: When each sample begins, in seconds since the last request. An app counts as idle after 60.
STARTS = (15, 75)
#: A sample is as long as the sweep's interval, so that it holds one sweep of each tenant.
SAMPLE_SECONDS = 30
PAUSE_SECONDS = 0.02
CONNECTIONS = sa.text("SELECT count(*) FROM pg_stat_activity WHERE datname LIKE 'test%'")


def run(quick):
    counts, starts, seconds = ((1, 3), (0,), 1) if quick else (TENANTS, STARTS, SAMPLE_SECONDS)
    print(
        f"A sample is {seconds} s, with a reading every {PAUSE_SECONDS * 1000:.0f} ms, so a briefer"
        " peak may be missed. The threads are those that the process did not have without apps.\n"
    )
    rows = []
    with PostgreSQL() as server:
        for count in counts:
            urls = [server.url(server.create_database()) for _ in range(count)]
            rows += run_apart(measure, server.url(server.system_database), urls, starts, seconds)
    print_table(rows)


class Tenant:
    """An app with one task, which notes each new connection to its database in `connects`."""

    def __init__(self, url, connects):
        self.app = app = Flask(__name__)
        app.config["SQLALCHEMY_DATABASE_URI"] = url
        db = SQLAlchemy(app)
        self.idem = Idempotency(db, scope=lambda: "caller", app=app)
        self.mailed = threading.Event()
        mail = self.idem.task(lambda: self.mailed.set(), name="mail")

        @app.post("/orders")
        @idempotent(commit=True)
        def order():
            mail.defer()
            return {}, 201

        with app.app_context():
            self.engine = db.engine
            db.create_all()
        sa.event.listen(self.engine, "connect", lambda *_: connects.append(url))

    def serve_a_request(self):
        headers = {"Idempotency-Key": "0123456789abcdef"}
        with self.app.test_client().post("/orders", headers=headers, json={}) as response:
            expect("status", response.status_code, 201)
        wait_until(self.mailed.is_set)

    def count_pooled(self):
        return self.engine.pool.checkedin() + self.engine.pool.checkedout()


def measure(system_url, urls, starts, seconds):
    """Return a row for each sample. This needs a process of its own, whose threads it counts."""
    other_threads, connects, rows = threading.active_count(), [], []
    tenants = [Tenant(url, connects) for url in urls]
    for tenant in tenants:
        tenant.serve_a_request()
    idle_since = time.monotonic()
    with sa.create_engine(system_url, isolation_level="AUTOCOMMIT").connect() as observer:
        for start in starts:
            time.sleep(max(idle_since + start - time.monotonic(), 0))
            connects.clear()
            threads, ours, began = [], [], time.monotonic()
            while (elapsed := time.monotonic() - began) < seconds:
                threads.append(threading.active_count() - other_threads)
                pooled = sum(tenant.count_pooled() for tenant in tenants)
                ours.append(observer.scalar(CONNECTIONS) - pooled)
                time.sleep(PAUSE_SECONDS)
            rows.append(
                {
                    "Tenants": str(len(tenants)),
                    "Idle for": f"{start} to {start + seconds} s",
                    "Threads, mean": f"{mean(threads):.1f}",
                    "Threads, peak": str(max(threads)),
                    "Our connections, mean": f"{mean(ours):.1f}",
                    "Our connections, peak": str(max(ours)),
                    "Connects a second": f"{len(connects) / elapsed:.1f}",
                }
            )
    for tenant in tenants:
        tenant.idem.close(tenant.app)
    return rows
