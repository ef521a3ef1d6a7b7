"""What each feature costs on PostgreSQL. The view ends at its commit, in the default mode.

Each is set against the same view with no guard, or the plain view if it cannot run without one.
"""

from benchmarks.features import PLAIN, SMALL, STEPS, large
from benchmarks.report import ms, print_table
from benchmarks.timing import time_clients
from tests.support.databases import PostgreSQL

#: A title, the features, the seconds to sample them for, and the calls to a block.
GROUPS = [
    ("Small requests and responses", SMALL, 75, 10),
    ("Many steps", STEPS, 20, 1),
    ("100 KB", large(100_000), 12, 5),
    ("1 MB", large(1_000_000), 20, 2),
]


def run(quick):
    with PostgreSQL(durable=True) as server:
        for title, features, seconds, block in GROUPS:
            print(f"### {title}\n")
            compare(server.url(server.create_database()), features, 0 if quick else seconds, block)


def compare(url, features, seconds, block):
    bare = {name: feature.without_guard() for name, feature in features.items()}
    clients = {each: each.new_client(url) for each in {*features.values(), *bare.values()}}
    times = time_clients(clients, seconds, block)
    added = {name: times[features[name]].first - times[bare[name]].first for name in features}
    print_table(
        [
            {
                "Feature": name,
                "Unprotected": ms(times[bare[name]].first),
                "Added": ms(added[name]),
                "Beyond the plain guard": ms(added[name] - added[PLAIN]),
                "Replay": times[feature].replay and ms(times[feature].replay),
            }
            for name, feature in features.items()
        ]
    )
