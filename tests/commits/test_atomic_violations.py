"""With atomic=True, what would break the one transaction is an error, with everything undone."""

import threading
from contextlib import closing, nullcontext, suppress
from functools import partial

import pytest
import sqlalchemy as sa
from flask import abort

from flask_idem import UsageError, attempt
from tests.support.bank import EVERYWHERE, SERVERS, Gate, in_parallel, problem

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*EVERYWHERE)]


@pytest.fixture
def make_bank(make_bank):
    return partial(make_bank, IDEMPOTENCY_ATOMIC=True)


INSERT = sa.text("/* note */ insert into payment (amount) values (7)")


def on_engine(bank):
    with bank.engine.begin() as connection:
        connection.execute(INSERT)


def in_nested_context(bank):
    with bank.app.app_context():
        bank.pay(7)


def in_own_session(bank):
    with sa.orm.Session(bank.engine) as session, session.begin():
        session.add(bank.Payment(amount=7))


def on_raw_connection(bank):
    with closing(bank.engine.raw_connection()) as raw:
        raw.cursor().execute(INSERT.text)
        raw.commit()


def by_commit_statement(bank):
    bank.session.execute(sa.text("COMMIT"))


def assert_nothing_happened(bank):
    assert (bank.amounts(), bank.count("records"), bank.count("reservations")) == ([], 0, 0)


@pytest.mark.parametrize(
    "escape", [on_engine, in_nested_context, in_own_session, on_raw_connection, by_commit_statement]
)
def test_an_escape_fails_the_attempt_even_if_the_view_swallows_it(bank, escape):
    @bank.route()
    def view():
        response = bank.pay()
        with suppress(Exception):
            escape(bank)
        return response

    with pytest.raises(UsageError, match="request's transaction"):
        bank.post()
    assert_nothing_happened(bank)


def test_reading_on_another_connection_is_fine(bank):
    @bank.route()
    def view():
        response = bank.pay()
        with bank.engine.begin() as connection:
            connection.execute(sa.text("SELECT 'insert into' FROM payment"))
        with bank.app.app_context():
            bank.Payment.query.all()
        return response[0], 500 if bank.runs == 1 else 201

    assert [bank.post().status_code for _ in range(2)] == [500, 201]
    assert bank.amounts() == [5]


@pytest.mark.databases("sqlite")
@pytest.mark.flask_sqlalchemy_only
def test_another_bind_is_an_escape_unless_it_is_deliberate(make_bank, tmp_path):
    bank = make_bank(SQLALCHEMY_BINDS={"audit": f"sqlite:///{tmp_path}/audit.db"})
    audit = bank.db.Table("audit", sa.Column("line", sa.Integer), bind_key="audit")
    with bank.app.app_context():
        bank.db.create_all()

    def write_audit():
        bank.session.execute(sa.insert(audit).values(line=1))
        bank.session.commit()

    @bank.route("/deliberate")
    def deliberate():
        with attempt.outside_transaction():
            write_audit()
        abort(500)

    bank.route()(write_audit)
    with pytest.raises(UsageError, match="outside_transaction"):
        bank.post()
    bank.post("/deliberate")
    with bank.app.app_context(), bank.db.engines["audit"].connect() as connection:
        assert connection.execute(sa.select(audit)).all() == [(1,)]


@pytest.mark.databases("mariadb")
def test_ddl_would_commit_on_mariadb(bank):
    bank.route()(lambda: bank.pay() and bank.session.execute(sa.text("CREATE TABLE t (n int)")))
    with pytest.raises(UsageError, match="DDL"):
        bank.post()
    assert_nothing_happened(bank)


@pytest.mark.databases(*SERVERS)
def test_an_autocommit_engine_is_refused(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "AUTOCOMMIT"})
    bank.route()(bank.pay)
    with pytest.raises(UsageError, match="AUTOCOMMIT"):
        bank.post()
    assert_nothing_happened(bank)


