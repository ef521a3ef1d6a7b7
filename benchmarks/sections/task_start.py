"""From just before a view's commit to the start of the task that it deferred, on PostgreSQL.

The process that runs the task is idle, and has its default settings.
"""

import random
import time
from contextlib import contextmanager
from statistics import median, quantiles

import sqlalchemy as sa

from benchmarks.client import Client, expect
from benchmarks.queues import OurQueue
from benchmarks.report import ms, print_table
from benchmarks.starts import count_starts, read_starts
from benchmarks.tasks import pay_and_defer, task_app
from tests.support.databases import PostgreSQL
from tests.support.processes import wait_until

WARM_UP = 5


def run(quick):
    count = 10 if quick else 100
    print(f"Each row is {count} tasks.\n")
    with PostgreSQL(durable=True) as server:
        here, apart, held = (OurQueue(server, "do_nothing") for _ in range(3))
        rows = [row("the process that deferred it", delays(here, count))]
        with dead_rows(held, 20_000 if quick else 200_000) as behind:
            rows.append(row(f"the same, behind {behind:,} dead rows", delays(held, count)))
        with apart.worker():
            rows.append(row("`flask idem work`", delays(apart, count, IDEMPOTENCY_POLL_SECONDS=0)))
    print_table(rows)


@contextmanager
def dead_rows(queue, count):
    """Hold a snapshot, which keeps the rows of tasks that finish after it from being cleaned up."""
    queue.add_in_bulk(count)
    with queue.engine.execution_options(isolation_level="REPEATABLE READ").connect() as old:
        old.execute(sa.text("SELECT 1"))
        with queue.engine.connect() as connection:
            connection.execute(sa.text("DELETE FROM idempotency_tasks"))
        yield count


def delays(queue, count, **config):
    app = task_app(queue.url, STARTS=str(queue.starts), **config)
    commits = []
    session = app.extensions["sqlalchemy"].session
    sa.event.listen(session, "before_commit", lambda _: commits.append(time.monotonic()))
    client, sent = Client(app, pay_and_defer), []
    for _ in range(WARM_UP + count):
        commits.clear()  # of the last task's commit
        client.first()
        sent.append(commits[0])
        wait_until(lambda: count_starts(queue.starts) >= len(sent))
        time.sleep(random.uniform(0.025, 0.05))  # out of step with the worker's polling
    client.finish()
    starts = read_starts(queue.starts)
    expect("tasks started", len(starts), len(sent))
    return [start - commit for commit, start in zip(sent, starts, strict=True)][WARM_UP:]


def row(runner, seconds):
    return {
        "Run by": runner,
        "Median": ms(median(seconds)),
        "p99": ms(quantiles(seconds, n=100, method="inclusive")[-1]),
        "Longest": ms(max(seconds)),
    }
