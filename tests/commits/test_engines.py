"""Every engine is watched, whoever made it and whenever."""

import logging
import sqlite3
from contextlib import closing, nullcontext

import pytest
import sqlalchemy as sa
from flask import g, has_request_context, request

from flask_idem import attempt
from tests.support.bank import SERVERS, THREE, UNKNOWN, is_replay, problem

pytestmark = pytest.mark.databases(*THREE)

INSERT = "INSERT INTO payment (amount) VALUES (5)"
MODES = pytest.mark.parametrize("options", [{}, {"atomic": True}, {"commit": True}], ids=str)


def own_engine(url, **options):
    return sa.create_engine(url, poolclass=sa.NullPool, **options)


def run_on(engine, sql):
    with engine.begin() as connection:
        connection.execute(sa.text(sql))


def on_a_raw_connection(connect, sql):
    with closing(connect()) as raw:
        raw.cursor().execute(sql)
        raw.commit()


WAYS = {
    "a transaction": lambda url, sql: run_on(own_engine(url), sql),
    "autocommit": lambda url, sql: run_on(own_engine(url, isolation_level="AUTOCOMMIT"), sql),
    "a raw connection": lambda url, sql: on_a_raw_connection(own_engine(url).raw_connection, sql),
}


@MODES
@pytest.mark.parametrize("way", [*WAYS, "a pool"])
def test_a_write_on_the_views_own_engine_is_made_once(bank, way, options):
    states = []

    @bank.route(**options)
    def view():
        if way == "a pool":
            on_a_raw_connection(own_engine(bank.engine.url).pool.connect, INSERT)
        else:
            WAYS[way](bank.engine.url, INSERT)
        states.extend(bank.sql("SELECT state FROM idempotency_records"))  # As a kill would find it.
        return "", 500

    assert (bank.post().status_code, problem(bank.post())) == (500, UNKNOWN)
    assert (states, bank.amounts()) == ([("unknown",)], [5])


@pytest.mark.databases("postgresql")
def test_the_case_names_each_database_without_its_password(bank, tmp_path):
    url = bank.engine.url.set(password="hunter2")

    @bank.route()
    def view():
        run_on(own_engine(url), INSERT)
        run_on(own_engine(f"sqlite:///{tmp_path}/tenant.db"), "CREATE TABLE t (n int)")
        with attempt.outside_transaction():
            bank.lapse_reservations()  # So that the case is listed as a kill would leave it.
        bank.listed = bank.cases()[0]["commits"]
        return "", 500

    bank.post()
    assert bank.listed == bank.cases()[0]["commits"]
    assert bank.listed == [
        {f"payment in postgresql://{url.host}:{url.port}/{url.database}": []},
        {f"(CREATE) in sqlite:///{tmp_path}/tenant.db": []},
    ]


@pytest.mark.parametrize("way", WAYS)
def test_reads_and_reflection_on_another_engine_free_the_key(bank, way):
    sent = []

    @bank.route()
    def view():
        WAYS[way](bank.engine.url, "WITH p AS (SELECT count(*) AS n FROM payment) SELECT n FROM p")
        engine = own_engine(bank.engine.url, isolation_level="AUTOCOMMIT")
        sa.event.listen(engine, "before_cursor_execute", lambda *event: sent.append(event[2]))
        sa.MetaData().reflect(engine)
        return "", request.json

    assert [bank.post(json=status).status_code for status in (400, 503, 404)] == [400, 503, 404]
    assert (bank.runs, bank.count("records"), bool(sent)) == (3, 0, True)


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize(
    "sql",
    [
        f"WITH paid AS ({INSERT} RETURNING 1) TABLE paid",
        f"EXPLAIN ANALYZE {INSERT}",
        f"SET lock_timeout = 500; /* ; */ {INSERT}",
        f"DO $$ BEGIN {INSERT}; END $$",
        "SELECT 1 AS n INTO copied",
    ],
)
def test_a_write_that_starts_like_a_read(bank, sql):
    bank.route()(lambda: run_on(own_engine(bank.engine.url), sql) or ("", 500))
    assert (bank.post().status_code, problem(bank.post())) == (500, UNKNOWN)


class SQLHandler(logging.Handler):
    def __init__(self, engine, is_marked):
        super().__init__()
        self.engine, self.is_marked = engine, is_marked

    def emit(self, record):
        with attempt.outside_transaction() if self.is_marked else nullcontext():
            run_on(self.engine, INSERT)


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("how", ["not marked", "ignored", "an ignored copy", "marked"])
def test_a_log_handler_that_writes_is_never_refused(bank, how):
    engine = {
        "not marked": own_engine(bank.engine.url),
        "ignored": own_engine(bank.engine.url, execution_options={"idempotency_ignore": True}),
        "an ignored copy": bank.engine.execution_options(idempotency_ignore=True),
        "marked": bank.engine,
    }[how]
    log = logging.Logger("to SQL")
    log.addHandler(SQLHandler(engine, is_marked=how == "marked"))

    def logged(view):
        def wrapper(*arguments, **options):
            log.error("in a decorator")
            return view(*arguments, **options)

        return wrapper

    @bank.app.post("/pay")
    @logged
    def view():
        bank.idem.once("award", 1, lambda: log.error("in a domain key's function"))
        bank.session.commit()
        log.error("in the view")
        return "", 503

    bank.idem.protect(bank.app, atomic=True)
    log.error("outside any context")
    retried = 409 if how == "not marked" else 503
    assert [bank.post().status_code for _ in range(2)] == [503, retried]
    assert len(bank.amounts()) == (5 if how == "not marked" else 7)