@pytest.mark.databases("postgresql", "psycopg2")
@pytest.mark.parametrize("then", ["commit", "rollback"])
def test_a_swallowed_error_that_lost_the_work_on_postgresql(bank, then):
    @bank.route()
    def view():
        response = bank.pay()
        with suppress(sa.exc.ProgrammingError):
            bank.session.execute(sa.select(sa.table("missing", sa.column("n"))))
        getattr(bank.session, then)()
        return response

    with pytest.raises(UsageError, match="already rolled back"):
        bank.post()
    assert_nothing_happened(bank)


@pytest.mark.databases("memory", "sqlite")
@pytest.mark.parametrize("then", ["commit", "rollback"])
def test_a_swallowed_error_that_lost_the_work_on_sqlite(bank, then):
    @bank.route()
    def view():
        response = bank.pay()
        with suppress(sa.exc.IntegrityError):
            bank.session.execute(sa.text("INSERT OR ROLLBACK INTO payment VALUES (1, 1, 1)"))
        getattr(bank.session, then)()
        return response

    with pytest.raises(UsageError, match="already rolled back"):
        bank.post()
    assert_nothing_happened(bank)


@pytest.mark.databases(*SERVERS)
@pytest.mark.parametrize("habit", ["raise", "raise from a savepoint", "swallow"])
def test_a_deadlock_never_leaves_a_success_without_its_write(make_bank, habit):
    bank = make_bank(TESTING=False)
    bank.sql("INSERT INTO payment (amount) VALUES (0), (0)")
    both_hold_a_lock = threading.Barrier(2)

    def lock(row):
        bank.session.execute(sa.text(f"UPDATE payment SET amount = amount + 0 WHERE id = {row}"))

    @bank.route("/<int:row>")
    def view(row):
        lock(row)
        response = bank.pay()
        both_hold_a_lock.wait(30)
        caught = suppress(sa.exc.OperationalError if habit == "swallow" else ())
        with caught, bank.session.begin_nested() if "savepoint" in habit else nullcontext():
            lock(3 - row)
        bank.session.commit()
        return response

    answers = in_parallel(lambda n: bank.post(f"/{n + 1}", key=str(n)).status_code, 2)
    assert sorted(answers) == [201, 500 if habit == "swallow" else 503]
    assert (bank.amounts(), bank.count("records")) == ([0, 0, 5], 1)


@pytest.mark.databases(*SERVERS)
def test_a_view_that_carries_on_after_losing_its_connection(bank, database):
    own_id, kill = ("pg_backend_pid()", "SELECT pg_terminate_backend({}, 5000)")
    if database == "mariadb":
        own_id, kill = ("connection_id()", "KILL {}")
    gate, ids = Gate(), []

    @bank.route()
    def view():
        ids.append(bank.session.scalar(sa.text(f"SELECT {own_id}")))
        bank.pay()
        gate.wait()
        try:
            return bank.pay(6)
        except sa.exc.DBAPIError:
            bank.session.rollback()
            return bank.pay(6)

    with gate.holding(bank.post) as first:
        bank.sql(kill.format(ids[0]))
    assert problem(first.result()) == (503, "IDEMPOTENCY_STORE_UNAVAILABLE")
    assert bank.amounts() == []
    assert bank.post().status_code == 201
    assert bank.amounts() == [5, 6]


@pytest.mark.databases(*SERVERS)
def test_a_function_that_writes_on_another_connection(bank):
    body = f"LANGUAGE sql AS '{INSERT} RETURNING 1'"
    if bank.engine.name == "mysql":
        body = f"BEGIN {INSERT}; RETURN 1; END"
    bank.sql(f"CREATE FUNCTION debit() RETURNS int {body}")
    bank.route()(lambda: bank.sql("SELECT debit()"))
    with pytest.raises(UsageError, match="escape"):
        bank.post()
    assert_nothing_happened(bank)


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("after_a_commit", [False, True])
def test_a_success_with_uncommitted_writes(bank, flush, after_a_commit):
    @bank.route()
    def view():
        if after_a_commit:
            bank.pay()
        bank.add(6)
        if flush:
            bank.session.flush()
        return {}

    with pytest.raises(UsageError, match="commit=True"):
        bank.post()
    assert_nothing_happened(bank)
