"""On SQLite, a record that cannot commit ahead waits in a file beside the database."""

import os
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from flask import copy_current_request_context, request

from flask_idem import attempt
from tests.support.bank import KEY, UNKNOWN, Gate, is_replay, problem

pytestmark = [
    pytest.mark.databases("sqlite"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]

WRITE = sa.text("INSERT INTO entry VALUES (1)")
QUICK = {"connect_args": {"timeout": 0.1}}


def engine_with_entries(url):
    engine = sa.create_engine(url, poolclass=sa.NullPool, **QUICK)
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE entry (n int)")
    return engine


@pytest.fixture
def other(tmp_path):
    return engine_with_entries(f"sqlite:///{tmp_path}/other.db")


def write(engine):
    with engine.begin() as connection:
        connection.execute(WRITE)


def entries(engine):
    with engine.connect() as connection:
        return connection.scalar(sa.text("SELECT count(*) FROM entry"))


def post_and_die(bank):
    """Send a request in a process that its view kills, and let its lease run out."""
    if (child := os.fork()) == 0:
        try:
            bank.engine.dispose(close=False)
            bank.post(headers=[("Die", "yes")])
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    bank.lapse_reservations()


def die_if_asked():
    if "Die" in request.headers:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
@pytest.mark.parametrize("is_raw", [False, True])
def test_a_view_writes_elsewhere_and_here_while_it_iterates_a_result(bank, other, journal, is_raw):
    bank.sql(f"PRAGMA journal_mode = {journal}")
    bank.sql("INSERT INTO payment (amount) VALUES (1), (2), (3)")

    @bank.route()
    def view():
        run = bank.session.connection().connection.cursor().execute if is_raw else bank.run
        for (amount,) in run("SELECT amount FROM payment"):
            attempt.derived_key("transfer")
            write(other)
            bank.run(f"UPDATE payment SET reference = {amount} WHERE amount = {amount}")
        bank.session.commit()
        return {}, 201

    assert [(r.status_code, is_replay(r)) for r in (bank.post(), bank.post())] == [
        (201, False),
        (201, True),
    ]
    assert (entries(other), bank.markers(), bank.count("records")) == (3, [], 1)


def test_a_reader_that_we_do_not_follow_holds_no_write_up(bank, other):
    bank.sql("INSERT INTO payment (amount) VALUES (1), (2), (3)")
    reader = sa.create_engine(bank.engine.url, poolclass=sa.NullPool)

    @bank.route()
    def view():
        with reader.connect() as connection:
            for _ in connection.exec_driver_sql("SELECT amount FROM payment"):
                write(other)
        return {}, 201

    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert (entries(other), bank.markers()) == (3, [])


def test_a_second_engine_writes_inside_a_read_transaction(bank):
    bank.sql("PRAGMA journal_mode = WAL")
    second = engine_with_entries(bank.engine.url)

    @bank.route()
    def view():
        bank.run("BEGIN")
        bank.run("SELECT count(*) FROM payment").all()
        write(second)
        return {}, 201

    assert [bank.post().status_code for _ in range(2)] == [201, 201]
    assert (entries(second), bank.cases(), bank.markers()) == (1, [], [])


def test_a_read_transaction_waits_for_another_requests_lock(bank, other):
    bank.sql("PRAGMA journal_mode = WAL")
    rival = sqlite3.connect(bank.engine.url.database, check_same_thread=False)

    @bank.route()
    def view():
        bank.run("BEGIN")
        bank.run("SELECT count(*) FROM payment").all()
        rival.execute("BEGIN IMMEDIATE")
        threading.Timer(0.2, rival.close).start()
        write(other)
        return {}, 201

    assert [bank.post().status_code for _ in range(2)] == [201, 201]
    assert entries(other) == 1


def test_the_thread_of_an_overtaken_attempt_writes_nothing(bank, other):
    gate = Gate()

    @bank.route()
    def view():
        gate.wait()
        bank.add()
        bank.session.flush()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(copy_current_request_context(write), other).result()
        return bank.pay()

    with gate.holding(bank.post) as slow:
        bank.lapse_reservations()
        assert bank.post().status_code == 201
    assert (is_replay(slow.result()), entries(other), bank.markers()) == (True, 1, [])


@pytest.mark.parametrize("first_to_look", ["a retry", "an operator", "a lookup"])
def test_a_kill_after_a_flush_and_a_write_elsewhere(bank, other, first_to_look):
    @bank.route()
    def view():
        bank.add()
        bank.session.flush()
        write(other)
        die_if_asked()
        return bank.pay()

    post_and_die(bank)
    assert (len(bank.markers()), bank.count("records")) == (1, 0)
    with bank.app.app_context():
        if first_to_look == "an operator":
            assert len(bank.idem.cases()) == 1
        elif first_to_look == "a lookup":
            assert bank.idem.lookup("ann", KEY).state == "unknown"
    assert problem(bank.post(json={})) == (422, "IDEMPOTENCY_KEY_REUSED")
    assert (problem(bank.post()), entries(other), bank.markers()) == (UNKNOWN, 1, [])

    (case,) = bank.cases()
    assert bank.cli("resolve", case["id"], "--free", input="y\n").exit_code == 0
    assert bank.post().status_code == 201


def test_a_kill_after_a_flush_and_a_derived_key(bank):
    @bank.route()
    def view():
        bank.add()
        bank.session.flush()
        attempt.derived_key("charge")
        die_if_asked()
        return bank.pay()

    post_and_die(bank)
    assert problem(bank.post(json={})) == (422, "IDEMPOTENCY_KEY_REUSED")
    assert (bank.post().status_code, bank.markers()) == (201, [])


@pytest.mark.parametrize("late_write", ["here", "elsewhere"])
def test_an_attempt_that_was_overtaken_by_a_marker_writes_nothing(bank, other, late_write):
    gate = Gate()

    @bank.route()
    def view():
        if "Die" not in request.headers:
            gate.wait()
            return bank.pay() if late_write == "here" else write(other) or {}
        bank.add()
        bank.session.flush()
        write(other)
        return die_if_asked()

    with gate.holding(bank.post) as slow:
        bank.lapse_reservations()
        post_and_die(bank)
    with closing(slow.result()) as response:
        assert response.status_code == 409
    assert (entries(other), bank.amounts(), problem(bank.post())) == (1, [], UNKNOWN)


def test_the_record_does_not_change_the_last_inserted_rowid(bank):
    bank.sql("INSERT INTO payment (id, amount) VALUES (40, 1)")

    @bank.route()
    def view():
        with bank.engine.connect() as connection:
            connection.exec_driver_sql("INSERT INTO payment (amount) VALUES (5)")
            connection.commit()
            return [connection.exec_driver_sql("SELECT last_insert_rowid()").scalar()]

    assert bank.post().json == [41]
