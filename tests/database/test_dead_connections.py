"""Connections that go silent, or that lead to a server which is no longer the primary."""

import subprocess
import sys
import threading
import time

import pytest
import sqlalchemy as sa
from flask import request

from flask_idem.database.database import Deadlines
from tests.support.bank import IN_PROGRESS, UNAVAILABLE, Gate, is_replay, problem
from tests.support.processes import wait_until
from tests.support.proxy import BlackHole

pytestmark = pytest.mark.databases("postgresql", "mariadb")
on_every_driver = pytest.mark.databases(
    "postgresql", "psycopg2", "pg8000", "mariadb", "mysqlclient"
)

LEASE = 1.5
RENEWAL = "UPDATE", "idempotency_reservations"


def first_statement_with(*words):
    """A watcher that silences its connection, and the event that says when it has."""
    has_struck = threading.Event()

    def strike(moment, sql):
        if not has_struck.is_set() and all(word in sql for word in words):
            has_struck.set()
            raise BlackHole

    return strike, has_struck


@on_every_driver
def test_a_black_hole_costs_a_request_no_more_than_a_deadline(make_bank_beyond, proxy):
    bank = make_bank_beyond(IDEMPOTENCY_LEASE_SECONDS=LEASE)
    bank.route()(bank.pay)
    bank.post()

    proxy.black_hole()
    assert is_replay(bank.post())

    bank.engine.dispose(close=False)  # The app has its own connections to look after.
    assert (bank.post(key="another").status_code, bank.amounts()) == (201, [5, 5])


def test_a_response_whose_connection_goes_silent_is_stored_on_another(make_bank_beyond, proxy):
    bank = make_bank_beyond(IDEMPOTENCY_LEASE_SECONDS=LEASE)
    bank.route()(bank.pay)
    strike, has_struck = first_statement_with("'done'" if bank.engine.name == "mysql" else "UPDATE")

    with proxy.watching(strike):
        assert bank.post().status_code == 201

    assert has_struck.is_set()
    assert is_replay(bank.post())
    assert (bank.amounts(), bank.cases()) == ([5], [])


def test_a_stuck_renewal_costs_neither_its_own_lease_nor_another(make_bank_beyond, proxy):
    bank, gates = make_bank_beyond(IDEMPOTENCY_LEASE_SECONDS=LEASE), {"a": Gate(), "b": Gate()}
    bank.route()(lambda: gates[request.headers["Idempotency-Key"]].wait() or bank.pay())
    strike, has_struck = first_statement_with(*RENEWAL)

    with (
        proxy.watching(strike),
        gates["a"].holding(lambda: bank.post(key="a")),
        gates["b"].holding(lambda: bank.post(key="b")),
    ):
        assert has_struck.wait(20)
        time.sleep(LEASE)  # The passing of time is what is tested.
        assert [problem(bank.post(key=key)) for key in gates] == [IN_PROGRESS] * 2

    assert (bank.runs, bank.amounts()) == (2, [5, 5])


@pytest.mark.databases("postgresql")
def test_a_renewal_that_waits_for_a_lock_delays_no_other(make_bank):
    bank, gates = make_bank(IDEMPOTENCY_LEASE_SECONDS=LEASE), {"a": Gate(), "b": Gate()}
    bank.route()(lambda: gates[request.headers["Idempotency-Key"]].wait() or bank.pay())

    with gates["a"].holding(lambda: bank.post(key="a")), bank.engine.begin() as hog:
        hog.execute(sa.text("SELECT * FROM idempotency_reservations FOR UPDATE"))
        with gates["b"].holding(lambda: bank.post(key="b")):
            time.sleep(LEASE * 1.5)
            assert problem(bank.post(key="b")) == IN_PROGRESS


@pytest.mark.databases("postgresql")
def test_a_renewal_that_cannot_reach_the_database_is_logged(make_bank_beyond, proxy, caplog):
    bank, gate = make_bank_beyond(IDEMPOTENCY_LEASE_SECONDS=0.4), Gate()
    bank.route()(lambda: gate.wait() or bank.pay())

    def cut(moment, sql):
        raise ConnectionError

    with gate.holding(bank.post), proxy.watching(cut):
        wait_until(lambda: "was not renewed" in caplog.text, 10)


