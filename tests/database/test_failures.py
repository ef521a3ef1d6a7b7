"""Which errors are a retryable 503, and which are the app's own."""

import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import pytest
import sqlalchemy as sa

from flask_idem import attempt
from tests.support.bank import UNAVAILABLE, Gate, is_replay, problem
from tests.support.processes import wait_until

SORT_ON_DISK = "SELECT count(DISTINCT md5(n::text)) FROM generate_series(1, 20000) n"
INSERT = "INSERT INTO payment (amount) VALUES (5)"


def assert_is_the_apps_own_error(bank, view):
    bank.plain_route()(view)
    bank.route()(view)
    errors = []
    for path in ("/plain", "/pay", "/pay"):
        with pytest.raises(sa.exc.DBAPIError) as raised:
            bank.post(path)
        errors.append((raised.type, str(raised.value.orig)))
    assert (errors, bank.runs) == (errors[:1] * 3, 2)


@pytest.mark.databases("postgresql", "psycopg2", "pg8000")
@pytest.mark.parametrize(
    "statements",
    [
        ["SET TRANSACTION READ ONLY", INSERT],
        ["SET LOCAL work_mem = 64", "SET LOCAL temp_file_limit = 0", SORT_ON_DISK],
        ["SET LOCAL statement_timeout = 20", "SELECT pg_sleep(5)"],
        ["DO $$ BEGIN RAISE system_error; END $$"],
    ],
    ids=["read only", "temp_file_limit", "statement_timeout", "system_error"],
)
def test_what_a_view_brings_on_itself_on_postgresql(bank, statements):
    assert_is_the_apps_own_error(bank, lambda: list(map(bank.run, statements)))


@pytest.mark.databases("mariadb", "mysqlclient")
@pytest.mark.parametrize("statements", [["START TRANSACTION READ ONLY", INSERT]])
def test_what_a_view_brings_on_itself_on_mysql(bank, statements):
    assert_is_the_apps_own_error(bank, lambda: list(map(bank.run, statements)))


@pytest.mark.databases("postgresql")
def test_too_many_parameters(bank):
    sql, values = f"SELECT 1 WHERE 1 IN ({', '.join(['%s'] * 66_000)})", (1,) * 66_000
    assert_is_the_apps_own_error(
        bank, lambda: bank.session.connection().exec_driver_sql(sql, values)
    )


@pytest.mark.databases("postgresql", "psycopg2", "pg8000", "mariadb", "mysqlclient")
def test_the_apps_statement_timeout_on_our_reservation(bank):
    bank.route()(bank.pay)
    if bank.engine.name == "postgresql":
        limit, lock = "SET statement_timeout = 100", "LOCK TABLE idempotency_reservations"
    else:
        name = (
            "max_statement_time = 0.1" if bank.engine.dialect.is_mariadb else "lock_wait_timeout=1"
        )
        limit, lock = f"SET {name}", "LOCK TABLE idempotency_reservations WRITE"
    sa.event.listen(bank.engine, "connect", lambda raw, _: raw.cursor().execute(limit))

    with bank.engine.connect() as hog:
        hog.execute(sa.text(lock))
        assert (problem(bank.post()), bank.runs) == (UNAVAILABLE, 0)
        hog.invalidate()

    assert bank.post().status_code == 201


@pytest.mark.databases("postgresql", "psycopg2", "pg8000")
def test_the_error_with_which_pgcat_reports_a_full_pool(bank):
    bank.sql("""CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        RAISE 'could not get connection from the pool' USING errcode = '58000'; END $$""")
    bank.sql("""CREATE TRIGGER refuse BEFORE INSERT ON idempotency_reservations
        EXECUTE FUNCTION refuse()""")
    bank.route()(bank.pay)
    assert (problem(bank.post()), bank.runs) == (UNAVAILABLE, 0)

    bank.sql("DROP TRIGGER refuse ON idempotency_reservations")
    assert bank.post().status_code == 201


@pytest.mark.databases("mariadb", "mysqlclient")
def test_a_user_who_may_open_no_more_connections(make_bank, mariadb, database_url):
    user = f"u{uuid.uuid4().hex[:8]}"
    mariadb.execute(f"CREATE USER {user}@'127.0.0.1' WITH MAX_USER_CONNECTIONS 1")
    mariadb.execute(f"GRANT ALL ON *.* TO {user}@'127.0.0.1'")
    bank = make_bank(SQLALCHEMY_DATABASE_URI=sa.make_url(database_url).set(username=user))
    bank.route()(bank.pay)

    assert (problem(bank.post()), bank.runs) == (UNAVAILABLE, 0)

    mariadb.execute(f"ALTER USER {user}@'127.0.0.1' WITH MAX_USER_CONNECTIONS 2")
    assert bank.post().status_code == 201

    # A domain key needs no connection but the app's.
    mariadb.execute(f"ALTER USER {user}@'127.0.0.1' WITH MAX_USER_CONNECTIONS 1")
    bank.idem.close(bank.app)
    with bank.app.app_context():
        assert bank.idem.once("award", 1, lambda: 7) == (7, True)
        bank.session.commit()


@pytest.mark.databases("postgresql", "mariadb")
@pytest.mark.parametrize("atomic", [None, True])
def test_a_row_that_the_view_will_not_wait_for(bank, atomic):
    bank.sql(INSERT)
    bank.route(atomic=atomic)(lambda: bank.run("SELECT * FROM payment FOR UPDATE NOWAIT") and "")

    with bank.engine.connect() as hog:
        hog.execute(sa.text("SELECT * FROM payment FOR UPDATE"))
        assert problem(bank.post()) == UNAVAILABLE

    assert bank.post().status_code == 200


