"""What differs in pg8000 and mysqlclient. `pytest --driver NAME` runs the other tests on them."""

from contextlib import closing, suppress

import pytest
import sqlalchemy as sa

from flask_idem import UsageError
from tests.support.bank import UNAVAILABLE, UNKNOWN, Gate, is_replay, problem
from tests.support.proxy import Proxy

pytestmark = pytest.mark.databases("pg8000", "mysqlclient")

INSERT = "INSERT INTO payment (amount) VALUES (5)"
both_modes = pytest.mark.parametrize("atomic", [None, True])


@both_modes
def test_every_byte_is_replayed_and_then_swept(bank, atomic):
    body = bytes(range(256)) * 2000
    bank.route(atomic=atomic)(lambda: bank.pay() and body)
    answers = [bank.post(key=f"key-{number // 2}") for number in range(20)]
    assert [(is_replay(a), a.data == body) for a in answers] == [(False, True), (True, True)] * 10
    assert bank.post(key="key-0", json={}).status_code == 422
    assert len(bank.amounts()) == 10
    bank.sql("UPDATE idempotency_records SET expires_at = 0")
    bank.cli("sweep")
    assert bank.count("records") == 0


def test_a_domain_key(bank):
    with bank.app.app_context():
        for _ in range(2):
            bank.idem.once("award", 1, lambda: bank.add().amount)
            bank.session.commit()
    assert bank.amounts() == [5]


def check_the_fence(bank, atomic):
    gate = Gate()
    bank.route(atomic=atomic)(lambda: gate.wait() or bank.pay())
    with gate.holding(bank.post) as overtaken:
        bank.lapse_reservations()
        successor = bank.post()
    assert (overtaken.result().status_code, overtaken.result().json) == (201, successor.json)
    assert (bank.runs, bank.amounts()) == (2, [5])


@both_modes
def test_the_fence(bank, atomic):
    check_the_fence(bank, atomic)


@pytest.mark.databases("pg8000")
def test_the_fence_on_the_kind_of_connection_that_cloud_sql_makes(make_bank, database_url):
    from pg8000.dbapi import connect

    address = sa.make_url(database_url).translate_connect_args(username="user")
    check_the_fence(
        make_bank(SQLALCHEMY_ENGINE_OPTIONS={"creator": lambda: connect(**address)}), None
    )


def test_a_read_leaves_nothing(bank):
    bank.route()(lambda: bank.Payment.query.count() or bank.session.commit() or ("", 500))
    assert [bank.post().status_code for _ in range(2)] == [500, 500]


def test_atomic_takes_back_a_commit_and_keeps_one_from_before_a_rollback(bank):
    @bank.route(atomic=True)
    def view():
        bank.pay()
        with suppress(sa.exc.DBAPIError):
            bank.pay(None)
        bank.session.rollback()
        return "", 500 if bank.runs == 1 else 201

    assert (bank.post().status_code, bank.amounts()) == (500, [])
    assert (bank.post().status_code, bank.amounts()) == (201, [5])


@pytest.mark.parametrize("way", ["autocommit", "raw cursor", "raw connection", "script"])
def test_a_write_that_passes_the_session_by_keeps_the_key(bank, way):
    @bank.route()
    def view():
        if way == "autocommit":
            with bank.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as other:
                other.execute(sa.text(INSERT))
        elif way == "raw cursor":
            bank.session.connection().connection.cursor().executemany(
                "INSERT INTO payment (amount) VALUES (%s)", [(5,)]
            )
            bank.session.commit()
        elif way == "raw connection":
            with closing(bank.engine.raw_connection()) as raw:
                raw.cursor().execute(INSERT)
                raw.commit()
        else:
            bank.run(f"{INSERT}; COMMIT")
        return "", 500

    assert bank.post().status_code == 500
    assert problem(bank.post()) == UNKNOWN
    assert bank.amounts() == [5]


def test_atomic_refuses_autocommit(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "AUTOCOMMIT"})
    bank.route(atomic=True)(bank.pay)
    with pytest.raises(UsageError, match="AUTOCOMMIT"):
        bank.post()
    assert bank.amounts() == []


def test_a_commit_after_a_swallowed_error_does_what_it_would_unguarded(make_bank):
    bank = make_bank(TESTING=False)

    def view():
        bank.run(INSERT)
        try:
            with suppress(sa.exc.DBAPIError):
                bank.run("SELECT nothing FROM payment")
            bank.session.commit()
        except sa.exc.DBAPIError as error:
            return type(error).__name__, 500
        return "committed", 201

    bank.plain_route()(view)
    bank.route()(view)
    plain, amounts = bank.post("/plain"), bank.amounts()
    guarded, retry = bank.post(), bank.post()
    assert guarded.text == retry.text == plain.text
    assert (is_replay(retry), bank.amounts()) == (bool(amounts), amounts * 2)


def test_a_database_that_is_out_of_reach(make_bank, database_url):
    with Proxy(database_url) as proxy:
        pass
    bank = make_bank(SQLALCHEMY_DATABASE_URI=proxy.url, create_tables=False)
    bank.route()(bank.pay)
    assert (problem(bank.post()), bank.runs) == (UNAVAILABLE, 0)


@pytest.mark.parametrize(("moment", "runs"), [("before", 2), ("after", 1)])
def test_a_connection_that_is_cut_at_the_commit(make_bank, database_url, moment, runs):
    def cut(now, sql):
        if bank.runs and now == moment and sql.upper() == "COMMIT":
            raise ConnectionError

    with Proxy(database_url) as proxy:
        bank = make_bank(SQLALCHEMY_DATABASE_URI=proxy.url)
        bank.route(atomic=True)(bank.pay)
        with proxy.watching(cut):
            assert problem(bank.post()) == UNAVAILABLE
        assert bank.post().status_code == 201
        assert (bank.runs, bank.amounts()) == (runs, [5])


def test_mistakes_are_not_taken_for_outages(make_bank, database_url):
    bank = make_bank(create_tables=False)
    bank.route()(bank.pay)
    with pytest.raises(UsageError, match="tables are missing"):
        bank.post()
    astray = make_bank(SQLALCHEMY_DATABASE_URI=f"{database_url}x", create_tables=False)
    astray.route()(astray.pay)
    with pytest.raises(sa.exc.DBAPIError):
        astray.post()


@pytest.mark.databases("mysqlclient")
@both_modes
@pytest.mark.mariadb_only
def test_a_semicolon_that_ends_no_statement(bank, atomic):
    @bank.route(atomic=atomic)
    def view():
        bank.run(f"BEGIN NOT ATOMIC {INSERT}; END")
        # The driver sends these as one statement, with the values escaped in its text.
        bank.session.connection().connection.cursor().executemany(
            "INSERT INTO payment (amount, reference) VALUES (%s, %s)", [(6, "it's; COMMIT")]
        )
        bank.session.commit()
        return "", 201

    assert [bank.post().status_code for _ in range(2)] == [201, 201]
    assert bank.amounts() == [5, 6]
