"""Every request updates the same row, commits, and then waits on a slow call, on PostgreSQL."""

import time
from contextlib import ExitStack
from functools import partial

import sqlalchemy as sa

from benchmarks.guards import ATOMIC, BASELINE, DEFAULT
from benchmarks.ledger import Total, create_app, pay_without_commit, session
from benchmarks.load import CONNECTIONS, LedgerServer
from benchmarks.peer_guards import CONTENDERS
from benchmarks.report import print_table, rate_cells
from benchmarks.timing import interleave
from tests.support.databases import PostgreSQL

CALL_SECONDS = 0.02


def pay_and_call():
    payment, status = pay_without_commit()
    add = sa.update(Total).values(amount=Total.amount + payment["amount"]).returning(Total.id)
    session().execute(add).one()
    session().commit()
    time.sleep(CALL_SECONDS)
    return payment, status


def hot_app(url, name, config):
    return create_app(url, CONTENDERS[name], [pay_and_call], **config)


def run(quick):
    print(f"{CONNECTIONS} sync workers and connections, and a call of {CALL_SECONDS} s.")
    with PostgreSQL(durable=True) as database, ExitStack() as stack:
        name = database.create_database()
        url = database.url(name)
        servers = {
            guard: stack.enter_context(LedgerServer(url, guard, hot_app, CONNECTIONS))
            for guard in (BASELINE, DEFAULT, ATOMIC)
        }
        database.execute("INSERT INTO totals VALUES (1, 0)", name)
        cases = {guard: partial(sample_rate, server) for guard, server in servers.items()}
        rates = interleave(cases, seconds=0 if quick else 30, block=1)
    print_table([{"Guard": guard} | rate_cells(rates[guard], rates[BASELINE]) for guard in rates])


def sample_rate(server):
    rate = server.rate(pay_and_call, seconds=2)
    time.sleep(CONNECTIONS * CALL_SECONDS)  # the requests that wrk left are queueing for the row
    return rate
