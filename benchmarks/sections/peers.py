"""First requests and replays on PostgreSQL, against the peers."""

from fractions import Fraction
from itertools import product
from pathlib import Path

from benchmarks import chart
from benchmarks.guards import BASELINE, CONTENDERS, OURS, PEERS
from benchmarks.ledger import SHAPES
from benchmarks.report import against_baseline, goal, print_table
from benchmarks.timing import time_shapes
from tests.support.databases import PostgreSQL
from tests.support.servers import PROJECT

CHART = Path("docs/images/performance.svg")
QUICK_CHART = Path("build/performance.svg")


def run(quick):
    seconds = 1 if quick else 14
    with PostgreSQL(durable=True) as server:
        database = server.create_database()
        print("### The view on psycopg 3\n")
        added, replays = compare(server.url(database, "psycopg"), seconds)
        print("### The view on psycopg2\n")
        compare(server.url(database, "psycopg2"), seconds)
    path = QUICK_CHART if quick else CHART
    chart.draw(added, replays, PROJECT / path)
    print(f"The chart is in {path}.\n")


def compare(url, seconds):
    times = time_shapes(url, CONTENDERS, seconds)
    print_table(
        [
            {"View": shape, "Guard": name} | against_baseline(found, times[shape, BASELINE])
            for (shape, name), found in times.items()
        ]
    )
    added = {key: found.first - times[key[0], BASELINE].first for key, found in times.items()}
    replays = {key: found.replay for key, found in times.items()}
    print_table(
        [*judge("added time", added, Fraction(1, 3)), *judge("replay", replays, Fraction(1, 2))]
    )
    return added, replays


def judge(measure, seconds, limit):
    for shape, name in product(SHAPES, OURS):
        best, peer = min((seconds[shape, peer], peer) for peer in PEERS)
        share = seconds[shape, name] / best
        yield {
            "Measure": measure,
            "View": shape,
            "Guard": name,
            "Against the best peer": f"{share:.2f} of {peer}",
        } | goal(f"at most {limit}", share <= limit)
