"""What each feature costs on PostgreSQL, in the default mode. The view ends at its commit."""

import secrets
from functools import partial

from cryptography.fernet import Fernet
from flask import current_app, request

from benchmarks.client import Client
from benchmarks.guards import BASELINE, decorator, extension_alone, hook_pair, unprotected
from benchmarks.ledger import add_entry, create_app, describe, pay, session
from benchmarks.report import against_baseline, print_table
from benchmarks.tasks import deferring_guard, pay_and_defer
from benchmarks.timing import time_clients
from flask_idem import attempt, policies
from tests.support.databases import PostgreSQL

POLICIES = ("DEFAULT", "OPERATOR", "TANITAR", "WALLET", "STRIPE")


def charge():
    return describe(add_entry(request.json["amount"]))


def pay_in_a_step():
    return attempt.step("charge", charge), 201


def pay_with_a_secret():
    payment, status = pay()
    return payment | {"apiKey": secrets.token_hex()}, status


def pay_once():
    payment, ran = current_app.idem.once("payment", request.json["operationId"], charge)
    session().commit()
    return payment, 201, {} if ran else {"Idempotent-Replayed": "true"}


def run(quick):
    with PostgreSQL(durable=True) as server:
        url = server.url(server.create_database())

        def client(guard, view=pay, **config):
            return Client(create_app(url, guard, [view], **config), view)

        clients = {
            BASELINE: client(unprotected),
            "`@idempotent`": client(decorator),
            "`protect()`": client(hook_pair),
            **{
                f"`policy={name}`": client(partial(decorator, policy=getattr(policies, name)))
                for name in POLICIES
            },
            "`idem.once`, with no HTTP key": client(extension_alone, pay_once),
            "one `attempt.step`": client(decorator, pay_in_a_step),
            "one `defer`": client(deferring_guard, pay_and_defer, IDEMPOTENCY_POLL_SECONDS=0),
            "`secrets=`": client(partial(decorator, secrets=["apiKey"]), pay_with_a_secret),
            "`atomic=False`": client(partial(decorator, atomic=False)),
            "encryption": client(decorator, IDEMPOTENCY_ENCRYPTION_KEYS=[Fernet.generate_key()]),
        }
        times = time_clients(clients, seconds=1 if quick else 20)
    print_table(
        [{"Feature": name} | against_baseline(times[name], times[BASELINE]) for name in times]
    )
