"""With the synchronous standby gone, only a commit that has to be durable waits for it."""

import pytest

from tests.support.bank import Bank, Gate
from tests.support.databases import PostgreSQL
from tests.support.processes import wait_until

WAITING = "SELECT query FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture(scope="module")
def primary():
    """Its standby never comes. Only a connection that asks to does wait for it."""
    if not PostgreSQL.installed():
        pytest.skip("PostgreSQL is not installed")
    settings = {"synchronous_standby_names": "standby", "synchronous_commit": "local"}
    with PostgreSQL(settings=settings) as server:
        yield server


@pytest.fixture(params=["psycopg", "psycopg2"])
def url(primary, request):
    name = primary.create_database()
    yield primary.url(name, request.param)
    primary.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def onlooker(url):
    """Creates the tables and changes them, and does not wait for the standby."""
    bank = Bank(url)
    yield bank
    bank.close()


@pytest.fixture
def bank(url, onlooker):
    options = {"connect_args": {"options": "-c synchronous_commit=on"}}
    bank = Bank(url, SQLALCHEMY_ENGINE_OPTIONS=options, IDEMPOTENCY_LEASE_SECONDS=1.5)
    yield bank
    bank.close()


def test_a_release_does_not_wait(bank, primary):
    bank.route()(lambda: ("", 400))
    assert [bank.post().status_code for _ in range(3)] == [400] * 3
    assert (bank.runs, bank.count("reservations"), primary.execute(WAITING)) == (3, 0, [])


def test_a_renewal_does_not_wait(bank, onlooker, primary):
    gate = Gate()
    bank.route()(lambda: gate.wait() or ("", 400))

    def wait_for_a_renewal():
        query = "SELECT expires_at FROM idempotency_reservations"
        before = bank.sql(query)
        wait_until(lambda: bank.sql(query) > before, 10)

    with gate.holding(bank.post):
        wait_for_a_renewal()
        onlooker.sql("DELETE FROM idempotency_reservations")  # The next renewal puts it back.
        wait_until(lambda: bank.count("reservations"), 10)
        wait_for_a_renewal()
    assert primary.execute(WAITING) == []


def test_taking_over_a_lapsed_reservation_does_not_wait(bank, onlooker, primary):
    onlooker.route()(lambda: gate.wait() or ("", 400))
    bank.route()(lambda: ("", 400))
    gate = Gate()
    with gate.holding(onlooker.post):
        onlooker.lapse_reservations()
        assert bank.post().status_code == 400
    assert primary.execute(WAITING) == []


def test_the_sweep_does_not_wait(bank, onlooker, primary):
    onlooker.add_expired_records(3)
    assert bank.cli("sweep").exit_code == 0
    assert (bank.count("records"), primary.execute(WAITING)) == (0, [])
