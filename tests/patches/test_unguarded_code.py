"""Setting flask_idem up, and using it, changes nothing for code that does not use it."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.support.bank import THREE, in_parallel
from tests.support.clusters import PgBouncer
from tests.support.processes import wait_until

APP = Path(__file__).with_name("onlooker_app.py")


@pytest.mark.databases(*THREE, "psycopg2")
def test_it_runs_as_in_a_process_that_never_imported_us(database_url):
    def run(set_up):
        command = [sys.executable, APP, database_url, set_up]
        same_order = os.environ | {"PYTHONHASHSEED": "0"}
        ended = subprocess.run(command, capture_output=True, text=True, timeout=60, env=same_order)
        assert ended.returncode == 0, ended.stderr
        return json.loads(ended.stdout)

    plain = run("plain")
    assert any(what == "/rows" and "201 CREATED" in value for what, value in plain)
    assert run("guarded") == plain


@pytest.mark.databases("postgresql", "mariadb")
def test_the_apps_first_connection_waits_until_ours_has_initialised_the_dialect(bank, make_bank):
    fresh, has_begun = make_bank(create_tables=False), threading.Event()
    dialect = fresh.engine.dialect
    initialize = dialect.initialize

    def initialize_slowly(connection):
        has_begun.set()
        time.sleep(0.3)
        initialize(connection)

    dialect.initialize = initialize_slowly
    fresh.route()(fresh.pay)

    @fresh.plain_route()
    def plain():
        has_begun.wait(10)
        return {"is_initialised": bool(fresh.session.connection().dialect.server_version_info)}

    guarded, unguarded = in_parallel(lambda n: fresh.post(["/pay", "/plain"][n]), 2)
    assert (guarded.status_code, unguarded.json) == (201, {"is_initialised": True})


@pytest.mark.databases("postgresql")
def test_a_listener_for_the_first_connection_runs_once(bank, make_bank):
    fresh, calls = make_bank(create_tables=False), []
    sa.event.listen(fresh.engine, "first_connect", lambda *_: calls.append(1))
    fresh.route()(fresh.pay)
    assert (fresh.post().status_code, calls) == (201, [1])


@pytest.mark.databases("postgresql")
def test_our_idle_connections_give_way_at_pgbouncers_limit(make_bank, database_url, postgresql):
    if not PgBouncer.installed():
        pytest.skip("PgBouncer is not installed")
    with PgBouncer(postgresql, pool_size=6, most_clients=6) as pooler:
        bank = make_bank(SQLALCHEMY_DATABASE_URI=pooler.url(sa.make_url(database_url).database))
        database, barrier = bank.app.extensions["idempotency"].store.database, threading.Barrier(5)
        in_parallel(lambda _: database.run_alone(lambda _: barrier.wait(10)), 5)
        with ExitStack() as stack:
            connections = [stack.enter_context(bank.engine.connect()) for _ in range(5)]
            assert [each.scalar(sa.select(1)) for each in connections] == [1] * 5
        bank.close()


CRON_SCRIPT = """
import sys, time
from tests.support.bank import Bank
bank = Bank(sys.argv[1], IDEMPOTENCY_POLL_SECONDS=0.01)
credit = bank.task(lambda: bank.add() and None, name="credit")
with bank.app.test_request_context():
    credit.defer()
    bank.session.commit()
time.sleep(0.5)
"""


@pytest.mark.databases("sqlite")
def test_a_script_that_defers_a_task_runs_none(bank, database_url):
    subprocess.run([sys.executable, "-c", CRON_SCRIPT, database_url], check=True, timeout=40)
    assert (bank.amounts(), bank.count("tasks")) == ([], 1)


WARMED_UP_BEFORE_A_FORK = """
import os, sys, time
from tests.support.bank import Bank
from tests.support.processes import wait_until
bank = Bank(sys.argv[1], IDEMPOTENCY_POLL_SECONDS=3600)
credit = bank.task(lambda: bank.add(os.getpid()) and None, name="credit")
bank.serve_a_request()

def defer():
    with bank.app.app_context():
        credit.defer()
        bank.session.commit()

if os.fork() == 0:
    bank.engine.dispose(close=False)
    defer()
    time.sleep(0.3)
    bank.add = lambda _, add=bank.add: add(len(bank.amounts()) + 1)
    bank.serve_a_request()
    defer()
    wait_until(lambda: len(bank.amounts()) == 2, 20)
    os._exit(0)
sys.exit(os.wait()[1] > 0)
"""


@pytest.mark.databases("sqlite")
def test_a_forked_process_runs_tasks_only_once_it_has_served_a_request(bank, database_url):
    command = [sys.executable, "-c", WARMED_UP_BEFORE_A_FORK, database_url]
    subprocess.run(command, check=True, timeout=40)
    wait_until(lambda: len(bank.amounts()) == 2)
    assert max(bank.amounts()) <= 2
