"""The tasks of `benchmarks.tasks` as DBOS workflows, and a process that drains their queue."""

import json
import signal
import sys

from dbos import DBOS, SQLAlchemyDatasource

from benchmarks.dbos_guard import ENGINE, configure
from benchmarks.ledger import Entry
from benchmarks.starts import note_start

QUEUE = "tasks"


def work(url, threads, worker_concurrency, polling_interval_sec):
    configure(url, max_executor_threads=threads)
    ledger = SQLAlchemyDatasource.create(url, engine_kwargs=ENGINE)

    @DBOS.workflow(name="do_nothing")
    def do_nothing(starts):
        note_start(starts)

    # As in our task, the row and the proof that it was written share a commit.
    @ledger.transaction(isolation_level="READ COMMITTED")
    def add_entry():
        ledger.sql_session().add(Entry(caller="task", amount=1250))

    @DBOS.workflow(name="insert_a_row")
    def insert_a_row(starts):
        note_start(starts)
        add_entry()

    DBOS.launch()
    DBOS.register_queue(
        QUEUE,
        worker_concurrency=worker_concurrency,
        polling_interval_sec=polling_interval_sec,
        on_conflict="always_update",
    )
    signal.pause()


if __name__ == "__main__":
    work(sys.argv[1], **json.loads(sys.argv[2]))
