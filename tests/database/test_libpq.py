"""Going beneath psycopg's cursors changes nothing for the app, however it has set psycopg up."""

import os
import subprocess
import sys
from itertools import count

import pytest
import sqlalchemy as sa
from psycopg.adapt import Loader
from psycopg.pq import Format
from psycopg.types.string import BytesBinaryDumper

from tests.support.bank import is_replay

pytestmark = pytest.mark.databases("postgresql")


def on_each_connection(bank, set_up):
    bank.engine.dispose()
    sa.event.listen(bank.engine, "connect", lambda raw, _: set_up(raw))


def test_the_apps_adapters_do_not_reach_our_ids(bank):
    class Secret(bytes):
        pass

    class Salting(BytesBinaryDumper):
        def dump(self, value):
            return os.urandom(4) + value

    class Unsalting(Loader):
        format = Format.BINARY

        def load(self, data):
            return bytes(data[4:])

    def register(raw):
        raw.adapters.register_dumper(Secret, Salting)
        raw.adapters.register_loader("bytea", Unsalting)

    on_each_connection(bank, register)
    bank.route()(bank.pay)
    assert ([is_replay(bank.post()) for _ in range(2)], bank.amounts()) == ([False, True], [5])


def test_a_notification_reaches_its_handler_at_the_commit(bank):
    heard = []

    def listen(raw):
        raw.add_notify_handler(lambda notification: heard.append(notification.payload))
        raw.execute("LISTEN paid")
        raw.commit()

    @bank.route()
    def pay():
        bank.add()
        bank.run("NOTIFY paid, 'five'")
        bank.session.commit()
        return list(heard)

    on_each_connection(bank, listen)
    assert bank.post().json == ["five"]


@pytest.mark.parametrize(
    ("at_the_commit", "sqlstate"),
    [
        ("RAISE check_violation", "23514"),
        ("PERFORM pg_terminate_backend(pg_backend_pid()); PERFORM pg_sleep(10)", "57P01"),
    ],
)
def test_a_commit_that_fails_raises_the_servers_own_error(bank, at_the_commit, sqlstate):
    body = f"BEGIN {at_the_commit}; RETURN NULL; END"
    bank.sql(f"CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")
    bank.sql("""CREATE CONSTRAINT TRIGGER fail AFTER INSERT ON payment INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION fail()""")

    @bank.route()
    def pay():
        with pytest.raises(sa.exc.DBAPIError) as raised:
            bank.pay()
        return raised.value.orig.sqlstate, 500

    assert (bank.post().text, bank.amounts(), bank.count("records")) == (sqlstate, [], 0)


@pytest.mark.databases("postgresql", "psycopg2")
@pytest.mark.parametrize("options", [{"paramstyle": "format"}, {"client_encoding": "latin1"}])
def test_an_engine_with_other_conventions(make_bank, options):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS=options)
    bank.route("/café")(bank.pay)
    assert [is_replay(bank.post("/café")) for _ in range(2)] == [False, True]
    assert bank.sql("SELECT route FROM idempotency_records") == [("POST /café",)]


PATCHED_LATE = """
import sys
import psycopg  # As under `gunicorn --preload`. Its statements will block the whole process.
from gevent import joinall, monkey, spawn
monkey.patch_all()
from flask_idem import attempt
from tests.support.bank import Bank

options = {"connect_args": {"options": "-c lock_timeout=2000"}}
bank = Bank(sys.argv[1], SQLALCHEMY_ENGINE_OPTIONS=options)

@bank.route()
def pay():
    bank.run("UPDATE payment SET amount = amount + 1")
    attempt.derived_key("charge")
    bank.session.commit()
    return ""

bank.post()
joinall([spawn(bank.post, key=f"key {number}") for number in range(3)], raise_error=True)
"""


def test_we_do_not_yield_to_a_greenlet_that_would_block_on_the_views_lock(bank, database_url):
    bank.sql("INSERT INTO payment (amount) VALUES (0)")
    subprocess.run([sys.executable, "-c", PATCHED_LATE, database_url], check=True, timeout=60)
    assert bank.amounts() == [4]


def pay_often(bank, view=None):
    bank.route()(view or (lambda: (bank.add(), bank.session.commit(), {})[-1]))
    assert [bank.post(key=f"key-{n}").status_code for n in range(20)] == [200] * 20
    assert bank.amounts() == [5] * 20


@pytest.mark.parametrize(("threshold", "wanted"), [(5, True), (None, False), (100, False)])
def test_the_records_insert_is_prepared_only_beside_the_apps_statements(bank, threshold, wanted):
    seen = []
    on_each_connection(bank, lambda raw: setattr(raw, "prepare_threshold", threshold))

    def view():
        query = "SELECT count(*) FROM pg_prepared_statements WHERE name LIKE 'flask_idem%'"
        seen.append(bank.run(query).scalar())
        return (bank.add(), bank.session.commit(), {})[-1]

    pay_often(bank, view)
    assert (seen[0], seen[-1]) == (0, int(wanted))


@pytest.mark.parametrize("reset", ["DISCARD ALL", "DEALLOCATE ALL"])
@pytest.mark.parametrize("every", [1, 8])
def test_an_app_may_drop_its_prepared_statements_at_check_in(bank, reset, every):
    turns = count(1)

    def drop(raw, _record):
        if next(turns) % every == 0:
            raw.autocommit = True
            raw.execute(reset)
            raw.autocommit = False

    on_each_connection(bank, lambda raw: setattr(raw, "prepare_threshold", 0))
    sa.event.listen(bank.engine, "checkin", drop)
    pay_often(bank)


def test_commits_that_fail_leave_no_more_prepared_statements(make_bank):
    bank, seen = make_bank(TESTING=False), []
    bank.sql("CREATE TABLE seat (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")

    @bank.route()
    def view():
        query = "SELECT count(*) FROM pg_prepared_statements WHERE name LIKE 'flask_idem%'"
        seen.append(bank.run(query).scalar())
        bank.run("INSERT INTO seat VALUES (1), (1)")
        bank.session.commit()

    assert {bank.post(key=f"key-{n}").status_code for n in range(20)} == {500}
    assert max(seen) <= 1
