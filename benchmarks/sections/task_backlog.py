"""Empty tasks a second that one `flask idem work` drains from a short and a long queue."""

from functools import partial

from benchmarks.queues import OurQueue
from benchmarks.report import print_table
from benchmarks.timing import in_rounds
from tests.support.databases import PostgreSQL


def run(quick):
    count, backlog = (200, 20_000) if quick else (2000, 1_000_000)
    print(f"A sample is a new worker and {count:,} tasks, on PostgreSQL.")
    with PostgreSQL(durable=True) as server:
        short, due, delayed = (OurQueue(server, "do_nothing") for _ in range(3))
        due.add_in_bulk(backlog)
        delayed.add_in_bulk(backlog, is_delayed=True)
        queues = {"none": short, f"{backlog:,} due": due, f"{backlog:,} delayed": delayed}
        cases = {
            name: partial(queue.rate if queue is due else queue.drain, count)
            for name, queue in queues.items()
        }
        rates = in_rounds(cases, 1 if quick else 3)
    print_table(
        [
            {
                "Backlog": name,
                "Tasks a second": f"{rate:,.0f}",
                "Ratio": f"{rate / rates['none']:.2f}x",
                "Worker's peak memory": f"{queues[name].peak_mebibytes:.0f} MiB",
            }
            for name, rate in rates.items()
        ]
    )