@pytest.mark.databases("postgresql")
def test_what_we_give_up_on_does_not_go_on_waiting_in_the_server(make_bank, monkeypatch):
    """As behind a migration's lock. It would use up a connection, and commit after its 503."""
    monkeypatch.setattr("flask_idem.database.database._PATIENCE_SECONDS", 0)
    bank = make_bank(IDEMPOTENCY_LEASE_SECONDS=6)
    bank.route(atomic=False)(bank.pay)

    with bank.engine.connect() as hog:
        hog.execute(sa.text("LOCK TABLE idempotency_records IN SHARE MODE"))
        assert problem(bank.post()) == UNAVAILABLE
        waiting = "SELECT pid FROM pg_locks WHERE NOT granted"
        assert bank.sql(waiting) == []

    assert (bank.post().status_code, bank.cases()) == (201, [])


@pytest.mark.databases("postgresql")
def test_a_slow_write_of_ours_is_not_taken_for_a_rivals(make_bank):
    bank = make_bank(IDEMPOTENCY_LEASE_SECONDS=3)
    bank.sql("""CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pg_sleep(0.9); RETURN NULL; END $$""")
    bank.sql("CREATE TRIGGER dawdle AFTER INSERT ON idempotency_records EXECUTE FUNCTION dawdle()")
    bank.route(atomic=False)(bank.pay)
    assert (bank.post().status_code, bank.amounts(), bank.cases()) == (201, [5], [])


@pytest.mark.databases("postgresql")
def test_a_server_that_is_always_slower_to_connect_than_our_deadlines(make_bank, monkeypatch):
    monkeypatch.setattr("flask_idem.storage.store._deadlines", lambda _: Deadlines(0.2, 0.2))
    bank = make_bank()
    sa.event.listen(bank.engine, "do_connect", lambda *_: time.sleep(1))
    bank.route()(bank.pay)
    wait_until(lambda: bank.post().status_code == 201, 10)
    assert bank.amounts() == [5]


def test_a_reservation_that_the_database_has_lost_is_put_back(make_bank):
    bank, gate = make_bank(IDEMPOTENCY_LEASE_SECONDS=LEASE), Gate()
    bank.route()(lambda: gate.wait() or bank.pay())
    with gate.holding(bank.post):
        bank.sql("DELETE FROM idempotency_reservations")
        wait_until(lambda: bank.count("reservations"), 10)
        assert problem(bank.post()) == IN_PROGRESS


@pytest.mark.databases("sqlite")
def test_a_lease_that_has_been_taken_over_is_logged(make_bank, caplog):
    bank, gate = make_bank(IDEMPOTENCY_LEASE_SECONDS=0.4), Gate()
    bank.route()(lambda: gate.wait() or bank.pay())
    with gate.holding(bank.post):
        bank.sql("UPDATE idempotency_reservations SET owner = 1")
        wait_until(lambda: "another attempt has taken it over" in caplog.text, 10)


@pytest.mark.databases("postgresql", pytest.param("mysqlclient", marks=pytest.mark.thorough))
def test_a_partition_is_a_503_until_it_ends(make_bank_beyond, proxy):
    bank = make_bank_beyond(IDEMPOTENCY_LEASE_SECONDS=LEASE)
    bank.route()(bank.pay)
    bank.post(key="earlier")

    with proxy.partitioned():
        assert (problem(bank.post()), bank.runs) == (UNAVAILABLE, 1)

    wait_until(lambda: bank.post().status_code == 201, 10)
    assert bank.amounts() == [5, 5]


@pytest.mark.databases("psycopg2")
def test_connects_that_hang_do_not_take_ever_more_threads(make_bank_beyond, proxy, monkeypatch):
    monkeypatch.setattr("flask_idem.storage.store._deadlines", lambda _: Deadlines(0.01, 0.01))
    monkeypatch.setattr("flask_idem.database.pool._MOST_OVERDUE_CONNECTS", 3)
    bank = make_bank_beyond()
    bank.route()(bank.pay)
    with proxy.partitioned():
        assert [problem(bank.post()) for _ in range(6)] == [UNAVAILABLE] * 6
        wait_until(lambda: proxy.connections == 1 + 3, 10)  # The app has one.
        proxy.black_hole()

    # Those three will never end, so in a while we try again.
    monkeypatch.setattr("flask_idem.database.pool.monotonic", lambda: time.monotonic() + 5)
    with proxy.partitioned():
        assert [problem(bank.post()) for _ in range(2)] == [UNAVAILABLE] * 2
        wait_until(lambda: proxy.connections == 1 + 4, 10)


