"""Our own pool is never the bottleneck, and takes no more connections than it needs."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from tests.support.bank import in_parallel, is_replay
from tests.support.processes import HOST, wait_until

pytestmark = pytest.mark.databases("postgresql", "mariadb")

LOCK = {
    "postgresql": "LOCK TABLE idempotency_reservations",
    "mysql": "LOCK TABLE idempotency_reservations WRITE",
}
WAITING = {
    "postgresql": "SELECT count(*) FROM pg_stat_activity"
    " WHERE wait_event_type = 'Lock' AND datname = current_database()",
    "mysql": "SELECT count(*) FROM information_schema.processlist"
    " WHERE state LIKE 'Waiting for table%' AND db = DATABASE()",
}


def slowly(*_):
    time.sleep(0.02)


def test_it_grows_as_far_as_the_apps_pool_can(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"pool_size": 10, "max_overflow": 10})
    bank.route()(bank.pay)
    bank.post()

    with ThreadPoolExecutor(20) as threads, bank.engine.connect() as hog:
        hog.execute(sa.text(LOCK[bank.engine.name]))
        try:
            sent = [threads.submit(bank.post, key=f"key {number}") for number in range(20)]
            wait_until(lambda: bank.sql(WAITING[bank.engine.name])[0][0] >= 20, 10)
        finally:
            hog.invalidate()

    assert [each.result().status_code for each in sent] == [201] * 20


@pytest.mark.databases("postgresql")
def test_it_closes_idle_connections_with_no_further_request(make_bank_beyond, proxy, monkeypatch):
    monkeypatch.setattr("flask_idem.database.pool._SPARE_SECONDS", 1)
    monkeypatch.setattr("flask_idem.lifecycle.runtime._POOL_CHECK_SECONDS", 0.1)
    bank = make_bank_beyond()
    bank.route()(bank.pay)
    bank.post()
    bank.engine.pool.dispose()  # This leaves only ours.

    with proxy.watching(slowly):
        assert all(in_parallel(lambda _: is_replay(bank.post()), 12))
    assert proxy.connections > 1

    wait_until(lambda: proxy.connections <= 1, 10)


@pytest.mark.parametrize("app_has_connected", [True, False])
def test_a_role_that_may_open_only_two_more_connections_than_the_apps_pool(
    bank, make_bank, proxy, app_has_connected
):
    size, url = 8, sa.make_url(proxy.url)
    role = f"r{url.database[-24:]}"
    if bank.engine.name == "postgresql":
        bank.sql(f"CREATE USER {role} CONNECTION LIMIT {size + 2}")
        bank.sql(f"GRANT pg_read_all_data, pg_write_all_data TO {role}")
    else:
        bank.sql(f"CREATE USER {role}@'{HOST}' WITH MAX_USER_CONNECTIONS {size + 2}")
        bank.sql(f"GRANT ALL ON {url.database}.* TO {role}@'{HOST}'")
    limited = make_bank(
        SQLALCHEMY_DATABASE_URI=url.set(username=role),
        SQLALCHEMY_ENGINE_OPTIONS={"pool_size": size, "max_overflow": 0},
        create_tables=False,
    )
    limited.route()(limited.pay)
    with ExitStack() as connections:
        for _ in range(size if app_has_connected else 0):
            connections.enter_context(limited.engine.connect())

    def send_some(thread):
        return [limited.post(key=f"key {thread} {number}").status_code for number in range(3)]

    with proxy.watching(slowly):
        assert in_parallel(send_some, size) == [[201] * 3] * size
    wait_until(lambda: not bank.cases())
    assert len(bank.amounts()) == 3 * size