@pytest.mark.databases("postgresql", "psycopg2")
@pytest.mark.parametrize("fault", ["a duplicate", "a missing table"])
def test_an_error_of_the_commit_itself_is_the_views_to_catch(bank, fault):
    """Even one that would mean something else had it come from the record in the same message."""
    failing = {"a duplicate": "RAISE unique_violation", "a missing table": "DELETE FROM nowhere"}
    bank.sql(f"""CREATE FUNCTION veto() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN {failing[fault]}; END $$""")
    bank.sql("""CREATE CONSTRAINT TRIGGER veto AFTER INSERT ON payment INITIALLY DEFERRED
        FOR EACH ROW WHEN (NEW.amount = 5) EXECUTE FUNCTION veto()""")

    @bank.route()
    def view():
        with suppress(sa.exc.IntegrityError, sa.exc.ProgrammingError):
            return bank.pay(5)
        bank.session.rollback()
        return bank.pay(6)

    assert [(a.status_code, is_replay(a)) for a in (bank.post(), bank.post())] == [
        (201, False),
        (201, True),
    ]
    assert bank.amounts() == [6]


@pytest.mark.databases("postgresql")
def test_a_route_whose_text_looks_like_sql_is_stored_as_it_is(bank):
    rule = "/it's; \\' COMMIT %s %(id)s --"
    bank.route(rule)(lambda: bank.pay() and ("", 500))
    bank.post("/it's; \\' COMMIT %25s %25(id)s --")
    assert [case["route"] for case in bank.cases()] == [f"POST {rule}"]


@pytest.mark.databases("postgresql", "psycopg2", "pg8000")
@pytest.mark.parametrize("rights", ["NOLOGIN", "LOGIN"])
def test_a_role_that_may_not_connect_is_a_mistake(make_bank, postgresql, database_url, rights):
    url = sa.make_url(database_url)
    postgresql.execute(f"CREATE ROLE of_{url.database} {rights}")
    postgresql.execute(f"REVOKE CONNECT ON DATABASE {url.database} FROM PUBLIC")
    url = url.set(username=f"of_{url.database}")
    bank = make_bank(SQLALCHEMY_DATABASE_URI=url, create_tables=False)
    bank.route()(bank.pay)
    with pytest.raises(sa.exc.DBAPIError):
        bank.post()


@pytest.mark.databases("postgresql")
def test_a_commit_that_fails_leaves_no_record_in_the_servers_log(bank, postgresql):
    bank.sql("ALTER TABLE payment ADD UNIQUE (amount) DEFERRABLE INITIALLY DEFERRED")
    bank.sql(INSERT)
    bank.route()(bank.pay)
    with pytest.raises(sa.exc.IntegrityError):
        bank.post(caller="ann@example.com")
    assert "payment_amount_key" in postgresql.log()
    assert b"ann@example.com".hex() not in postgresql.log()


@pytest.mark.databases("postgresql")
def test_the_fence_in_a_transaction_that_the_app_begins_by_hand(make_bank):
    bank, gate = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "AUTOCOMMIT"}), Gate()
    sa.event.listen(bank.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    bank.route()(lambda: gate.wait() or bank.pay())
    with gate.holding(bank.post) as overtaken:
        bank.lapse_reservations()
        bank.post()
    assert (is_replay(overtaken.result()), bank.amounts()) == (True, [5])


@pytest.mark.databases("memory")
def test_a_failed_checkout_of_ours_does_not_hide_later_writes(make_bank):
    bank = make_bank(TESTING=False)
    bank.route()(lambda: bank.pay() and 1 / 0)
    sa.event.listen(bank.engine, "checkout", lambda *_: 1 / 0, once=True)

    def send_all():
        bank.post(key="fails at the gate")
        bank.db.metadata.create_all(bank.engine)  # The database went with that connection.
        bank.post(), bank.post()

    copy_context().run(send_all)
    assert bank.amounts() == [5]


@pytest.mark.databases("postgresql", "psycopg2", "pg8000")
@pytest.mark.parametrize("takes_a_step", [False, True])
def test_a_connection_that_is_lost_as_we_ask_what_it_wrote(make_bank_beyond, proxy, takes_a_step):
    bank = make_bank_beyond()
    bank.app.before_request(lambda: bank.Payment.query.filter_by(id=0).first())
    bank.route(atomic=True)(lambda: str(takes_a_step and attempt.step("pay", bank.pay)))

    def cut(moment, sql):
        if "txid_current_if_assigned" in sql:
            raise ConnectionError

    with proxy.watching(cut):
        assert problem(bank.post()) == UNAVAILABLE
    assert bank.post().status_code == 200


@pytest.mark.databases("postgresql")
def test_a_timeout_that_strikes_during_the_commit_reaches_the_view(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"pool_size": 1, "max_overflow": 0})
    bank.sql("""CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pg_sleep(3); RETURN NULL; END $$""")
    bank.sql("""CREATE CONSTRAINT TRIGGER dawdle AFTER INSERT ON payment INITIALLY DEFERRED
        FOR EACH ROW WHEN (NEW.amount = 9) EXECUTE FUNCTION dawdle()""")
    bank.route()(lambda: bank.pay(9))
    bank.plain_route()(bank.pay)

    def ring(*_):
        raise LookupError

    def ring_once_it_sleeps():
        watcher = sa.create_engine(bank.engine.url, poolclass=sa.NullPool)
        sleepers = sa.text("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
        with watcher.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            wait_until(lambda: connection.scalar(sleepers))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    usual = signal.signal(signal.SIGUSR1, ring)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(LookupError):
            pool.submit(ring_once_it_sleeps), bank.post()
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert bank.post("/plain").status_code == 201
