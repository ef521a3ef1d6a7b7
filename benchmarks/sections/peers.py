"""First requests and replays on PostgreSQL, against the peers."""

from pathlib import Path

from benchmarks import chart
from benchmarks.guards import BASELINE
from benchmarks.peer_guards import CONTENDERS, PEERS
from benchmarks.report import against_baseline, print_table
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
    guarded = {case: found for case, found in times.items() if case[1] != BASELINE}
    added = {case: found.first - times[case[0], BASELINE].first for case, found in guarded.items()}
    replays = {case: found.replay for case, found in guarded.items()}
    print_table(
        [
            {"View": shape, "Guard": name}
            | against_baseline(found, times[shape, BASELINE])
            | against_best_peer("Added, of the best peer's", added, shape, name)
            | against_best_peer("Replay, of the best peer's", replays, shape, name)
            for (shape, name), found in times.items()
        ]
    )
    return added, replays


def against_best_peer(heading, seconds, shape, name):
    if name == BASELINE:
        return {}
    return {heading: f"{seconds[shape, name] / min(seconds[shape, peer] for peer in PEERS):.2f}"}
