"""PostgreSQL on this machine, and as if it and its disk were each a millisecond away."""

import time
from contextlib import contextmanager
from functools import partial
from itertools import product

import psycopg

from benchmarks.relay import Relay
from benchmarks.report import ms
from benchmarks.timing import interleave

DELAY_SECONDS = 0.001
READ, WRITE = "SELECT 1", "INSERT INTO probe DEFAULT VALUES"


@contextmanager
def near(server):
    """Yield the URL of a new database."""
    yield server.url(server.create_database())


@contextmanager
def far(server):
    """Yield the URL of a new database, where each round trip and each flush takes longer."""
    name = server.create_database()
    server.execute(f"ALTER DATABASE {name} SET commit_delay = {DELAY_SECONDS * 1e6:.0f}")
    server.execute(f"ALTER DATABASE {name} SET commit_siblings = 0")
    with Relay(server.url(name), DELAY_SECONDS) as relay:
        yield relay.url


DISTANCES = {"near": near, "far": far}


def print_real_delays(server, seconds):
    """The relay's own work and the kernel's timers add to what was asked for."""
    with _probe(near(server)) as here, _probe(far(server)) as there:
        cases = {case: partial(_time, *case) for case in product((here, there), (READ, WRITE))}
        times = interleave(cases, seconds)
    trip, both = (times[there, sql] - times[here, sql] for sql in (READ, WRITE))
    print(f"Far really adds {ms(trip)} to a round trip, and {ms(both - trip)} to a flush.\n")


@contextmanager
def _probe(database):
    with database as url, psycopg.connect(url.replace("+psycopg", ""), autocommit=True) as probe:
        probe.execute("CREATE TABLE probe ()")
        yield probe


def _time(connection, sql):
    started = time.perf_counter()
    connection.execute(sql)
    return time.perf_counter() - started
