"""A process that has one app for each tenant's PostgreSQL database."""

import json
from collections import Counter
from contextlib import suppress
from weakref import WeakSet

import pytest
import requests
import sqlalchemy as sa

from flask_idem.database import database
from flask_idem.jobs.worker import BackgroundWorker
from flask_idem.lifecycle import runtime
from tests.faults.tenant_apps import Entry, create_app, db, idem, ship
from tests.support.bank import is_replay
from tests.support.servers import Gunicorn, wait_until


class Tenant:
    """A database with its tables, and an app for it in the test's own process."""

    def __init__(self, name, server, kills):
        self.name, self.database = name, server.create_database()
        self.url = server.url(self.database)
        self.app = create_app(name, self.url, kills, IDEMPOTENCY_POLL_SECONDS=0.1)
        self.observer = sa.create_engine(self.url, connect_args={"application_name": "observer"})
        db.metadata.create_all(self.observer)
        with self.app.app_context():
            self.engine = db.engine
        self.pooled = set()
        sa.event.listen(self.engine, "engine_connect", self._note_pooled)

    def _note_pooled(self, connection):
        self.pooled.add(connection.connection.dbapi_connection.info.backend_pid)

    @property
    def store(self):
        return runtime.runtime_of(self.app).store

    def close(self):
        idem.close(self.app)
        self.engine.dispose()
        self.observer.dispose()

    def rows(self, query):
        with self.observer.connect() as connection:
            return [tuple(row) for row in connection.execute(query)]

    def entries(self):
        return sorted(self.rows(sa.select(Entry.tenant, Entry.name, Entry.kind)))

    def has_no_tasks(self):
        return not self.rows(sa.text("SELECT 1 FROM idempotency_tasks"))

    def own_connections(self):
        """Return the server's ids for flask_idem's connections, which the app's pool lacks."""
        query = (
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
            " AND backend_type = 'client backend' AND application_name = ''"
        )
        return {pid for (pid,) in self.rows(sa.text(query))} - self.pooled

    def serve_a_request(self, name):
        headers = {"Idempotency-Key": name}
        with self.app.test_client().post("/orders", headers=headers, json={"name": name}) as answer:
            assert answer.status_code == 201


@pytest.fixture
def make_tenants(postgresql, tmp_path):
    tenants = []

    def make(*names):
        tenants.extend(Tenant(name, postgresql, tmp_path) for name in names)
        return tenants[-len(names) :]

    yield make
    for tenant in tenants:
        tenant.close()
        postgresql.execute(f"DROP DATABASE {tenant.database} WITH (FORCE)")


def send(server, method, path, **options):
    """Return a final answer, or None if the worker has died or asks for a retry."""
    broken_off = requests.ConnectionError, requests.exceptions.ChunkedEncodingError
    with requests.Session() as session, suppress(*broken_off):
        session.trust_env = False
        response = session.request(method, server.url + path, timeout=30, **options)
        return None if "Retry-After" in response.headers else [response]
    return None


def order(server, tenant, name):
    """Send an order, whose name is its key, until the answer is final."""
    options = {"headers": {"Idempotency-Key": name}, "json": {"name": name}}
    (response,) = wait_until(lambda: send(server, "POST", f"/{tenant.name}/orders", **options))
    assert (response.status_code, response.json()) == (201, {"tenant": tenant.name})
    return response


def test_each_order_and_task_takes_effect_once_in_its_own_tenant(make_tenants, tmp_path):
    tenants = north, south = make_tenants("north", "south")
    env = {"TENANTS": json.dumps({t.name: t.url for t in tenants}), "KILLS": str(tmp_path)}
    kills = [tmp_path / "north.second.task", tmp_path / "south.third.request"]
    for kill in kills:
        kill.touch()

    def is_drained():
        # A new worker runs a tenant's tasks only once it has served that tenant.
        for tenant in tenants:
            send(server, "GET", f"/{tenant.name}/health")
        return all(tenant.has_no_tasks() for tenant in tenants)

    app = "tests.faults.tenant_apps:create_dispatcher()"
    with Gunicorn(app, env=env, workers=1, threads=2, preload=True) as server:
        replays = [is_replay(order(server, t, "first")) for t in (north, south, north, south)]
        assert replays == [False, False, True, True]

        for tenant in (south, north):
            order(server, tenant, "second")
        wait_until(lambda: not kills[0].exists())
        for tenant in tenants:
            order(server, tenant, "third")
        wait_until(is_drained)
        assert all(
            is_replay(order(server, t, name)) for t in tenants for name in ("second", "third")
        )

    assert not any(kill.exists() for kill in kills)
    for tenant in tenants:
        assert tenant.entries() == [
            (tenant.name, name, kind)
            for name in ("first", "second", "third")
            for kind in ("order", "shipment")
        ]
        with tenant.app.app_context():
            assert idem.cases() == []


def test_idle_tenants_keep_no_connection_until_they_are_used(make_tenants, monkeypatch):
    monkeypatch.setattr(database, "_idle", WeakSet())
    monkeypatch.setattr(database, "_MOST_IDLE", 2)
    monkeypatch.setattr(database, "_IDLE_SECONDS", 3600)
    monkeypatch.setattr(runtime, "_POOL_CHECK_SECONDS", 0.05)
    polls, drain = Counter(), BackgroundWorker.drain

    def counted_drain(worker):
        endings = drain(worker)
        polls[worker.queue.database] += 1
        return endings

    monkeypatch.setattr(BackgroundWorker, "drain", counted_drain)

    def start(*names):
        """Return tenants that have served a request, and have been idle ever since."""
        tenants = make_tenants(*names)
        for tenant in tenants:
            tenant.serve_a_request("first")
        for tenant in tenants:
            wait_until(tenant.has_no_tasks)
            tenant.store.database.used_at -= 7200
        return tenants

    def keeps_a_connection(tenant):
        """Tell whether a connection of ours outlasts two polls."""
        before, its_database = tenant.own_connections(), tenant.store.database
        polls[its_database] = 0
        wait_until(lambda: polls[its_database] > 2)
        return bool(before & tenant.own_connections())

    tenants = start("a", "b")
    assert all(map(keeps_a_connection, tenants))

    tenants += start("c", "d", "e", "f")
    wait_until(lambda: not any(tenant.own_connections() for tenant in tenants))
    waiting, visited, *others = tenants
    assert not keeps_a_connection(visited)

    # Another app stands for another process, whose commit wakes no worker here.
    elsewhere = create_app(waiting.name, waiting.url, "", IDEMPOTENCY_POLL_SECONDS=0)
    with elsewhere.app_context():
        ship.defer(waiting.name, "late")
        db.session.commit()
        idem.close(elsewhere)
        db.engine.dispose()
    wait_until(waiting.has_no_tasks)
    assert waiting.entries().count((waiting.name, "late", "shipment")) == 1

    visited.serve_a_request("second")
    wait_until(lambda: keeps_a_connection(visited))
    wait_until(lambda: not any(tenant.own_connections() for tenant in others))
