"""Round trips to PostgreSQL in one request, counted on the wire.

BEGIN and COMMIT count too. Statements that are sent without waiting for an answer share a trip.
"""

from dbos import DBOS

from benchmarks.apart import run_apart
from benchmarks.client import Client
from benchmarks.dbos_guard import WITH_DBOS
from benchmarks.features import SMALL
from benchmarks.guards import views_by_case
from benchmarks.ledger import DRIVERS, create_app
from benchmarks.relay import Relay
from benchmarks.report import print_table
from tests.support.databases import PostgreSQL

SAMPLES = 9
#: Long enough that no answer comes back between two messages that are sent together.
DELAY_SECONDS = 0.001


def run(quick):
    print("Each cell is a first request / a replay.\n")
    with PostgreSQL() as server:
        counts = {
            driver: run_apart(count_guards, server.url(server.create_database(), driver))
            for driver in DRIVERS
        }
        print_table(
            [
                {"View": shape, "Guard": name}
                | {f"On {driver}": counts[driver][shape, name] for driver in DRIVERS}
                for shape, name in views_by_case(WITH_DBOS)
            ]
        )
        with Relay(server.url(server.create_database()), DELAY_SECONDS) as relay:
            print_table(
                [
                    {"Feature": name, "On psycopg": count(relay, feature.new_client(relay.url))}
                    for name, feature in SMALL.items()
                ]
            )


def count_guards(url):
    with Relay(url, DELAY_SECONDS) as relay:
        apps = {name: create_app(relay.url, guard) for name, guard in WITH_DBOS.items()}
        counts = {
            (shape, name): count(relay, Client(apps[name], view))
            for (shape, name), view in views_by_case(apps).items()
        }
        DBOS.destroy()
    return counts


def count(relay, client):
    sends = (client.first, client.replay) if client.can_replay else (client.first,)
    cell = " / ".join(str(round_trips(relay, send)) for send in sends)
    client.finish()
    return cell


def round_trips(relay, send):
    """The fewest, which leaves out connecting, preparing statements and background jobs."""
    return min(relay.count_round_trips(send) for _ in range(SAMPLES))
