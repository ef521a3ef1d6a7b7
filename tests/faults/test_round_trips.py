"""What protection costs on PostgreSQL, counted on the wire and in the database."""

import uuid

import pytest
import sqlalchemy as sa

from tests.faults.app import create_app, db, idem
from tests.faults.ledger import is_replay, on
from tests.support.proxy import Proxy

pytestmark = on("postgresql", "psycopg2")

#: Past the fifth use of a statement, at which psycopg spends a round trip on preparing it.
WARM_UP = 8

# A deferred trigger runs at the commit, where it sees the setting that decides on the flush.
AUDIT_COMMITS = """
CREATE TABLE commits (transaction bigint, written text, waits_for_disk boolean);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO commits
    VALUES (txid_current(), TG_TABLE_NAME, current_setting('synchronous_commit') <> 'off');
    RETURN NULL;
END $$
"""
AUDIT_TABLE = """
CREATE CONSTRAINT TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON {}
INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION audit()
"""
TABLES_OF_EACH_FLUSHED_COMMIT = """
SELECT array_agg(DISTINCT written ORDER BY written) FROM commits WHERE waits_for_disk
GROUP BY transaction ORDER BY transaction
"""


@pytest.fixture(scope="module")
def flushed_commits(ledger):
    """Gives a function that lists the tables of each flushed commit since it was last called."""
    ledger.execute(sa.text(AUDIT_COMMITS))
    for table in db.metadata.tables:
        ledger.execute(sa.text(AUDIT_TABLE.format(table)))

    def take():
        commits = ledger.execute(sa.text(TABLES_OF_EACH_FLUSHED_COMMIT))
        ledger.execute(sa.text("DELETE FROM commits"))
        return commits

    return take


@pytest.fixture
def proxy(ledger):
    with Proxy(ledger.url) as proxy:
        yield proxy


@pytest.fixture
def post(ledger, proxy):
    app = create_app(**ledger.config(SQLALCHEMY_DATABASE_URI=proxy.url))
    account = ledger.open_account()

    def post(view, key=None):
        headers = {"Idempotency-Key": key or str(uuid.uuid4())}
        response = app.test_client().post(f"/{view}/{account}", headers=headers)
        assert response.status_code == 201
        return response

    yield post
    idem.close(app)
    with app.app_context():
        db.engine.dispose()


@pytest.fixture
def round_trips(post, proxy):
    def measure(view, key=None):
        for _ in range(WARM_UP):
            post(view, key)
        with proxy.recording() as statements:
            post(view, key)
        return statements

    return measure


@pytest.mark.parametrize("view", ["plain", "read_after_commit"])
def test_first_request_adds_at_most_two_round_trips_and_no_savepoint(round_trips, view):
    unprotected, protected = round_trips(f"unprotected_{view}"), round_trips(view)

    assert len(unprotected) >= 4
    assert len(protected) <= len(unprotected) + 2, protected
    assert [sql for sql in protected if "SAVEPOINT" in sql] == []


def test_replay_is_one_statement(post, round_trips):
    key = str(uuid.uuid4())

    (statement,) = round_trips("plain", key)

    assert ";" not in statement
    assert is_replay(post("plain", key))


def test_only_the_views_own_commit_waits_for_the_disk(post, flushed_commits):
    flushed_commits()

    post("plain")

    assert flushed_commits() == [["account", "entry", "idempotency_records"]]


def test_unknown_outcome_is_on_disk_before_the_view_writes(post, flushed_commits):
    flushed_commits()

    post("not_atomic")

    assert flushed_commits()[:2] == [["idempotency_records"], ["account", "entry"]]


def test_synchronous_commit_stays_on_in_every_session(post):
    sessions = set()

    def collect(session, *_):
        sessions.add(session)

    sa.event.listen(sa.Pool, "checkout", collect)
    try:
        post("plain")
    finally:
        sa.event.remove(sa.Pool, "checkout", collect)

    assert len(sessions) >= 2  # The view's and the reservation's.
    for session in sessions:
        with session.cursor() as cursor:
            cursor.execute("SHOW synchronous_commit")
            assert cursor.fetchone() == ("on",)
