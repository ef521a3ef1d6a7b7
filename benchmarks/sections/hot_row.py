"""Every request updates the same row, commits, and then waits on a slow call, on PostgreSQL."""

import time
from contextlib import ExitStack
from functools import partial
from itertools import product

import sqlalchemy as sa

from benchmarks.guards import ATOMIC, BASELINE, DEFAULT
from benchmarks.ledger import Total, create_app, pay_without_commit, session
from benchmarks.load import CONNECTIONS, LedgerServer
from benchmarks.peer_guards import CONTENDERS
from benchmarks.report import print_table, rate_cells
from benchmarks.timing import in_rounds
from tests.support.databases import PostgreSQL


def pay_and_call(seconds):
    payment, status = pay_without_commit()
    add = sa.update(Total).values(amount=Total.amount + payment["amount"]).returning(Total.id)
    session().execute(add).one()
    session().commit()
    time.sleep(seconds)
    return payment, status


def short_call():
    return pay_and_call(CALL_SECONDS[short_call])


def long_call():
    return pay_and_call(CALL_SECONDS[long_call])


CALL_SECONDS = {short_call: 0.02, long_call: 0.1}


def hot_app(url, name, config):
    return create_app(url, CONTENDERS[name], CALL_SECONDS, **config)


def run(quick):
    print(f"{CONNECTIONS} sync workers and connections. A sample is three seconds of load.")
    with PostgreSQL(durable=True) as database, ExitStack() as stack:
        name = database.create_database()
        url = database.url(name)
        servers = {
            guard: stack.enter_context(LedgerServer(url, guard, hot_app, CONNECTIONS))
            for guard in (BASELINE, DEFAULT, ATOMIC)
        }
        database.execute("INSERT INTO totals VALUES (1, 0)", name)
        cases = {
            (view, guard): partial(sample_rate, servers[guard], view)
            for view, guard in product(CALL_SECONDS, servers)
        }
        for server in servers.values():
            server.load(short_call, seconds=1)  # warms it up
        rates = in_rounds(cases, 1 if quick else 2)
    print_table(
        [
            {"Call": f"{CALL_SECONDS[view] * 1000:.0f} ms", "Guard": guard}
            | rate_cells(rate, rates[view, BASELINE])
            for (view, guard), rate in rates.items()
        ]
    )


def sample_rate(server, view):
    rate = server.rate(view, seconds=3)
    time.sleep(CONNECTIONS * CALL_SECONDS[view])  # the requests that wrk left queue for the row
    return rate