@pytest.mark.databases("sqlite")
def test_a_raw_connection_of_an_ignored_engine(bank):
    engine = own_engine(bank.engine.url, execution_options={"idempotency_ignore": True})
    bank.route()(lambda: on_a_raw_connection(engine.raw_connection, INSERT) or ("", 503))
    assert ([bank.post().status_code for _ in range(2)], bank.amounts()) == ([503, 503], [5, 5])


@pytest.mark.parametrize("has_served", [False, True])
def test_engines_that_the_app_replaces_after_init_app(bank, has_served, tmp_path):
    bank.route("/held", atomic=True)(lambda: bank.pay(6) and ("", 500))
    bank.route()(lambda: bank.pay() and ("", 500))
    if has_served:
        bank.post("/held", key="first")
    with bank.app.app_context():
        bank.db.engines[None] = bank.engine = own_engine(f"sqlite:///{tmp_path}/new.db")
        bank.db.create_all()
    assert [bank.post().status_code for _ in range(2)] == [500, 409]
    assert [bank.post("/held", key="held").status_code for _ in range(2)] == [500, 500]
    assert (bank.amounts(), len(bank.cases())) == ([5], 1)


@pytest.mark.databases("postgresql")
def test_a_listener_that_picks_a_tenant_does_not_move_our_tables(make_bank):
    workers = make_bank(), make_bank()
    for schema in ("east", "west"):
        with workers[0].engine.begin() as connection:
            connection.execute(sa.text(f"CREATE SCHEMA {schema}; SET LOCAL search_path = {schema}"))
            workers[0].db.metadata.create_all(connection)

    def pick_tenant(raw, *_):
        tenant = request.args["tenant"] if has_request_context() else "public"
        raw.execute(f"SET search_path = {tenant}")
        raw.commit()

    for worker in workers:
        sa.event.listen(worker.engine, "checkout", pick_tenant)
        worker.route()(worker.pay)
    workers[0].post("/pay?tenant=east", key="its first request")
    answers = [worker.post("/pay?tenant=west") for worker in workers]
    assert [is_replay(answer) for answer in answers] == [False, True]
    assert workers[0].sql("SELECT amount FROM west.payment") == [(5,)]
    assert workers[0].count("records") == 2


@pytest.mark.databases("postgresql", "psycopg2")
@pytest.mark.parametrize("hook_writes", [False, True])
def test_a_function_that_writes_to_a_foreign_table(bank, hook_writes):
    url = bank.engine.url
    bank.sql(
        "CREATE EXTENSION postgres_fdw; CREATE SERVER far FOREIGN DATA WRAPPER postgres_fdw"
        f" OPTIONS (host '{url.host}', port '{url.port}', dbname '{url.database}');"
        f" CREATE USER MAPPING FOR CURRENT_USER SERVER far OPTIONS (user '{url.username}');"
        " CREATE TABLE visit (n int);"
        " CREATE FOREIGN TABLE remote (amount int) SERVER far OPTIONS (table_name 'payment');"
        " CREATE FUNCTION debit() RETURNS void LANGUAGE sql AS 'INSERT INTO remote VALUES (5)'"
    )
    if hook_writes:
        bank.app.before_request(lambda: bank.run("INSERT INTO visit VALUES (1)") and None)
    bank.route()(lambda: bank.run(request.json) and (bank.session.commit() or ("", 500)))
    read, write = "SELECT count(*) FROM remote", "SELECT debit()"
    assert [bank.post(json=read).status_code for _ in range(2)] == [500, 500]
    assert [bank.post(json=write).status_code for _ in range(2)] == [500, 409]
    assert bank.amounts() == [5]


@pytest.mark.databases("postgresql", "psycopg2", "pg8000")
def test_a_role_that_cannot_read_the_locks_loses_no_write(bank):
    role = bank.engine.url.database
    bank.sql(
        f"CREATE FUNCTION debit() RETURNS void LANGUAGE sql AS '{INSERT}'; CREATE ROLE {role};"
        f" GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}; REVOKE ALL ON pg_locks FROM PUBLIC;"
        f" GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {role}"
    )

    @bank.route()
    def view():
        bank.run(f"SET LOCAL ROLE {role}")
        bank.run("SELECT debit()")
        return bank.session.commit() or ("", 201)

    assert ([is_replay(bank.post()) for _ in range(2)], bank.amounts()) == ([False, True], [5])


@pytest.mark.databases(*THREE)
def test_a_write_on_dbapi_connection_joins_the_sessions_commit(bank):
    @bank.route()
    def view():
        bank.session.connection().connection.dbapi_connection.cursor().execute(INSERT)
        return bank.session.commit() or ("", 500)

    assert ([bank.post().status_code for _ in range(2)], bank.amounts()) == ([500, 409], [5])


