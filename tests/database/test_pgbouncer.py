"""PgBouncer in transaction mode, with no more sessions than the app has threads."""

import threading
import time
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from flask import request

from tests.support.bank import (
    IN_PROGRESS,
    UNAVAILABLE,
    UNKNOWN,
    Gate,
    in_parallel,
    is_replay,
    problem,
)
from tests.support.clusters import PgBouncer
from tests.support.proxy import Proxy

pytestmark = pytest.mark.databases("postgresql")
on_every_driver = pytest.mark.databases("postgresql", "psycopg2", "pg8000")

SESSIONS = 3


@pytest.fixture(scope="module")
def pgbouncer(postgresql):
    if not PgBouncer.installed():
        pytest.skip("PgBouncer is not installed")
    with PgBouncer(postgresql, pool_size=SESSIONS) as server:
        yield server


@pytest.fixture
def bank(make_bank, database_url, pgbouncer):
    return make_bank(SQLALCHEMY_DATABASE_URI=sa.make_url(database_url).set(port=pgbouncer.port))


def hold_every_session(bank, query="count"):
    """Gives a function that reads, and returns once each of the pooler's sessions is held so."""
    barrier = threading.Barrier(SESSIONS, timeout=20)

    def read():
        getattr(bank.Payment.query, query)()
        if "Together" in request.headers:
            barrier.wait()

    return read


def post_together(bank):
    answers = in_parallel(lambda n: bank.post(key=str(n), headers=[("Together", "1")]), SESSIONS)
    return [(answer.status_code, is_replay(answer)) for answer in answers]


@on_every_driver
@pytest.mark.parametrize("atomic", [None, True])
def test_requests_whose_authentication_holds_every_session(bank, atomic):
    bank.app.before_request(hold_every_session(bank))
    bank.route(atomic=atomic)(bank.pay)

    assert post_together(bank) == [(201, False)] * SESSIONS
    assert post_together(bank) == [(201, True)] * SESSIONS
    assert (bank.amounts(), bank.cases()) == ([5] * SESSIONS, [])


@pytest.mark.parametrize(("status", "query"), [(201, "count"), (201, "first"), (400, "count")])
def test_views_that_end_holding_every_session(bank, caplog, status, query):
    read = hold_every_session(bank, query)
    bank.route()(lambda: (status == 201 and bank.pay(), read(), ("", status))[-1])

    assert post_together(bank) == [(status, False)] * SESSIONS
    assert [is_replay(bank.post(key=str(n))) for n in range(SESSIONS)] == [status == 201] * SESSIONS
    assert caplog.text == ""


def test_a_reservation_in_the_requests_transaction_is_no_write_of_the_views(bank):
    bank.app.before_request(hold_every_session(bank))
    bank.route()(lambda: bank.Payment.query.count() or bank.session.commit() or ("", 500))

    assert post_together(bank) == post_together(bank) == [(500, False)] * SESSIONS
    assert (bank.runs, bank.cases()) == (2 * SESSIONS, [])


def test_a_reservation_in_the_requests_transaction_leaves_its_commit_durable(bank):
    bank.app.before_request(hold_every_session(bank))
    settings = []
    bank.route()(
        lambda: settings.append(bank.run("SHOW synchronous_commit").scalar()) or bank.pay()
    )

    post_together(bank)

    assert settings == ["on"] * SESSIONS


def test_a_duplicate_neither_runs_beside_such_a_reservation_nor_waits_for_it(bank):
    gate = Gate()
    bank.app.before_request(hold_every_session(bank))
    bank.route()(bank.pay)
    bank.route("/slow")(lambda: gate.wait() or bank.pay())
    post_together(bank)  # For a while now, nobody asks for a second session.

    with gate.holding(lambda: bank.post("/slow")):
        assert problem(bank.post("/slow")) == IN_PROGRESS


def test_such_a_reservation_is_renewed_at_its_commit_and_no_sooner(
    make_bank, database_url, pgbouncer, postgresql
):
    url, gate = sa.make_url(database_url).set(port=pgbouncer.port), Gate()
    bank = make_bank(SQLALCHEMY_DATABASE_URI=url, IDEMPOTENCY_LEASE_SECONDS=0.8)
    bank.app.before_request(hold_every_session(bank))
    bank.route()(lambda: ("Together" not in request.headers and gate.wait()) or bank.pay())
    post_together(bank)

    with gate.holding(bank.post) as slow:
        time.sleep(1)  # Time for two renewals, and for the lease to end.
        resumed = time.time()
        assert postgresql.execute("SELECT pid FROM pg_locks WHERE NOT granted") == []
    assert slow.result().status_code == 201
    assert bank.sql("SELECT max(expires_at) FROM idempotency_reservations")[0][0] > resumed * 1000


@pytest.mark.parametrize(
    ("let_go", "atomic"), [("rollback", None), ("close", None), ("close", False)]
)
def test_a_view_that_lets_its_transaction_go_keeps_such_a_reservation(bank, let_go, atomic):
    gate = Gate()
    bank.app.before_request(hold_every_session(bank))

    bank.route()(bank.pay)
    bank.route("/slow", atomic=atomic)(
        lambda: getattr(bank.session, let_go)() or gate.wait() or bank.pay()
    )

    post_together(bank)
    with gate.holding(lambda: bank.post("/slow")) as slow:
        assert problem(bank.post("/slow")) == IN_PROGRESS
    assert slow.result().status_code == 201


