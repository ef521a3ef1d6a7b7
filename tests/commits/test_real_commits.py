"""Views that rely on their commit being real. Each runs without the guard, and with it."""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import sqlalchemy as sa
from flask import abort, after_this_request

from tests.support.bank import SERVERS, THREE, Gate, in_parallel, is_replay
from tests.support.redis import redis_server  # noqa: F401

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]


@pytest.fixture(params=["unprotected", "protected"])
def route(request, bank):
    """Registers the view at /pay. Afterwards, a guarded one must replay and change nothing."""
    is_guarded = request.param == "protected"
    yield bank.route() if is_guarded else lambda view: bank.plain_route("/pay")(lambda: view())
    if is_guarded:
        rows = bank.amounts()
        assert is_replay(bank.post())
        assert bank.amounts() == rows


@pytest.fixture
def lock(request, bank, kind):
    @contextmanager
    def advisory():
        take, drop = "pg_advisory_lock(7)", "pg_advisory_unlock(7)"
        if bank.engine.name == "mysql":
            take, drop = "GET_LOCK(DATABASE(), 30)", "RELEASE_LOCK(DATABASE())"
        with bank.engine.connect() as connection:
            connection.execute(sa.text(f"SELECT {take}"))
            try:
                yield
            finally:
                connection.execute(sa.text(f"SELECT {drop}"))

    if kind == "redis":
        client = request.getfixturevalue("redis_server").client()
        return lambda: client.lock("wallet", sleep=0.002)
    mutex = threading.Lock()
    return advisory if kind == "advisory" and bank.engine.name != "sqlite" else lambda: mutex


@pytest.mark.parametrize("kind", ["thread", "advisory", "redis"])
def test_a_commit_inside_a_lock_loses_no_deposit(bank, route, lock):
    bank.sql("INSERT INTO payment (amount) VALUES (0)")

    @route
    def deposit():
        with lock():
            bank.session.get(bank.Payment, 1).amount += 1
            bank.session.commit()
        time.sleep(0.005)  # Stands for building the response.
        return {}, 201

    bank.post()
    in_parallel(lambda thread: [bank.post(key=f"{thread}-{n}") for n in range(6)], 4)
    assert bank.amounts() == [25]


def test_a_worker_and_a_listener_see_the_row_and_the_worker_can_update_it(bank, route):
    seen = []

    def work():
        seen.append(bank.amounts())
        bank.sql("UPDATE payment SET amount = 6")

    @route
    def view():
        sa.event.listen(bank.session(), "after_commit", lambda _: seen.append(bank.amounts()))
        bank.add()
        bank.session.commit()
        worker = threading.Thread(target=work)
        worker.start()
        worker.join(30)
        return {"amount": bank.Payment.query.one().amount}

    assert (bank.post().json, seen) == ({"amount": 6}, [[5], [5]])


def test_after_a_commit_the_view_reads_a_rivals_write_and_holds_no_lock(bank, route):
    bank.sql("INSERT INTO payment (amount) VALUES (0)")
    gate = Gate()

    @route
    def view():
        bank.session.get(bank.Payment, 1).amount = -1
        bank.session.commit()
        gate.wait()
        bank.session.get(bank.Payment, 1).amount += 2
        bank.session.commit()
        return {}

    with gate.holding(bank.post):
        bank.sql("UPDATE payment SET amount = amount + 100")
    assert bank.amounts() == [101]


@pytest.mark.databases("postgresql", "psycopg2")
def test_a_set_local_ends_with_its_commit(bank, route):
    @route
    def view():
        bank.run("SET LOCAL app.tenant = 'all'")
        bank.pay()
        return {"tenant": bank.run("SELECT current_setting('app.tenant')").scalar()}

    assert bank.post().json == {"tenant": ""}


@pytest.mark.databases("postgresql", "psycopg2")
def test_the_view_catches_a_deferred_constraint_and_a_failed_read(bank, route):
    bank.sql("ALTER TABLE payment ADD UNIQUE (amount) DEFERRABLE INITIALLY DEFERRED")

    def fails(action):
        try:
            action()
        except sa.exc.DBAPIError:
            return bank.session.rollback() or True

    @route
    def view():
        too_early = fails(lambda: bank.add() and bank.pay())
        bank.pay()
        missing = sa.select(sa.table("missing", sa.column("n")))
        return [too_early, fails(bank.pay), fails(lambda: bank.session.execute(missing))]

    assert (bank.post().json, bank.amounts()) == ([True] * 3, [5])


@pytest.mark.parametrize("later", [False, True], ids=["in the view", "in after_this_request"])
def test_a_wrong_password_is_counted_once(bank, route, later):
    @route
    def view():
        bank.add()
        if later:
            after_this_request(lambda response: bank.session.commit() or response)
        else:
            bank.session.commit()
        abort(401)

    assert (bank.post().status_code, bank.amounts()) == (401, [5])


def test_get_bind_is_the_engine_and_a_later_listener_is_called(bank, route):
    statements = []
    sa.event.listen(bank.engine, "do_execute", lambda _, sql, *rest: statements.append(sql))
    route(lambda: bank.pay() and [bank.session.get_bind().name])
    assert bank.post().json == [bank.engine.name]
    assert any(sql.startswith("INSERT INTO payment") for sql in statements)


@pytest.mark.databases(*SERVERS)
@pytest.mark.parametrize("level", ["SERIALIZABLE", "REPEATABLE READ", "AUTOCOMMIT"])
def test_a_view_chooses_its_isolation_level_at_any_time(bank, route, level):
    @route
    def view():
        for amount in (1, 2):
            bank.session.connection(execution_options={"isolation_level": level})
            bank.run("SELECT 1")
            bank.sql("INSERT INTO payment (amount) VALUES (0)")
            bank.add(amount)
            bank.session.commit()
        return {}

    assert (bank.post().status_code, bank.amounts()) == (200, [0, 1, 0, 2])


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("atomic", [None, True])
def test_many_commits_pile_nothing_up(bank, atomic):
    """PostgreSQL runs out of memory at some thousands of open savepoints, each with its lock."""
    locks = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND relation IS NULL"
    size = "SELECT max(length(payload)) FROM idempotency_records"

    def use_after(commits):
        for _ in range(commits):
            bank.run("INSERT INTO payment (amount) VALUES (1)")
            bank.session.commit()
        return [bank.run(locks).scalar(), bank.run(size).scalar()]

    bank.route(atomic=atomic)(lambda: [use_after(30), use_after(30)])
    early, late = bank.post().json
    assert (late, len(bank.amounts())) == (early, 60)


@pytest.mark.databases("psycopg2")
def test_greenlets_that_yield_after_their_commit_do_not_block_each_other(bank, database_url):
    bank.sql("INSERT INTO payment (amount) VALUES (0)")
    program = f"""
from gevent import monkey; monkey.patch_all()
import gevent
from tests.support.bank import Bank
bank = Bank({database_url!r})

@bank.route()
def view():
    bank.run("UPDATE payment SET amount = amount + 1")
    bank.session.commit()
    gevent.sleep(0.05)
    return {{}}

gevent.joinall([gevent.spawn(bank.post, key=str(n)) for n in range(3)])
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    assert bank.amounts() == [3]