@pytest.mark.databases("sqlite", *SERVERS[:2])
def test_a_rollback_on_dbapi_connection_does_not_pass_for_held_commits(make_bank):
    bank = make_bank(TESTING=False)

    @bank.route(atomic=True)
    def view():
        answer = bank.pay()
        bank.session.connection().connection.dbapi_connection.rollback()
        return answer

    assert (bank.post().status_code, bank.amounts()) == (500, [])


class TracedCursor:
    def __init__(self, cursor):
        self._cursor = cursor

    def __getattr__(self, name):
        return getattr(self._cursor, name)


class TracedConnection(sqlite3.Connection):
    def cursor(self, *arguments):
        return TracedCursor(super().cursor(*arguments))


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(
    "options",
    [{"poolclass": sa.pool.SingletonThreadPool}, {"connect_args": {"factory": TracedConnection}}],
    ids=["a pool with its own connect", "a tracer's cursor"],
)
def test_a_raw_cursor_that_is_hard_to_see(bank, options):
    engine = sa.create_engine(bank.engine.url, **options)
    bank.route()(lambda: on_a_raw_connection(engine.raw_connection, INSERT) or ("", 500))
    assert ([bank.post().status_code for _ in range(2)], bank.amounts()) == ([500, 409], [5])
    engine.dispose()


def test_raw_connections_that_the_view_drops_go_back_to_the_pool(bank):
    @bank.route()
    def view():
        bank.engine.raw_connection().cursor().execute("SELECT 1")
        return [bank.engine.pool.checkedout()]

    assert bank.post().json == [0]


@pytest.mark.databases("sqlite")
def test_a_listener_that_creates_a_function_frees_the_key(bank):
    sa.event.listen(bank.engine, "begin", lambda c: c.connection.create_function("f", 0, int))
    bank.route()(lambda: ([bank.Payment.query.count()], 503))
    assert [bank.post().status_code for _ in range(2)] == [503, 503]


@pytest.mark.databases("postgresql", "mariadb")
@pytest.mark.parametrize("way", WAYS)
def test_a_functions_write_on_the_views_own_engine_is_made_once(bank, database, way):
    body = f"AS '{INSERT}; SELECT 1' LANGUAGE sql"
    body = body if database == "postgresql" else f"BEGIN {INSERT}; RETURN 1; END"
    bank.sql(f"CREATE FUNCTION post() RETURNS int {body}")
    bank.route()(lambda: WAYS[way](bank.engine.url, "SELECT post()") or ("", 500))
    assert (bank.post().status_code, problem(bank.post())) == (500, UNKNOWN)
    assert bank.amounts() == [5]


@pytest.mark.databases("postgresql", "mariadb")
def test_a_function_that_only_reads_in_a_transaction_that_stays_open_frees_the_key(bank):
    connections = []

    @bank.route()
    def view():
        connections.append(own_engine(bank.engine.url).connect())
        connections[-1].execute(sa.text("SELECT version()"))
        return "", 500

    assert [bank.post().status_code for _ in range(2)] == [500, 500]
    for connection in connections:
        connection.close()


@pytest.mark.databases("postgresql", "mariadb")
def test_a_function_that_only_reads_in_autocommit_mode_frees_the_key(bank):
    bank.route()(lambda: WAYS["autocommit"](bank.engine.url, "SELECT version()") or ("", 500))
    assert ([bank.post().status_code for _ in range(2)], bank.count("records")) == ([500] * 2, 0)


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("UPDATE payment SET amount = 2", "SELECT ROW_COUNT()"),
        ("SELECT SQL_CALC_FOUND_ROWS id FROM payment LIMIT 1", "SELECT CEILING(FOUND_ROWS())"),
    ],
)
def test_no_question_of_ours_comes_between_a_statement_and_its_count(bank, first, second):
    bank.sql("INSERT INTO payment (amount) VALUES (1), (1), (1), (1), (1)")

    @bank.route()
    def view():
        with own_engine(bank.engine.url).begin() as connection:
            connection.execute(sa.text(first))
            return [int(connection.scalar(sa.text(second)))]

    assert bank.post().json == [5]


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("then", ["a step", "the teardown"])
def test_a_functions_write_counts_while_its_connection_stays_open(bank, then):
    bank.sql(f"CREATE FUNCTION post() RETURNS int AS '{INSERT}; SELECT 1' LANGUAGE sql")
    states = []
    bank.app.teardown_request(lambda _: g.connection.close())

    @bank.route()
    def view():
        g.connection = own_engine(bank.engine.url, isolation_level="AUTOCOMMIT").connect()
        g.connection.execute(sa.text("SELECT post()"))
        if then == "a step":
            attempt.step("note", lambda: bank.add(1) and None)
        states.extend(bank.sql("SELECT state FROM idempotency_records"))  # As a kill would find it.
        raise LookupError

    with pytest.raises(LookupError):
        bank.post()
    assert (states, len(bank.cases())) == ([("unknown",)], 1)