@pytest.mark.parametrize("commit", [True, False])
def test_a_session_that_dies_before_such_a_renewal_is_a_503(bank, postgresql, commit):
    bank.app.before_request(hold_every_session(bank))
    bank.route()(bank.pay)

    @bank.route("/doomed", commit=commit)
    def view():
        bank.add()
        bank.session.flush()
        session_id = bank.run("SELECT pg_backend_pid()").scalar()
        postgresql.execute(f"SELECT pg_terminate_backend({session_id}, 5000)")
        commit or bank.session.commit()
        return "", 201

    post_together(bank)
    assert problem(bank.post("/doomed")) == UNAVAILABLE


def test_a_read_only_transaction_that_holds_the_last_session_is_told_to_retry(bank):
    read = hold_every_session(bank)
    bank.app.before_request(lambda: bank.run("SET TRANSACTION READ ONLY") and read())
    bank.route()(lambda: bank.session.rollback() or bank.pay())
    assert (503, False) in (answers := post_together(bank))
    assert {status for status, _ in answers} <= {201, 503}


@on_every_driver
def test_many_more_threads_than_sessions(bank):
    @bank.route()
    def view():  # No statement of the app's repeats, so psycopg prepares none of them.
        bank.run(f"INSERT INTO payment (amount) VALUES (5) -- {request.headers['Idempotency-Key']}")
        bank.session.commit()
        return "", 201

    def pay_and_retry(number):
        return [is_replay(bank.post(key=f"{number}-{n // 2}")) for n in range(6)]

    assert in_parallel(pay_and_retry, 4 * SESSIONS) == [[False, True] * 3] * 4 * SESSIONS
    assert len(bank.amounts()) == 12 * SESSIONS


@on_every_driver
def test_nothing_of_ours_is_prepared_or_set_in_a_session(bank, database_url):
    later = bank.task(lambda: None, name="later")

    @bank.route()
    def view():
        # The app's own statements never repeat, so psycopg prepares none of them.
        bank.run(f"INSERT INTO payment (amount) VALUES ({bank.runs})")
        bank.idem.once("award", bank.runs, lambda: 1)
        later.defer()
        bank.session.commit()
        return "", 201

    for number in range(20):
        assert bank.post(key=str(number // 2)).status_code == 201

    left_behind = sa.text(
        "SELECT statement FROM pg_prepared_statements WHERE statement LIKE '%idem%'"
        " UNION SELECT name FROM pg_settings WHERE source = 'session' AND name ~ 'commit|timeout'"
    )
    connections = [bank.engine.connect() for _ in range(SESSIONS)]
    assert [connection.scalars(left_behind).all() for connection in connections] == [[]] * SESSIONS
    for connection in connections:
        connection.close()


@pytest.fixture
def lose_the_commits_answer(make_bank, postgresql, database_url):
    """Gives an app whose pooler never hears how its first commit ended, which is that it did."""

    is_cut = threading.Event()

    def cut(moment, sql):
        is_views_commit = bank.runs and sql.upper().endswith("COMMIT")
        if moment == "after" and is_views_commit and not is_cut.is_set():
            is_cut.set()
            raise ConnectionError

    with Proxy(database_url) as proxy:
        beyond = SimpleNamespace(port=sa.make_url(proxy.url).port, superuser=postgresql.superuser)
        with PgBouncer(beyond, pool_size=SESSIONS) as pooler:
            url = sa.make_url(database_url).set(port=pooler.port)
            bank = make_bank(SQLALCHEMY_DATABASE_URI=url, TESTING=False)
            with proxy.watching(cut):
                yield bank


@on_every_driver
def test_the_poolers_error_at_a_commit_is_no_proof_that_it_failed(lose_the_commits_answer):
    bank = lose_the_commits_answer
    bank.route()(bank.pay)
    assert (bank.post().status_code, problem(bank.post())) == (500, UNKNOWN)
    assert bank.amounts() == [5]


@on_every_driver
def test_a_held_commit_that_the_pooler_calls_failed_is_replayed(lose_the_commits_answer):
    bank = lose_the_commits_answer
    bank.route(atomic=True)(bank.pay)
    assert problem(bank.post()) == UNAVAILABLE
    assert (is_replay(bank.post()), bank.amounts()) == (True, [5])


def test_a_commit_that_is_wrongly_taken_for_failed_keeps_its_key(
    lose_the_commits_answer, monkeypatch
):
    """As would happen with a proxy whose error codes we do not know."""
    monkeypatch.setattr("flask_idem.database.dialects.PostgreSQL.proves_rollback", lambda *_: True)
    bank = lose_the_commits_answer
    bank.route()(bank.pay)
    assert bank.post().status_code >= 500
    assert (problem(bank.post()), bank.amounts()) == (UNKNOWN, [5])
