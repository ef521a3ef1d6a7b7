"""What protection costs on PostgreSQL, counted on the wire and in the database."""

import uuid

import pytest
import sqlalchemy as sa

from tests.faults.app import create_app, db, idem
from tests.faults.ledger import close_app, in_both_modes, is_replay, on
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

    def post(route, key=None):
        headers = {"Idempotency-Key": key or str(uuid.uuid4())}
        response = app.test_client().post(f"/{route}/{account}", headers=headers, buffered=True)
        assert response.status_code == 201
        return response

    yield post
    close_app(app)


@pytest.fixture
def round_trips(post, proxy):
    def measure(route, key=None):
        for _ in range(WARM_UP):
            post(route, key)
        with proxy.recording() as statements:
            post(route, key)
        return statements

    return measure


@pytest.mark.parametrize(
    ("mode", "view", "unprotected_view", "most"),
    [
        ("default", "plain", "plain", 3),
        ("default", "read_after_commit", "read_after_commit", 3),
        ("atomic", "plain", "plain", 2),
        ("atomic", "read_after_commit", "read_after_commit", 2),
        ("commit", "no_commit", "plain", 2),
        ("default", "later_hook", "later_hook", 2),
    ],
)
def test_round_trips_that_a_first_request_adds(
    round_trips, backend, mode, view, unprotected_view, most
):
    most -= backend == "postgresql"  # psycopg 3 sends the record with the COMMIT.
    unprotected = round_trips(f"unprotected/{unprotected_view}")
    protected = round_trips(f"{mode}/{view}")

    assert len(unprotected) >= 4
    assert len(protected) <= len(unprotected) + most, protected
    assert [sql for sql in protected if "SAVEPOINT" in sql] == []


@in_both_modes
def test_replay_is_one_statement(post, round_trips, mode):
    key = str(uuid.uuid4())

    (statement,) = round_trips(f"{mode}/plain", key)

    assert ";" not in statement
    assert is_replay(post(f"{mode}/plain", key))


@in_both_modes
@pytest.mark.parametrize("view", ["plain", "read_after_commit"])
def test_only_the_views_own_commit_waits_for_the_disk(post, flushed_commits, mode, view):
    flushed_commits()

    post(f"{mode}/{view}")

    assert flushed_commits() == [["account", "entry", "idempotency_records"]]


def test_response_of_a_view_that_wrote_nothing_waits_for_the_disk(post, flushed_commits):
    flushed_commits()

    post("default/upload")

    assert flushed_commits() == [["idempotency_records"]]


@in_both_modes
def test_response_after_steps_waits_for_the_disk(post, flushed_commits, mode):
    """Were it lost, a retry would resume, and run the rest of the view again."""
    flushed_commits()

    post(f"{mode}/only_a_step")

    assert flushed_commits()[1:] == [["idempotency_records"]]


def test_unknown_outcome_is_on_disk_before_the_view_writes(post, flushed_commits):
    flushed_commits()

    post("at_most_once/plain")

    assert flushed_commits()[:2] == [["idempotency_records"], ["account", "entry"]]


@in_both_modes
def test_binding_is_on_disk_before_a_derived_key_is_returned(
    post, flushed_commits, monkeypatch, mode
):
    on_disk_by_then = []

    def call_provider(name, line):
        if name.endswith(".charge"):
            on_disk_by_then.extend(flushed_commits())

    monkeypatch.setattr("tests.faults.app.note", call_provider)
    flushed_commits()

    post(f"{mode}/provider")

    assert on_disk_by_then == [["idempotency_records"]]


def test_synchronous_commit_stays_on_in_every_session(post):
    sessions = set()

    def collect(session, *_):
        sessions.add(session)

    sa.event.listen(sa.Pool, "checkout", collect)
    try:
        post("default/plain")
    finally:
        sa.event.remove(sa.Pool, "checkout", collect)

    assert len(sessions) >= 2  # The view's and the reservation's.
    for session in sessions:
        with session.cursor() as cursor:
            cursor.execute("SHOW synchronous_commit")
            assert cursor.fetchone() == ("on",)


def test_a_domain_key_that_is_known_is_one_statement_and_a_new_one_takes_no_savepoint(
    ledger, proxy
):
    app = create_app(**ledger.config(SQLALCHEMY_DATABASE_URI=proxy.url))

    def round_trips_of_once(key):
        with app.app_context(), proxy.recording() as statements:
            idem.once("award", key, lambda: 5)
            db.session.commit()
        return statements

    keys = [uuid.uuid4() for _ in range(WARM_UP)]
    *_, new, known = map(round_trips_of_once, [*keys, keys[0]])
    close_app(app)

    assert [sql.split()[0] for sql in new] == ["SELECT", "BEGIN", "INSERT", "INSERT", "COMMIT"]
    assert len(known) == 1
