"""Task queues, each in a new database, and the rate at which one worker process drains them."""

import json
import sys

import sqlalchemy as sa
from dbos import DBOSClient, run_dbos_database_migrations

from benchmarks import dbos_worker
from benchmarks.client import WrongResult, expect
from benchmarks.copies import HOUR_MS, add_copies
from benchmarks.ledger import Base, count_entries, session
from benchmarks.machine import proc_mebibytes
from benchmarks.starts import count_starts, read_starts
from benchmarks.tasks import task_app
from tests.support.processes import Server, wait_until
from tests.support.servers import PROJECT

#: The share of a worker's first tasks that is left out of its rate.
WARM_UP = 0.1


class Worker(Server):
    """Runs `python -m` with these arguments."""

    working_directory = PROJECT

    def __init__(self, *arguments):
        super().__init__()
        self.arguments = arguments

    def command(self):
        return [sys.executable, "-m", *self.arguments]

    def ready(self):
        return True

    def wait_until(self, predicate):
        wait_until(lambda: predicate() or not self.running, timeout=300)
        if not self.running or self.log():
            raise WrongResult(f"The worker failed:\n{self.log()[-4000:]}")


class Queue:
    """Holds tasks of one name. A subclass has `add`, `worker` and `unfinished`."""

    def __init__(self, server, task):
        name = server.create_database()
        self.url = server.url(name)
        self.task = task
        self.engine = sa.create_engine(self.url, isolation_level="AUTOCOMMIT")
        self.starts = server.directory / f"{name}.starts"
        self.starts.touch()

    def drain(self, count):
        """Add `count` tasks, have a new worker finish them all, and return its tasks a second."""
        rows_before = count_entries(self.url, "task")
        self.add(count)
        self._execute("ANALYZE")  # as autovacuum would have by now, on a server in use
        rate = self.rate(count, is_over=lambda: not self._execute(self.unfinished).scalar())
        expect("tasks started", count_starts(self.starts), count)
        rows = count_entries(self.url, "task") - rows_before
        expect("ledger rows", rows, count if self.task == "insert_a_row" else 0)
        return rate

    def rate(self, count, is_over=lambda: True):
        """Tasks a second, from start to start, over the next `count` that wait."""
        self.starts.write_bytes(b"")
        with self.worker() as worker:
            worker.wait_until(lambda: count_starts(self.starts) >= count and is_over())
            self.peak_mebibytes = proc_mebibytes(f"{worker.process.pid}/status", "VmHWM")
        starts = read_starts(self.starts)[int(WARM_UP * count) : count]
        return (len(starts) - 1) / (starts[-1] - starts[0])

    def _execute(self, sql):
        with self.engine.connect() as connection:
            return connection.execute(sa.text(sql))


class OurQueue(Queue):
    # It leaves out delayed tasks, and reads the index so as not to slow the worker.
    unfinished = (
        "SELECT count(*) FROM (SELECT FROM idempotency_tasks WHERE name IN ('do_nothing',"
        " 'insert_a_row') AND due_at < (extract(epoch FROM now()) * 1000)::bigint + 600000"
        " ORDER BY name, due_at LIMIT 1) AS first"
    )

    def __init__(self, server, task):
        super().__init__(server, task)
        self.app = task_app(self.url, IDEMPOTENCY_POLL_SECONDS=0)

    def add(self, count):
        with self.app.app_context():
            for _ in range(count):
                self.app.tasks[self.task].defer(str(self.starts))
            session().commit()

    def add_in_bulk(self, count, *, is_delayed=False):
        """Fill an empty queue with copies of a real task, due over the last hour or in a day."""
        self.add(1)
        table = sa.Table("idempotency_tasks", sa.MetaData(), autoload_with=self.engine)
        shift = 24 * HOUR_MS if is_delayed else -HOUR_MS
        start = self._execute(
            f"UPDATE idempotency_tasks SET due_at = due_at + {shift} RETURNING due_at"
        ).scalar_one()
        add_copies(self.engine, table, count - 1, "due_at", start)
        waiting = self._execute("SELECT count(*) FROM idempotency_tasks").scalar()
        expect("waiting tasks", waiting, count)

    def worker(self):
        app = f"{task_app.__module__}:task_app({self.url!r})"
        return Worker("flask", "--app", app, "idem", "work")


class DBOSQueue(Queue):
    unfinished = "SELECT count(*) FROM dbos.workflow_status WHERE status <> 'SUCCESS'"

    def __init__(self, server, task, **settings):
        super().__init__(server, task)
        self.settings = settings
        Base.metadata.create_all(self.engine)
        run_dbos_database_migrations(self.url)

    def add(self, count):
        client = DBOSClient(system_database_url=self.url)
        options = {"queue_name": dbos_worker.QUEUE, "workflow_name": self.task}
        with sa.create_engine(self.url, poolclass=sa.NullPool).begin() as connection:
            for _ in range(count):
                client.enqueue_in_transaction(connection, options, str(self.starts))
        client.destroy()

    def worker(self):
        return Worker(dbos_worker.__name__, self.url, json.dumps(self.settings))
