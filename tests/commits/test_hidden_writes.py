"""Writes that do not look like one: functions, procedures, scripts, triggers and raw cursors."""

import uuid
from contextlib import closing

import pytest
import sqlalchemy as sa
from flask import abort, request

from flask_idem import UsageError, attempt
from flask_idem.database.dialects import MySQL, PostgreSQL
from tests.support.bank import SERVERS, THREE, UNKNOWN, is_replay, problem

INSERT = "INSERT INTO payment (amount) VALUES (5)"
BOTH = "/pay", "/atomic"
TRIGGER = f"RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {INSERT}; RETURN NULL; END'"

#: For each database, the set-up and then the statement of each disguise.
DISGUISES = {
    "postgresql": {
        "function": [
            f"CREATE FUNCTION debit() RETURNS void LANGUAGE sql AS '{INSERT}'",
            "SELECT debit()",
        ],
        "view": [
            f"CREATE FUNCTION debit() RETURNS int LANGUAGE sql AS '{INSERT} RETURNING 1'",
            "CREATE VIEW innocent AS SELECT debit() AS n",
            "SELECT n FROM innocent FOR UPDATE",
        ],
        "query": [f"WITH paid AS ({INSERT} RETURNING 1) TABLE paid"],
        "script": [f"SET LOCAL lock_timeout = 500; {INSERT};"],
        "block": [f"DO $$ BEGIN {INSERT}; END $$"],
        "trigger": [
            f"CREATE TABLE inbox (n int); CREATE FUNCTION route() {TRIGGER}",
            "CREATE TRIGGER route BEFORE INSERT ON inbox FOR EACH ROW EXECUTE FUNCTION route()",
            "INSERT INTO inbox VALUES (1)",
        ],
    },
    "mariadb": {
        "function": [
            f"CREATE FUNCTION debit() RETURNS int BEGIN {INSERT}; RETURN 1; END",
            "SELECT `debit` ()",
        ],
        "mislabelled function": [
            f"CREATE FUNCTION debit() RETURNS int READS SQL DATA BEGIN {INSERT}; RETURN 1; END",
            "SELECT debit()",
        ],
        "comment": [f"# It's only a\n{INSERT}"],
        "procedure": [f"CREATE PROCEDURE debit() {INSERT}", "CALL debit()"],
        "setting": [f"SET STATEMENT max_statement_time = 5 FOR {INSERT}"],
        "block": [f"BEGIN NOT ATOMIC {INSERT}; END"],
    },
    "sqlite": {
        "trigger": [
            "CREATE VIEW inbox AS SELECT 1 AS n",
            f"CREATE TRIGGER route INSTEAD OF INSERT ON inbox BEGIN {INSERT}; END",
            "INSERT INTO inbox VALUES (1)",
        ],
    },
}


def case(name, sql):
    """A parameter, which is marked if MySQL would not understand its SQL."""
    is_mariadbs = any(words in sql for words in ("SET STATEMENT", "BEGIN NOT ATOMIC"))
    return pytest.param(name, marks=[pytest.mark.mariadb_only] if is_mariadbs else [])


def assert_counts_as_a_write(bank, write, goes_ahead_on=()):
    """On the paths in `goes_ahead_on` the write keeps its key even if it is rolled back."""

    def view():
        then, status = request.json
        if then == "second":
            bank.pay(0)
        write()
        if then in ("commit", "rollback"):
            getattr(bank.session, then)()
        return "", status

    bank.route()(view)
    bank.route("/atomic", atomic=True)(view)
    bank.route("/ours", commit=True)(view)
    bank.route("/both", commit=True, atomic=True)(view)

    def twice(path, *body):
        """Returns how many times the view ran, and how many of its writes stayed."""
        key, runs = str(uuid.uuid4()), bank.runs
        bank.sql("DELETE FROM payment")
        for _ in range(2):
            bank.post(path, key=key, json=body)
        return bank.runs - runs, bank.amounts().count(5)

    for path in ("/pay", "/atomic"):
        assert twice(path, "commit", 409) == (1, 1)
        assert twice(path, "rollback", 409) == (1 if path in goes_ahead_on else 2, 0)
    assert twice("/pay", "commit", 500) == (1, 1)
    assert twice("/atomic", "commit", 500) == (1 if "/atomic" in goes_ahead_on else 2, 0)
    assert twice("/ours", "second", 201) == twice("/both", "second", 201) == (1, 1)
    for then in ("nothing", "second"):
        with pytest.raises(UsageError, match="uncommitted"):
            twice("/atomic", then, 201)


