"""Tasks a second that one worker process drains from a full queue on PostgreSQL, beside DBOS."""

from functools import partial
from itertools import product

from benchmarks.queues import DBOSQueue, OurQueue
from benchmarks.report import print_table
from benchmarks.timing import interleave
from tests.support.databases import PostgreSQL

#: How many of each make a sample.
TASKS = {"do_nothing": 2000, "insert_a_row": 500}

# The best of 1 to 16 threads or no limit, 32 tasks at once or more, and polls of 0.01 s to 1 s.
# With no limit DBOS claims the whole queue before its first start, so that work is off the clock.
DBOS = partial(DBOSQueue, threads=None, worker_concurrency=None, polling_interval_sec=1)
PEERS = {
    "DBOS with no limits": DBOS,
    "DBOS, 4 threads": partial(DBOS, threads=4),
    "DBOS, 4 threads, 500 at once": partial(
        DBOS, threads=4, worker_concurrency=500, polling_interval_sec=0.1
    ),
}
QUEUES = {"flask idem work": OurQueue, **PEERS}


def run(quick):
    print("A sample is a new worker, which finishes every task.")
    with PostgreSQL(durable=True) as server:
        cases = {
            (task, name): partial(QUEUES[name](server, task).drain, 100 if quick else TASKS[task])
            for task, name in product(TASKS, QUEUES)
        }
        rates = interleave(cases, seconds=0 if quick else 120, block=1)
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
