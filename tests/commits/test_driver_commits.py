"""Commits that a driver makes with no call of `commit()`. The record has to be there first."""

from contextlib import closing

import pytest
import sqlalchemy as sa

from tests.commits.test_hidden_writes import DISGUISES, INSERT
from tests.support.bank import UNKNOWN, problem

AUTOCOMMIT = {"isolation_level": "AUTOCOMMIT"}


def assert_a_kill_would_keep_the_key(bank, write):
    """`write` gets a pooled connection."""
    seen = []

    @bank.route()
    def view():
        with closing(bank.engine.raw_connection()) as pooled:
            write(pooled)
            with sa.create_engine(bank.engine.url, poolclass=sa.NullPool).connect() as onlooker:
                for table in ("payment", "idempotency_records"):
                    seen.append(onlooker.scalar(sa.text(f"SELECT count(*) FROM {table}")))
            pooled.invalidate()
        return "", 500

    assert (bank.post().status_code, seen) == (500, [1, 1])
    assert (problem(bank.post()), bank.amounts()) == (UNKNOWN, [5])


def sending(*statements):
    return lambda pooled: [pooled.cursor().execute(statement) for statement in statements]


@pytest.mark.databases("psycopg2")
@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
def test_psycopg2_autocommits_once_a_statement_has_ended_its_transaction(bank, ending):
    assert_a_kill_would_keep_the_key(bank, sending(ending, INSERT))


@pytest.mark.python312
@pytest.mark.databases("sqlite")
def test_so_does_sqlite_with_autocommit_off(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"autocommit": False}})
    assert_a_kill_would_keep_the_key(bank, sending("COMMIT", INSERT))


@pytest.mark.databases("sqlite")
def test_a_script_that_follows_a_begin(bank):
    assert_a_kill_would_keep_the_key(bank, lambda p: p.execute("BEGIN") and p.executescript(INSERT))


@pytest.mark.databases("postgresql")
def test_psycopgs_transaction_block(bank):
    def write(pooled):
        with pooled.transaction(), pooled.transaction():
            pooled.execute(INSERT)

    assert_a_kill_would_keep_the_key(bank, write)


@pytest.mark.databases("postgresql")
def test_such_a_block_keeps_the_key_with_atomic_true_too(bank):
    @bank.route(atomic=True)
    def view():
        pooled = bank.session.connection().connection
        with pooled.transaction():
            pooled.execute(INSERT)
        return "", 500

    assert (bank.post().status_code, problem(bank.post()), bank.amounts()) == (500, UNKNOWN, [5])


@pytest.mark.databases("sqlite", "postgresql", "psycopg2", "pg8000", "mariadb", "mysqlclient")
@pytest.mark.parametrize("handle", ["driver_connection", "a cursor's connection"])
@pytest.mark.filterwarnings("ignore:DB-API extension")
def test_a_commit_on_the_drivers_own_connection(bank, handle):
    def write(pooled):
        cursor = (pooled.driver_connection if handle == "driver_connection" else pooled).cursor()
        cursor.execute(INSERT)
        cursor.connection.commit()

    assert_a_kill_would_keep_the_key(bank, write)


@pytest.mark.databases("mariadb", "mysqlclient")
@pytest.mark.parametrize("call", [("commit",), ("begin",), ("autocommit", True)], ids=str)
def test_the_methods_of_a_mysql_connection(bank, call):
    def write(pooled):
        pooled.autocommit(False)
        pooled.query(INSERT)
        getattr(pooled, call[0])(*call[1:])

    assert_a_kill_would_keep_the_key(bank, write)


@pytest.mark.databases("pg8000")
def test_pg8000s_run(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS=AUTOCOMMIT)
    assert_a_kill_would_keep_the_key(bank, lambda pooled: pooled.run(INSERT))


@pytest.mark.databases("postgresql")
def test_a_rollback_statement_does_not_hide_what_has_autocommitted(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS=AUTOCOMMIT)
    set_up, statement = DISGUISES["postgresql"]["function"]
    bank.sql(set_up)
    assert_a_kill_would_keep_the_key(bank, sending(statement, "ROLLBACK"))
