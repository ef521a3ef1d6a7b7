"""A fault before and after every statement and commit of a request, and then a retry.

The statements come from a recording run, so the matrix follows the code wherever it goes.
"""

import os
import re
import signal
from itertools import product

import pytest

from tests.faults.app import AMOUNT, OPENING_BALANCE
from tests.faults.ledger import UNAVAILABLE, Payment, is_replay, on, problem
from tests.support.proxy import Proxy

VIEWS = ["plain", "several_commits", "step", "once", "not_atomic"]


class WireTap:
    """Breaks requests from between the worker and its database."""

    def __init__(self, proxy):
        self.proxy = proxy
        # Prepared statements would make the round trips depend on the connection's age.
        options = {"connect_args": {"prepare_threshold": None}} if "psycopg:" in proxy.url else {}
        self.config = {"SQLALCHEMY_DATABASE_URI": proxy.url, "SQLALCHEMY_ENGINE_OPTIONS": options}

    def record(self, payment):
        with self.proxy.recording() as statements:
            payment.send()
        return statements

    def send(self, payment, fault, moment, position, worker):
        """Return the answer, if any, and the statement at which the fault struck."""
        seen = []

        def strike(now, sql):
            if now == moment and len(seen) <= position:
                seen.append(sql)
                if len(seen) > position:
                    if fault == "kill":
                        os.kill(worker, signal.SIGKILL)
                    raise ConnectionError

        with self.proxy.watching(strike):
            return payment.send(), seen[position]


class SQLiteTap:
    """Breaks requests from SQLite's trace callback. There is no connection to cut."""

    def __init__(self):
        self.config = {"SQLITE_TRACE": True}

    def record(self, payment):
        _, statements = self._trace(payment)
        assert "idempotency_reservations" in " ".join(statements), "The trace must see both pools."
        return statements

    def send(self, payment, fault, moment, position, worker):
        answer, statements = self._trace(payment, {"Kill": f"{moment} {position}"})
        return answer, statements[-1]

    def _trace(self, payment, headers=None):
        (payment.ledger.directory / "statements").unlink()
        return payment.send(headers), payment.ledger.notes("statements")


@pytest.fixture(scope="module")
def tap(ledger, backend):
    if backend == "sqlite":
        yield SQLiteTap()
    else:
        with Proxy(ledger.url) as proxy:
            yield WireTap(proxy)


@pytest.fixture(scope="module")
def server(ledger, tap):
    with ledger.server(workers=1, preload=True, config=tap.config) as server:
        yield server


def shape(sql):
    """A statement's opening words, which come before any of its values."""
    return re.match(r"[A-Za-z_\s]*", sql)[0]


def warm_up(ledger, server, view):
    """Get connecting out of the way, and return the worker's id."""
    payment = Payment(ledger, server, view)
    assert payment.send().status_code == 201
    return payment.wait_for("run")


def assert_one_effect(payment, view, broken):
    """Retry, and return how the operation ended."""
    payment.ledger.lapse_reservations()
    answer = payment.retry()
    if view == "not_atomic":
        assert payment.runs <= 1
        if not answer.ok:
            assert problem(answer)[1] == problem(payment.send())[1] == "IDEMPOTENCY_OUTCOME_UNKNOWN"
            assert not broken
            assert payment.balance == OPENING_BALANCE - AMOUNT * len(payment.receipts)
            return "unknown"
    payment.assert_paid_once(answer, *([broken] if broken else []))
    if view == "step":
        assert len(set(payment.notes("charge"))) == 1
    if view == "once":
        payment.key += "-another"
        payment.assert_paid_once(payment.send(), answer)
    return "replayed" if is_replay(answer) else "ran"


def run_matrix(ledger, server, tap, view, fault):
    warm_up(ledger, server, view)
    statements = tap.record(Payment(ledger, server, view))
    endings = set()
    for (position, statement), moment in product(enumerate(statements), ["before", "after"]):
        print(f"{fault} {moment} statement {position}: {statement}")
        worker = warm_up(ledger, server, view)
        payment = Payment(ledger, server, view)

        broken, struck = tap.send(payment, fault, moment, position, worker)

        assert shape(struck) == shape(statement)
        if fault == "kill":
            assert broken is None
        elif not broken.ok:
            assert problem(broken) == UNAVAILABLE
        endings.add(assert_one_effect(payment, view, broken))
    # The faults fell on both sides of the real commit.
    assert endings >= {"unknown" if view == "not_atomic" else "ran", "replayed"}


@on("sqlite", "postgresql", "mariadb")
@pytest.mark.parametrize("view", VIEWS)
def test_killed_process(ledger, server, tap, view):
    run_matrix(ledger, server, tap, view, "kill")


@on("postgresql", "psycopg2", "mariadb")
@pytest.mark.parametrize("view", VIEWS)
def test_cut_connection(ledger, server, tap, view):
    run_matrix(ledger, server, tap, view, "cut")