def disguised_on(name):
    @pytest.mark.databases(name)
    @pytest.mark.parametrize(
        "disguise", [case(key, sql[-1]) for key, sql in DISGUISES[name].items()]
    )
    def test(bank, disguise):
        *set_up, statement = DISGUISES[name][disguise]
        for step in set_up:
            bank.sql(step)
        may_commit = name == "mariadb" and disguise in ("procedure", "setting", "block")
        assert_counts_as_a_write(bank, lambda: bank.run(statement), BOTH if may_commit else ())

    return test


test_on_postgresql, test_on_mariadb, test_on_sqlite = map(disguised_on, DISGUISES)


def pooled(bank):
    return bank.session.connection().connection


def test_on_a_raw_cursor(bank):
    assert_counts_as_a_write(bank, lambda: pooled(bank).cursor().execute(INSERT), ["/pay"])


@pytest.mark.databases("sqlite", "postgresql")
def test_on_the_pooled_connection_itself(bank):
    assert_counts_as_a_write(bank, lambda: pooled(bank).execute(INSERT), BOTH)


@pytest.mark.databases("sqlite", "postgresql", "psycopg2")
def test_on_the_drivers_own_connection(bank):
    def view():
        pooled(bank).driver_connection.cursor().execute(INSERT)
        return bank.session.commit() or ("", 409)

    assert_once(bank, view, 409)


def committing(bank, statement):
    """Build a view that commits the statement and then fails."""
    return lambda: bank.run(statement) and (bank.session.commit() or ("", 500))


def assert_once(bank, view, status, rows=(5,)):
    bank.route()(view)
    first, retry = bank.post(), bank.post()
    assert (first.status_code, bank.runs, bank.amounts()) == (status, 1, list(rows))
    assert problem(retry) == UNKNOWN if status == 500 else is_replay(retry)


@pytest.mark.databases("psycopg2")
def test_psycopg2s_helpers_take_our_cursor(bank):
    from psycopg2 import extras, sql

    def view():
        query = sql.SQL("INSERT INTO {} (amount) VALUES %s").format(sql.Identifier("payment"))
        extras.execute_values(pooled(bank).cursor(cursor_factory=extras.DictCursor), query, [[5]])
        return pooled(bank).commit() or ("", 500)

    assert_once(bank, view, 500)


@pytest.mark.databases("postgresql")
def test_copy(bank):
    def view():
        with pooled(bank).cursor().copy("COPY payment (amount) FROM STDIN") as copy:
            copy.write_row([5])
        return bank.session.commit() or ("", 500)

    assert_once(bank, view, 500)


#: For each database, statements that commit an earlier write without a word to SQLAlchemy.
HIDDEN_COMMITS = {
    "postgresql": ["COMMIT", "SELECT ';'; /* then */ END"],
    "sqlite": ["COMMIT"],
    "mariadb": [
        "CHECK TABLE payment",
        "CREATE TABLE t (n int)",
        "/*!40000 ALTER TABLE payment DISABLE KEYS */",
        "SET STATEMENT max_statement_time = 5 FOR CREATE TABLE t (n int)",
        "SET autocommit = 1",
        "START TRANSACTION",
        "CALL finish()",
    ],
}


