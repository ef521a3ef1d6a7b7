"""PostgreSQL on this machine, and as if it and its disk were each a millisecond away."""

import time
from contextlib import contextmanager
from functools import partial
from itertools import product

import psycopg

from benchmarks.relay import Relay
from benchmarks.report import ms
from benchmarks.timing import interleave

NEAR, FAR = DISTANCES = "near", "far"
DELAY_SECONDS = 0.001
READ, WRITE = "SELECT 1", "INSERT INTO probe DEFAULT VALUES"


@contextmanager
def database_at(distance, server, hold, driver=None):
    """Yield the URL of a new database. `hold` is the relay's delay, from `calibrate`."""
    name = server.create_database()
    if distance == NEAR:
        yield server.url(name, driver)
        return
    server.execute(f"ALTER DATABASE {name} SET commit_delay = {DELAY_SECONDS * 1e6:.0f}")
    server.execute(f"ALTER DATABASE {name} SET commit_siblings = 0")
    with Relay(server.url(name, driver), hold) as relay:
        yield relay.url


def calibrate(server):
    """Return the delay at which the relay, with its own work, adds a millisecond to a trip."""
    trip, _ = _added(server, DELAY_SECONDS)
    hold = max(DELAY_SECONDS - (trip - DELAY_SECONDS), 0)
    trip, flush = _added(server, hold)
    print(f"Far really adds {ms(trip)} to a round trip, and {ms(flush)} to a flush.\n")
    return hold


def _added(server, hold):
    with _probe(NEAR, server, hold) as near, _probe(FAR, server, hold) as far:
        cases = {case: partial(_time, *case) for case in product((near, far), (READ, WRITE))}
        times = interleave(cases, seconds=1)
    trip, both = (times[far, sql] - times[near, sql] for sql in (READ, WRITE))
    return trip, both - trip


@contextmanager
def _probe(distance, server, hold):
    with (
        database_at(distance, server, hold) as url,
        psycopg.connect(url.replace("+psycopg", ""), autocommit=True) as connection,
    ):
        connection.execute("CREATE TABLE probe ()")
        yield connection


def _time(connection, sql):
    started = time.perf_counter()
    connection.execute(sql)
    return time.perf_counter() - started
