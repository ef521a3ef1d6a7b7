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
        short, long = (OurQueue(server, "do_nothing") for _ in range(2))
        long.add_in_bulk(backlog)
        cases = {count: partial(short.drain, count), backlog: partial(long.rate, count)}
        rates = in_rounds(cases, 1 if quick else 2)
    print_table(
        [
            {
                "Waiting": f"{waiting:,}",
                "Tasks a second": f"{rate:,.0f}",
                "Ratio": f"{rate / rates[count]:.2f}x",
            }
            for waiting, rate in rates.items()
        ]
    )
