"""Ways to set up an engine, a database or a server under which the app works, and so must we."""

import signal
import sys
import sysconfig
import time
from functools import partial

import pytest
import sqlalchemy as sa
from flask import current_app, has_request_context

from flask_idem import attempt
from tests.faults.ledger import Ledger, Payment, reservations
from tests.support.bank import UNKNOWN, Bank, Gate, in_parallel, is_replay, problem
from tests.support.databases import MariaDB, MySQL
from tests.support.processes import HOST, Server, wait_until
from tests.support.servers import PROJECT

in_every_mode = pytest.mark.parametrize("atomic", [None, True, False])


def assert_works(bank, atomic=None):
    bank.route(atomic=atomic)(bank.pay)
    bank.route("/refuse", atomic=atomic)(lambda: (bank.Payment.query.count(), ("", 400))[1])
    answers = [bank.post(key=key) for key in "aabb"]
    assert [(a.status_code, is_replay(a)) for a in answers] == [(201, False), (201, True)] * 2
    assert [bank.post("/refuse").status_code for _ in range(2)] == [400, 400]
    assert (bank.amounts(), bank.cases()) == ([5, 5], [])
    bank.lapse_reservations()
    bank.sql("UPDATE idempotency_records SET expires_at = 0")
    assert bank.cli("sweep").exit_code == 0
    assert bank.count("records") == bank.count("reservations") == 0


@pytest.mark.databases("sqlite", "postgresql", "psycopg2", "pg8000", "mariadb", "mysqlclient")
@pytest.mark.parametrize("event", ["connect", "checkout"])
def test_a_listener_that_runs_sql(bank, event):
    def query(raw, *_):
        cursor = raw.cursor()
        cursor.execute("SELECT 1")
        cursor.fetchall()

    sa.event.listen(bank.engine, event, query)
    assert_works(bank)


@pytest.mark.databases("postgresql")
def test_a_way_to_connect_that_needs_the_app_context_in_the_background(make_bank):
    options = {"SQLALCHEMY_ENGINE_OPTIONS": {"poolclass": sa.NullPool}, "TOKEN": "for a minute"}
    bank, gate = make_bank(IDEMPOTENCY_LEASE_SECONDS=0.4, **options), Gate()
    bank.route()(lambda: gate.wait() or bank.pay())

    @sa.event.listens_for(bank.engine, "do_connect")
    def authenticate(_dialect, _record, _arguments, parameters):
        parameters["password"] = current_app.config["TOKEN"]

    with bank.app.app_context(), gate.holding(bank.post):
        first = bank.sql("SELECT expires_at FROM idempotency_reservations")
        wait_until(lambda: bank.sql("SELECT expires_at FROM idempotency_reservations") != first, 10)


@pytest.mark.databases("postgresql")
def test_a_connection_class_whose_commit_can_say_no(make_bank, database_url):
    psycopg = pytest.importorskip("psycopg")

    class Wary(psycopg.Connection):
        def commit(self):
            if has_request_context() and not self.autocommit:
                self.rollback()
                raise PermissionError
            super().commit()

    connect = partial(Wary.connect, database_url.replace("+psycopg", ""))
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"creator": connect})
    bank.route()(bank.pay)
    with pytest.raises(PermissionError):
        bank.post()
    assert bank.amounts() == []


@pytest.mark.python312
@pytest.mark.databases("sqlite", "memory")
@in_every_mode
@pytest.mark.parametrize("authenticates_in_database", [False, True])
def test_sqlite_with_autocommit_off(make_bank, atomic, authenticates_in_database):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"autocommit": False}})
    if authenticates_in_database:
        bank.app.before_request(lambda: bank.Payment.query.filter_by(id=0).first())
    assert_works(bank, atomic)


@pytest.mark.python312
@pytest.mark.databases("sqlite")
def test_sqlite_with_autocommit_off_keeps_the_key_of_a_view_that_fails_late(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"autocommit": False}})
    bank.route()(lambda: (attempt.derived_key("charge"), bank.pay(), ("", 500))[2])
    assert bank.post().status_code == 500
    assert (problem(bank.post()), bank.amounts()) == (UNKNOWN, [5])


@pytest.mark.parametrize("kind", [MariaDB, pytest.param(MySQL, marks=pytest.mark.mysql)])
def test_a_binary_log_of_statements(kind):
    if not kind.installed():
        pytest.skip(f"{kind.__name__} is not installed")
    with kind(settings={"log_bin": "binlog", "binlog_format": "STATEMENT"}) as server:
        bank = Bank(server.url(server.create_database()))
        assert bank.sql("SELECT @@log_bin") == [(1,)]
        bank.route("/together")(bank.pay)
        assert_works(bank)
        # At this level our inserts deadlock on gap locks, and have to be tried again.
        answers = in_parallel(lambda number: bank.post("/together", key=str(number)), 12)
        assert [answer.status_code for answer in answers] == [201] * 12
        bank.close()


class Uwsgi(Server):
    """Debian's, which is linked to the system's Python and has threads off unless told."""

    programs = (f"uwsgi_python3{sys.version_info.minor}",)
    stop_signal = signal.SIGINT  # SIGTERM would reload it
    working_directory = PROJECT

    def __init__(self, app, *, env, arguments=()):
        super().__init__()
        self.env, self.url = env, f"http://{HOST}:{self.port}"
        module, factory = app.split(":")
        self._arguments = [f"--eval=import {module} as m; application = m.{factory}", *arguments]

    def command(self):
        places = [f"--pythonpath={path}" for path in (sysconfig.get_path("purelib"), PROJECT)]
        return [self.programs[0], f"--http-socket={HOST}:{self.port}", *places, *self._arguments]

    def ready(self):
        return "spawned uWSGI worker" in self.log()


@pytest.mark.skipif(not Uwsgi.installed(), reason="uWSGI is not installed for this Python")
@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("arguments", [[], ["--enable-threads"]], ids=["threads off", "threads on"])
def test_uwsgi(database_url, tmp_path, arguments):
    with (
        Ledger(database_url, tmp_path) as ledger,
        ledger.server(
            Uwsgi, config={"IDEMPOTENCY_LEASE_SECONDS": 1}, arguments=["--master", *arguments]
        ) as server,
    ):
        for _ in range(2):
            payment = Payment(ledger, server)
            payment.assert_paid_once(payment.send())
        assert server.log().count("--enable-threads). So a killed worker") == (not arguments)
        # With nothing to renew it, a lease lasts as long as an attempt may.
        lease_ends = ledger.execute(sa.select(reservations.c.expires_at))
        assert (max(lease_ends) / 1000 > time.time() + 60) == (not arguments)