def hidden_commit_on(name):
    @pytest.mark.databases(name)
    @pytest.mark.parametrize("statement", [case(sql, sql) for sql in HIDDEN_COMMITS[name]])
    @pytest.mark.parametrize("atomic", [None, True])
    def test(make_bank, statement, atomic):
        bank = make_bank(TESTING=False)
        if name == "mariadb":
            bank.sql("CREATE PROCEDURE finish() COMMIT")
        states = []

        @bank.route(atomic=atomic)
        def view():
            bank.run(INSERT)
            bank.run(statement)
            with closing(sa.create_engine(bank.engine.url).connect()) as onlooker:
                states.extend(onlooker.scalars(sa.text("SELECT state FROM idempotency_records")))
            raise LookupError

        assert bank.post().status_code == 500
        retry = bank.post()
        if bank.amounts():
            # A kill at any moment would have left the same.
            assert (bank.amounts(), problem(retry), states) == ([5], UNKNOWN, ["unknown"])
        else:
            assert (atomic, bank.runs) == (True, 2)

    return test


test_hidden_commit_on_postgresql, test_hidden_commit_on_sqlite, test_hidden_commit_on_mariadb = map(
    hidden_commit_on, HIDDEN_COMMITS
)


@pytest.mark.databases("sqlite", "postgresql", "psycopg2")
def test_a_commit_on_the_drivers_own_connection_is_not_taken_for_none(bank):
    commit = lambda: pooled(bank).driver_connection.commit()  # noqa: E731
    assert_once(bank, lambda: bank.run(INSERT) and (commit() or ("", 500)), 500)


@pytest.mark.databases("sqlite")
def test_a_script_on_sqlite(bank):
    assert_once(bank, lambda: pooled(bank).executescript(f"{INSERT};") and ("", 500), 500)


@pytest.mark.databases("mariadb")
def test_locked_tables_do_not_shut_the_record_out(bank):
    def view():
        bank.run("LOCK TABLES payment WRITE")
        bank.run(INSERT)
        pooled(bank).commit()
        bank.run("UNLOCK TABLES")
        return "", 500

    assert_once(bank, view, 500)


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize("engine", ["MyISAM", pytest.param("Aria", marks=pytest.mark.mariadb_only)])
def test_a_table_that_ignores_a_rollback(bank, engine):
    bank.sql(f"ALTER TABLE payment ENGINE = {engine}")
    bank.route("/atomic", atomic=True)(bank.pay)
    assert_once(bank, lambda: bank.run(INSERT) and ("", 500), 500)
    with pytest.raises(UsageError, match="table payment ignores a rollback"):
        bank.post("/atomic", key="atomic")
    assert bank.amounts() == [5]


@pytest.mark.databases("mariadb")
def test_a_trigger_that_writes_to_such_a_table(bank):
    bank.sql("ALTER TABLE payment ENGINE = MyISAM")
    bank.sql("CREATE TABLE inbox (n int)")
    bank.sql(f"CREATE TRIGGER route AFTER INSERT ON inbox FOR EACH ROW {INSERT}")
    assert_once(bank, lambda: bank.run("INSERT INTO inbox VALUES (1)") and ("", 500), 500)


@pytest.mark.databases(*SERVERS)
@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}], ids=str)
def test_a_function_that_writes_on_another_connection(bank, options):
    set_up, statement = DISGUISES[bank.engine.name.replace("mysql", "mariadb")]["function"]
    bank.sql(set_up)

    def view():
        with bank.engine.execution_options(**options).begin() as connection:
            connection.execute(sa.text(statement))
        abort(500)

    assert_once(bank, view, 500)


@pytest.mark.databases(*THREE)
def test_an_autocommit_engine(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "AUTOCOMMIT"})
    bank.route("/read")(lambda: (str(bank.Payment.query.count()), 404))
    assert_once(bank, lambda: bank.run(INSERT) and ("", 500), 500)
    # PostgreSQL can only tell that nobody at all has written, and autovacuum may have.
    assert any(
        not is_replay(bank.post("/read", key=key) and bank.post("/read", key=key)) for key in "abc"
    )


