"""Tasks a second that one worker process drains from a full queue on PostgreSQL, beside DBOS."""

from functools import partial

from benchmarks.queues import DBOSQueue, OurQueue
from benchmarks.report import print_table
from benchmarks.timing import in_rounds
from tests.support.databases import PostgreSQL

#: How many of each make a sample.
TASKS = {"do_nothing": 2000, "insert_a_row": 500}

# The best of 1 to 16 threads or no limit, 32 tasks at once or more, and polls of 0.01 s to 1 s.
# With no limit DBOS claims the whole queue before its first start, so that work is off the clock.
DBOS = partial(DBOSQueue, threads=None, worker_concurrency=None, polling_interval_sec=1)
OURS = "flask idem work"
QUEUES = {
    ("do_nothing", OURS): OurQueue,
    ("do_nothing", "DBOS, 4 threads"): partial(DBOS, threads=4),
    ("do_nothing", "DBOS, 4 threads, 500 at once"): partial(
        DBOS, threads=4, worker_concurrency=500, polling_interval_sec=0.1
    ),
    ("insert_a_row", OURS): OurQueue,
    ("insert_a_row", "DBOS with no limits"): DBOS,
}


def run(quick):
    print("A sample is a new worker, which finishes every task.")
    with PostgreSQL(durable=True) as server:
        cases = {
            (task, name): partial(queue(server, task).drain, 100 if quick else TASKS[task])
            for (task, name), queue in QUEUES.items()
        }
        rates = in_rounds(cases, 1 if quick else 2)
    print_table(
        [
            {
                "Task": task,
                "Worker": name,
                "Tasks a second": f"{rate:,.0f}",
                "Of DBOS's best": f"{rate / best_of_dbos(rates, task):.2f}x",
            }
            for (task, name), rate in rates.items()
        ]
    )


def best_of_dbos(rates, task):
    return max(rate for case, rate in rates.items() if case[0] == task and case[1] != OURS)