EXITING = """
import sys, threading
from flask_idem.database.database import Deadlines
from tests.support.bank import Bank

# Responses of this size put the second deadline minutes away.
bank = Bank(sys.argv[1], IDEMPOTENCY_LEASE_SECONDS=0.4, IDEMPOTENCY_MAX_RESPONSE_BYTES=2**29)
bank.route()(threading.Event().wait)
threading.Thread(target=bank.post, daemon=True).start()
sys.stdin.read()
"""


@pytest.mark.databases("postgresql")
def test_a_process_exits_although_its_renewal_is_stuck(proxy):
    is_stuck = threading.Event()

    def swallow_renewals(moment, sql):
        if all(word in sql for word in RENEWAL) and not sql.startswith("WITH"):
            is_stuck.set()
            raise BlackHole

    command = [sys.executable, "-c", EXITING, proxy.url]
    with proxy.watching(swallow_renewals), subprocess.Popen(command, stdin=subprocess.PIPE) as app:
        try:
            assert is_stuck.wait(30)
            app.stdin.close()
            assert app.wait(30) == 0
        finally:
            app.kill()


EXITING_IN_A_TASK = """
import sys, threading, time
from flask_idem.jobs import scheduler
from flask_idem.database.database import Deadlines
from tests.support.bank import Bank

scheduler._EXIT_SECONDS = 3
bank = Bank(sys.argv[1], IDEMPOTENCY_POLL_SECONDS=0.01, IDEMPOTENCY_LEASE_SECONDS=0.4)
has_begun = threading.Event()

@bank.task
def slow(seconds):
    has_begun.set()
    scheduler.exiting.wait()
    exit_began = time.time()
    time.sleep(seconds)
    ((lease_end,),) = bank.sql("SELECT expires_at FROM idempotency_reservations")
    bank.add(5 if lease_end > exit_began * 1000 + 400 else 0)  # It has been renewed since.

bank.serve_a_request()
with bank.app.app_context():
    slow.defer(float(sys.argv[2]))
    bank.session.commit()
assert has_begun.wait(30)
"""


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(("seconds", "amounts"), [(0.8, [5]), (600, [])])
def test_the_exit_waits_for_a_running_task_but_not_for_ever(bank, database_url, seconds, amounts):
    command = [sys.executable, "-c", EXITING_IN_A_TASK, database_url, str(seconds)]
    subprocess.run(command, check=True, timeout=40)
    assert bank.amounts() == amounts


def demote_open_sessions(engine):
    """Returns a function after which the sessions open so far are read-only, and new ones are not.

    That is how a failover behind one address looks while the old primary stays up.
    """
    sessions = []
    sa.event.listen(engine, "connect", lambda raw, _: sessions.append(raw))
    engine.dispose()
    is_mysql = engine.name == "mysql"

    def demote():
        for raw in sessions:
            scope = "SESSION" if is_mysql else "SESSION CHARACTERISTICS AS"
            raw.cursor().execute(f"SET {scope} TRANSACTION READ ONLY")
            raw.commit()

    return demote


@on_every_driver
def test_we_leave_a_demoted_server_with_no_help_from_the_app(make_bank):
    bank = make_bank()
    demote = demote_open_sessions(bank.engine)
    bank.route()(lambda: ({"run": bank.runs}, 201))  # So the app's own pool stays out of it.
    bank.post(key="before")

    demote()

    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("way", ["dispose", "invalidate"])
def test_we_follow_the_app_away_from_a_server_that_still_takes_writes(make_bank, postgresql, way):
    bank, new_primary = make_bank(), postgresql.create_database()
    bank.db.metadata.create_all(
        sa.create_engine(postgresql.url(new_primary), poolclass=sa.NullPool)
    )
    bank.route()(bank.pay)
    bank.post(key="before")

    sa.event.listen(bank.engine, "do_connect", lambda *a: a[-1].update(dbname=new_primary))
    if way == "dispose":
        bank.engine.dispose()
    else:
        with bank.engine.connect() as connection:
            connection.invalidate()

    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert (bank.amounts(), bank.cases()) == ([5], [])


@pytest.mark.databases("postgresql")
def test_an_app_that_keeps_no_connections_is_left_with_none(make_bank_beyond, proxy):
    bank = make_bank_beyond(SQLALCHEMY_ENGINE_OPTIONS={"poolclass": sa.NullPool})
    bank.route()(bank.pay)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    wait_until(lambda: proxy.connections == 0, 10)