@pytest.mark.databases(*THREE)
@pytest.mark.parametrize("deliberate", [False, True])
def test_another_bind_counts_unless_it_is_left_out(make_bank, tmp_path, deliberate):
    bank = make_bank(SQLALCHEMY_BINDS={"audit": f"sqlite:///{tmp_path}/audit.db"})
    audit = bank.db.Table("audit", sa.Column("line", sa.Integer), bind_key="audit")
    audit.create(bank.engines["audit"])
    records = []

    def write_audit():
        to_audit = {"bind": bank.engines["audit"]}  # Flask-SQLAlchemy 3.0 has to be told.
        bank.session.execute(sa.insert(audit).values(line=1), bind_arguments=to_audit)
        bank.session.commit()
        records.append(bank.count("records"))

    @bank.route()
    def view():
        if deliberate:
            with attempt.outside_transaction():
                write_audit()
        else:
            write_audit()
        abort(500)

    bank.post(), bank.post()
    assert records == ([0, 0] if deliberate else [1])


@pytest.mark.databases("postgresql")
def test_a_notification_counts(bank):
    notify = sa.select(sa.func.pg_notify("orders", "1"))
    view = lambda: bank.session.execute(notify) and (bank.session.commit() or ("", 500))  # noqa: E731
    assert_once(bank, view, 500, rows=[])


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("before", ["nothing", "a row lock", "a hook's write"])
@pytest.mark.parametrize(
    "query",
    [
        "SELECT lo_create(0)",
        'SELECT "lo_create" /* a */ (0)',
        r"SELECT E'\'', lo_create(0), ''",
        """SELECT 1 AS "it's", lo_create(0) AS "it's too\"""",
        "SELECT pg_logical_emit_message(true, 'outbox', 'ship')",
        "VALUES (PG_NOTIFY('orders', '1'))",
        "DO $$ BEGIN NOTIFY orders; END $$",
    ],
)
def test_a_write_that_locks_no_table(bank, before, query):
    bank.sql(INSERT)
    if before == "a hook's write":
        bank.app.before_request(lambda: bank.run("UPDATE payment SET amount = 5") and None)

    def view():
        if before == "a row lock":
            bank.run("SELECT id FROM payment FOR UPDATE")
        bank.run(query)
        bank.session.commit()
        return "", 500

    assert_once(bank, view, 500)


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize("reply", ["WHERE 0", "WHERE Variable_name = 'Handler_delete'"])
def test_a_server_that_does_not_count_written_rows(bank, monkeypatch, reply):
    monkeypatch.setattr(MySQL, "_ROWS_WRITTEN", f"SHOW SESSION STATUS {reply}")
    bank.sql(DISGUISES["mariadb"]["function"][0])
    assert_once(bank, committing(bank, "SELECT debit()"), 500)


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("reply", ["SELECT NULL::bool", "SELECT false WHERE false"])
def test_a_server_that_does_not_say_whether_it_has_written(bank, monkeypatch, reply):
    monkeypatch.setattr(PostgreSQL, "_HAS_WRITTEN", reply)
    bank.sql(DISGUISES["postgresql"]["function"][0])
    assert_once(bank, committing(bank, "SELECT debit()"), 500)


@pytest.mark.databases(*SERVERS)
def test_locks_and_built_in_functions_are_not_writes(bank):
    bank.sql(INSERT)

    @bank.route()
    def view():
        bank.run("SELECT upper('insert into'), now() FROM payment FOR UPDATE")
        bank.session.commit()
        return "", 404

    assert [bank.post().status_code, bank.post().status_code, bank.runs] == [404, 404, 2]


@pytest.mark.databases("postgresql", "psycopg2")
def test_a_read_only_transaction_commits_as_usual(bank):
    bank.route()(lambda: bank.run("SET TRANSACTION READ ONLY") and (bank.session.commit() or {}))
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
