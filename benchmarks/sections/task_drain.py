"""Tasks a second that one worker process drains from a full queue on PostgreSQL, beside DBOS."""

from functools import partial
from itertools import product

from benchmarks.queues import DBOSQueue, OurQueue
from benchmarks.report import print_table
from benchmarks.timing import interleave
from tests.support.databases import PostgreSQL

TASKS = {"does nothing": "do_nothing", "inserts a row": "insert_a_row"}

DBOS = partial(DBOSQueue, worker_concurrency=None, polling_interval_sec=1)
PEERS = {"DBOS, 1 thread": partial(DBOS, threads=1), "DBOS, 4 threads": partial(DBOS, threads=4)}
QUEUES = {"flask idem work": OurQueue, **PEERS}


def run(quick):
    count = 100 if quick else 2000
    print(f"A sample is a new worker and {count:,} tasks.")
    with PostgreSQL(durable=True) as server:
        cases = {
            (task, name): partial(QUEUES[name](server, TASKS[task]).drain, count)
            for task, name in product(TASKS, QUEUES)
        }
        rates = interleave(cases, seconds=0 if quick else 110, block=1)
    print_table(
        [
            {
                "Task": task,
                "Worker": name,
                "Tasks a second": f"{rate:,.0f}",
                "Of DBOS's best": f"{rate / max(rates[task, peer] for peer in PEERS):.2f}x",
            }
            for (task, name), rate in rates.items()
        ]
    )
