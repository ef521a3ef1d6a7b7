"""Replays on PostgreSQL of sealed responses, and of the same responses stored in the clear.

No setting turns sealing off, so for the second kind the benchmark patches it out.
"""

from functools import partial
from itertools import product
from unittest.mock import patch

from benchmarks.client import Client
from benchmarks.guards import decorator
from benchmarks.ledger import create_app, pay
from benchmarks.report import ms, print_table
from benchmarks.timing import interleave
from flask_idem.commits import journal
from flask_idem.storage import identity
from tests.support.databases import PostgreSQL

RECORDS = 100


def pay_with_a_statement():
    payment, status = pay()
    lines = [{"entry": payment["id"] + line, "amount": 1250} for line in range(350)]
    return payment | {"statement": lines}, status


VIEWS = {"30 B": pay, "10 KB": pay_with_a_statement}


def sealed(send):
    return send()


def in_the_clear(send):
    with (
        patch.object(journal, "seal", lambda secret, response: response),
        patch.object(identity, "request_secret", lambda *_: b""),
    ):
        return send()


def run(quick):
    with PostgreSQL(durable=True) as server:
        app = create_app(server.url(server.create_database()), decorator, VIEWS.values())
        clients = {
            (size, way): Client(app, VIEWS[size])
            for size, way in product(VIEWS, (sealed, in_the_clear))
        }
        for ((_, way), client), _ in product(clients.items(), range(RECORDS)):
            way(client.first)
        cases = {case: partial(case[1], client.replay) for case, client in clients.items()}
        times = interleave(cases, seconds=1 if quick else 5)
        for client in clients.values():
            client.finish()
    print_table(
        [
            {
                "Response": size,
                "In the clear": ms(times[size, in_the_clear]),
                "Sealed": ms(times[size, sealed]),
                "Gap": f"{times[size, sealed] / times[size, in_the_clear] - 1:+.1%}",
            }
            for size in VIEWS
        ]
    )
