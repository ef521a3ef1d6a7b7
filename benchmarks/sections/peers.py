"""First requests and replays on PostgreSQL, against the peers.

Near is a database on this machine. Far adds 1 ms to each round trip and to each flush.
"""

from functools import partial
from itertools import product
from pathlib import Path

from dbos import DBOS

from benchmarks import chart
from benchmarks.apart import run_apart
from benchmarks.dbos_guard import WITH_DBOS
from benchmarks.distances import DISTANCES, calibrate, database_at
from benchmarks.guards import BASELINE, OURS, views_by_case
from benchmarks.ledger import DRIVERS
from benchmarks.peer_guards import idemkit
from benchmarks.report import against_baseline, print_table
from benchmarks.timing import time_shapes
from tests.support.databases import PostgreSQL
from tests.support.servers import PROJECT

CHART = Path("docs/images/performance.svg")
QUICK_CHART = Path("build/performance.svg")
PEERS = WITH_DBOS.keys() - {BASELINE, *OURS}
#: Shown, but not ranked: its cache is in one process, which few retries among many would reach.
CACHED = "idemkit, with its local cache"
SECONDS = {"near": 40, "far": 100}


def run(quick):
    times = {}
    with PostgreSQL(durable=True) as server:
        hold = calibrate(server)
        for driver, distance in product(DRIVERS, DISTANCES):
            print(f"### {distance.capitalize()}, with the view on {driver}\n")
            seconds = 1 if quick else SECONDS[distance]
            with database_at(distance, server, hold, driver) as url:
                # In one process, justonce (through Django) and DBOS can have only one database.
                times[driver, distance] = run_apart(compare, url, seconds)
    print("### Times less than the best peer, near / far\n")
    print_table([lead(times, driver, *case) for driver in DRIVERS for case in views_by_case(OURS)])
    path = QUICK_CHART if quick else CHART
    chart.draw({distance: times["psycopg", distance] for distance in DISTANCES}, PROJECT / path)
    print(f"The chart is in {path}.\n")


def compare(url, seconds):
    """Map each of the two measures to the seconds of each (shape, guard's name)."""
    times = time_shapes(url, WITH_DBOS | {CACHED: partial(idemkit, use_local_cache=True)}, seconds)
    DBOS.destroy()
    print_table(
        [
            {"View": shape, "Guard": name} | against_baseline(found, times[shape, BASELINE])
            for (shape, name), found in times.items()
        ]
    )
    guarded = [(shape, name) for shape, name in times if name not in (BASELINE, CACHED)]
    return {
        "Added": {case: times[case].first - times[case[0], BASELINE].first for case in guarded},
        "Replay": {case: times[case].replay for case in guarded},
    }


def lead(times, driver, shape, name):
    def times_less(seconds):
        best, ours = min(seconds[shape, peer] for peer in PEERS), seconds[shape, name]
        return f"{best / ours:.2f}" if ours > 0 else "adds nothing"

    return {"Driver": driver, "View": shape, "Guard": name} | {
        measure: " / ".join(times_less(times[driver, distance][measure]) for distance in DISTANCES)
        for measure in ("Added", "Replay")
    }
