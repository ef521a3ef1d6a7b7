"""A fault before and after every statement and commit of a request, and then a retry.

The statements come from a recording run, so the matrix follows the code wherever it goes.
"""

import os
import re
import signal
from functools import partial
from itertools import product

import pytest

from tests.faults.ledger import UNAVAILABLE, Payment, is_replay, on, problem
from tests.support.proxy import Proxy

RAN, REPLAYED, CASE = "ran", "replayed", "case"
#: Where the response commits with the writes, no fault can leave a case.
NO_CASE, SOME_CASES = {RAN, REPLAYED}, {RAN, CASE, REPLAYED}

#: For each guard and view, how its operations end. The faults have to bring about every ending.
ENDINGS = {
    "default/plain": SOME_CASES,
    "default/several_commits": SOME_CASES,
    "default/step": SOME_CASES,
    "default/once": SOME_CASES,
    "default/other_connection": SOME_CASES,
    "default/raw_cursor": {CASE, REPLAYED},
    "default/later_hook": NO_CASE,
    "commit/no_commit": NO_CASE,
    "atomic/plain": NO_CASE,
    "atomic/several_commits": NO_CASE,
    "atomic/step": NO_CASE,
    "atomic/once": NO_CASE,
    "at_most_once/provider": {CASE, REPLAYED},
}


class WireTap:
    """Breaks requests from between the worker and its database."""

    def __init__(self, proxy):
        self.proxy = proxy
        # Prepared statements would make the round trips depend on the connection's age.
        options = {"connect_args": {"prepare_threshold": None}} if "psycopg:" in proxy.url else {}
        self.config = {"SQLALCHEMY_DATABASE_URI": proxy.url, "SQLALCHEMY_ENGINE_OPTIONS": options}

    def record(self, payment):
        with self.proxy.recording() as statements:
            payment.send_and_wait()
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
            return payment.send_and_wait(), seen[position]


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


def warm_up(payment):
    """Get connecting out of the way, and return the worker's id."""
    assert payment.send_and_wait().status_code == 201
    return payment.wait_for("run")


def assert_lists_what_was_written(case, view, receipts):
    """Each of these views' commits debits the account and adds one entry."""
    commits = case["commits"]
    # A domain key is one of the view's writes too, and is listed under our table.
    tables = [{name for name in commit if "idempotency" not in name} for commit in commits]
    assert tables == [{"account", "entry"}] * len(receipts)
    assert sorted(key for commit in commits for key in commit["entry"]) == sorted(receipts)


def assert_one_effect(payment, mode, view, broken, *, is_store_lost):
    """Retry, and return how the operation ended."""
    in_steps = payment.notes("booked") if view == "step" else []
    committed = [receipt for receipt in payment.receipts if receipt not in in_steps]
    payment.ledger.lapse_reservations()
    answer = payment.retry()

    assert len(set(payment.notes("charge"))) <= 1
    if mode == "at_most_once":
        assert payment.runs <= 1
    if not answer.ok:
        case = payment.assert_is_a_case(answer)
        if view == "raw_cursor":  # It goes ahead, so its case may list writes that never were.
            assert len(committed) <= 1
            assert "account" in case["commits"][0]
        elif mode != "at_most_once":
            assert committed, "With nothing committed, the key has to be free."
            assert_lists_what_was_written(case, view, committed)
        # Neither a success that no retry gets, nor an invitation to retry.
        assert broken is None or broken.status_code == (201 if is_store_lost else 500)
        return CASE

    payment.assert_paid_once(answer, *([broken] if broken else []))
    assert is_replay(answer) == bool(committed)
    # An error in the app's own hook, or straight from the driver, is the app's to answer.
    if broken is not None and not broken.ok and view not in ("later_hook", "raw_cursor"):
        assert problem(broken) == UNAVAILABLE
    if view == "once":
        payment.key += "-another"
        payment.assert_paid_once(payment.send(), answer)
    return REPLAYED if committed else RAN


def run_matrix(ledger, server, tap, route, fault):
    mode, view = route.split("/")
    new_payment = partial(Payment, ledger, server, view, mode)
    warm_up(new_payment())
    statements = tap.record(new_payment())
    endings = set()
    for (position, statement), moment in product(enumerate(statements), ["before", "after"]):
        print(f"{fault} {moment} statement {position}: {shape(statement)}")
        worker = warm_up(new_payment())
        payment = new_payment()

        broken, struck = tap.send(payment, fault, moment, position, worker)

        assert shape(struck) == shape(statement)
        # These drivers send the write that stores a response, and answer without its reply.
        is_store = re.match(r"UPDATE \S+\.idempotency_records", statement)
        is_ahead = bool(is_store and re.search(r"\+(psycopg|pymysql):", ledger.url))
        assert (broken is None) == (fault == "kill") or is_ahead
        is_store_lost = is_ahead and (fault, moment) == ("kill", "before")
        endings.add(assert_one_effect(payment, mode, view, broken, is_store_lost=is_store_lost))
    assert ENDINGS[route] <= endings <= ENDINGS[route] | {RAN}


# Every route meets each database and each kind of fault, though not in every combination.
every_route = pytest.mark.parametrize("route", ENDINGS)
LONG_VIEWS = "several_commits", "once"
plain_routes = pytest.mark.parametrize("route", ["default/plain", "atomic/plain"])


@on("postgresql", pytest.param("mariadb", marks=pytest.mark.thorough))
@every_route
def test_cut_connection(ledger, server, tap, route):
    run_matrix(ledger, server, tap, route, "cut")


@on("postgresql", "mariadb")
@plain_routes
def test_killed_process(ledger, server, tap, route):
    run_matrix(ledger, server, tap, route, "kill")


@on("sqlite")
@pytest.mark.parametrize(
    "route",
    [
        pytest.param(route, marks=[pytest.mark.thorough] if route.endswith(LONG_VIEWS) else [])
        for route in ENDINGS
    ],
)
def test_killed_process_that_holds_the_database(ledger, server, tap, route):
    run_matrix(ledger, server, tap, route, "kill")


@on("psycopg2")
@plain_routes
def test_cut_connection_of_another_driver(ledger, server, tap, route):
    run_matrix(ledger, server, tap, route, "cut")
