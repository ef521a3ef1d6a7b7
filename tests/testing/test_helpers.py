"""`flask_idem.testing`, used as an app's own tests would use it: under pytest-flask."""

import asyncio
import fcntl
import io
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import wraps

import flask
import pytest
import sqlalchemy as sa

from flask_idem import attempt, idempotent, policies
from flask_idem.testing import check_endpoint, expire_keys
from flask_idem.testing.send import Timing
from tests.support.bank import BODY, EVERYWHERE, SERVERS, is_replay
from tests.testing.test_rollback_fixtures import engines_replaced, session_replaced

pytestmark = [pytest.mark.any_session, pytest.mark.databases("sqlite")]


@pytest.fixture
def app(bank):
    return bank.app


def check(client, path="/pay", **options):
    return check_endpoint(client, path, json=BODY, headers={"Caller": "ann"}, **options)


@pytest.mark.databases(*EVERYWHERE)
def test_a_sound_endpoint(bank, client):
    bank.route(policy=policies.OPERATOR)(bank.pay)
    bank.route("/held", policy=policies.WALLET, atomic=True)(bank.pay)
    bank.route("/ours", commit=True)(lambda: bank.add() and {})
    bank.add(1)
    report = check(client)
    assert "wrote to: payment" in str(report)
    assert Timing.BEFORE_RESPONSE in str(report)
    assert report.response.status_code == 201
    for path in ("/held", "/ours"):
        assert Timing.WITH_RESPONSE in str(check(client, path))
    assert (bank.amounts(), bank.runs, bank.cases()) == ([1, 5, 5, 5], 6, [])


@pytest.mark.parametrize("testing", [True, False])
def test_the_failure_comes_before_any_commit_and_leaves_no_case(bank, app, testing):
    app.testing = testing

    def pay_later():
        flask.after_this_request(lambda response: bank.session.commit() or response)
        return bank.add() and {}

    def hide_the_failure():
        try:
            return bank.pay()
        except Exception:
            bank.session.rollback()
            return {}

    views = {
        "/twice": lambda: bank.pay() and bank.pay(),
        "/later": pay_later,
        "/hidden": hide_the_failure,
        "/elsewhere": lambda: insert(bank) or {},
        "/nothing": dict,
    }
    for path, view in views.items():
        bank.route(path)(view)
    for path in views:
        assert "No write was seen to outlive" in str(check(app.test_client(), path))
    assert (bank.amounts(), bank.runs, bank.cases()) == ([5, 5, 5, 5, 1], 10, [])


@pytest.mark.databases("memory", "postgresql")
@pytest.mark.parametrize("recipe", [engines_replaced, session_replaced])
def test_inside_a_transaction_that_is_rolled_back(bank, recipe, monkeypatch):
    bank.route()(bank.pay)
    bank.route("/held", atomic=True)(holding(threading.Lock(), bank.pay))
    bank.route("/ours", commit=True)(lambda: bank.add() and (bank.session.flush() or {}))
    client = bank.app.test_client()
    with bank.engine.connect() as connection, connection.begin() as transaction:
        connection.execute(sa.insert(bank.Payment).values(amount=1))
        recipe(bank, connection, monkeypatch)
        assert Timing.BEFORE_RESPONSE in str(check(client))
        assert Timing.NOT_KNOWN in str(check(client, "/ours"))
        with pytest.raises(AssertionError, match="released a threading lock"):
            check(client, "/held")
        assert sorted(connection.scalars(sa.select(bank.Payment.amount))) == [1, 5, 5, 5]
        transaction.rollback()
    assert (bank.amounts(), bank.count("records")) == ([], 0)


def test_a_form_that_logs_its_visitor_in(bank, app, client):
    app.secret_key = "secret"

    def sign_up():
        flask.session["user"] = flask.g.user = bank.pay()[0]["id"]
        return flask.redirect("/")

    def who():
        return flask.g.get("user") or flask.session.get("user", "guest")

    bank.route("/form", policy=policies.FORM)(sign_up)
    bank.route(scope=who)(sign_up)
    assert "A duplicate was replayed" in str(check(client))
    assert "a new operation" in str(check_endpoint(client, "/form", data={"name": "ann"}))
    assert bank.amounts() == [5, 5]


def test_uploads_queries_and_a_changed_request_of_ones_own(bank, client):
    bank.route()(bank.pay)
    upload = {"data": {"file": (io.BytesIO(b"text"), "a.txt")}, "query_string": {"a": 1}}
    check_endpoint(client, "/pay", headers={"Caller": "ann"}, **upload)
    check(client, changed={"json": {}, "headers": {"Caller": "ann"}})
    assert bank.amounts() == [5, 5]


def test_a_catch_all_handler_does_not_hide_a_mistake(bank, client, caplog):
    bank.app.register_error_handler(Exception, lambda _: ("", 500))
    bank.route(atomic=True)(lambda: bank.add() and {})
    with pytest.raises(AssertionError, match="uncommitted"):
        check(client)
    assert "uncommitted" in caplog.text


def test_steps_and_atomic_false_are_explained(bank, client):
    bank.route()(lambda: attempt.step("pay", bank.pay)[0])
    bank.route("/unsafe", atomic=False)(bank.pay)
    report = str(check(client))
    assert "after a step kept writes" in report
    assert Timing.IN_STEPS in report
    assert Timing.CASE_FIRST in str(check(client, "/unsafe"))


def test_an_app_that_commits_after_the_view_leaves_no_case(bank, app, client):
    app.after_request(lambda response: bank.session.commit() or response)
    bank.route()(lambda: bank.add() and {})
    assert Timing.WITH_RESPONSE in str(check(client))


def test_a_header_key_on_a_form_is_pointed_out(bank, client):
    bank.route()(bank.pay)
    form = check_endpoint(client, "/pay", data={"a": 1}, headers={"Caller": "ann"})
    assert "a browser's form cannot send" in str(form)
    assert "browser" not in str(check(client))


def insert(bank):
    bank.sql("INSERT INTO payment (amount) VALUES (1)")


def insert_in_a_thread(bank):
    thread = threading.Thread(target=insert, args=[bank])
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("mistake", "explanation"),
    [
        (insert, "would escape the request's transaction"),
        (insert_in_a_thread, "a write to payment escaped"),
        (lambda bank: bank.add() and None, "uncommitted"),
        (lambda bank: ("no such player", 404), "should succeed, but it got 404"),
    ],
)
def test_mistakes_are_explained(bank, client, mistake, explanation):
    bank.app.testing = False
    bank.route(atomic=True)(lambda: mistake(bank) or {})
    with pytest.raises(AssertionError, match=explanation):
        check(client)


def test_a_write_that_is_meant_to_repeat_can_be_ignored(bank, client):
    bank.app.after_request(lambda response: bank.pay() and response)
    bank.route()(dict)
    with pytest.raises(AssertionError, match="a replay wrote to payment"):
        check(client)
    assert check(client, ignore_tables=["payment"]).response.status_code == 200


def test_an_unprotected_endpoint(bank, client):
    bank.app.post("/pay")(lambda: bank.pay())
    with pytest.raises(AssertionError, match="no idempotency guard"):
        check(client)


@pytest.mark.databases(*EVERYWHERE)
def test_expire_keys(bank, app):
    bank.route()(bank.pay)
    bank.post()
    assert expire_keys(app) == 1
    assert bank.post().json == {"id": 2}


def test_a_route_for_both_is_sent_a_form_as_a_browser_would_send_it(bank, client):
    bank.route(policy=policies.HEADER_OR_FORM)(bank.pay)
    form = str(check_endpoint(client, "/pay", data={"a": 1}))
    assert "a new operation" in form
    assert "cannot send" not in form
    assert "with the same key was refused" in str(check(client))


# What the check can and cannot see


def replace_commit(bank, monkeypatch, fake, where):
    """Replace `commit` as a fixture would: on the app's handle, or on the session's class."""

    def commit(session=None):
        session = session or bank.session
        session.flush() if fake == "flush" else session.begin_nested().commit()

    monkeypatch.setattr(
        bank.idem.session if where == "handle" else sa.orm.Session, "commit", commit
    )


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("where", ["handle", "class"])
@pytest.mark.parametrize("fake", ["flush", "savepoint"])
@pytest.mark.parametrize("options", [{}, {"commit": True}], ids=str)
def test_a_replaced_commit_proves_nothing(bank, client, monkeypatch, fake, where, options):
    bank.route(**options)(bank.pay)
    replace_commit(bank, monkeypatch, fake, where)
    report = str(check(client))
    assert "no real commit was seen" in report
    assert "would leave no case" not in report


def test_a_request_with_no_visible_write_is_not_vouched_for(bank, client):
    bank.route()(dict)
    report = str(check(client))
    assert "no write was seen" in report
    assert "wrote nothing" not in report
    assert "crash" not in report


def test_a_failure_that_was_never_reached_is_not_claimed(bank, client):
    bank.route()(lambda: ({}, 503) if bank.runs == 1 else bank.pay())
    assert "No failure was tried" in str(check(client))


def test_a_threads_earlier_write_counts_against_a_commit_with_the_response(bank, client):
    @bank.route(commit=True)
    def view():
        if bank.runs > 1:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(flask.copy_current_request_context(lambda: insert(bank))).result()
        return bank.add() and {}

    assert Timing.BEFORE_RESPONSE in str(check(client))


def test_a_replay_must_keep_its_status(bank, app, client):
    @app.after_request
    def spoil(response):
        response.status_code = 202 if is_replay(response) else response.status_code
        return response

    bank.route()(bank.pay)
    with pytest.raises(AssertionError, match="with status 201, but it got 202"):
        check(client)


TENANCIES = {
    "row-level security": [
        "ALTER TABLE payment ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY own ON payment USING (current_setting('app.tenant', true) = 'ann')",
    ],
    "a policy that raises": [
        "ALTER TABLE payment ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY own ON payment USING (current_setting('app.tenant')::text::int = 1)",
    ],
    "a schema": ["CREATE TABLE ann.payment (LIKE payment INCLUDING ALL)"],
    "only a schema": ["ALTER TABLE payment SET SCHEMA ann"],
}


@pytest.fixture(params=TENANCIES)
def tenants_bank(request, bank, make_bank, database_url):
    """An app whose role sees a tenant's payments only while it serves that tenant's request."""
    role = f"{sa.make_url(database_url).database}_app"
    for statement in (
        "CREATE SCHEMA ann",
        *TENANCIES[request.param],
        "SET LOCAL search_path = public, ann; CREATE FUNCTION bill() RETURNS void"
        " AS 'INSERT INTO payment (amount) VALUES (1)' LANGUAGE sql",
        f"CREATE ROLE {role}",
        f"GRANT ALL ON SCHEMA ann, public TO {role}",
        f"GRANT ALL ON ALL TABLES IN SCHEMA ann, public TO {role}",
        f"GRANT ALL ON ALL SEQUENCES IN SCHEMA ann, public TO {role}",
    ):
        bank.sql(statement)
    options = {"connect_args": {"options": f"-c role={role}"}}
    bank = make_bank(create_tables=False, SQLALCHEMY_ENGINE_OPTIONS=options)
    tenant = "1" if request.param == "a policy that raises" else "ann"

    @sa.event.listens_for(bank.engine, "begin")
    def choose_the_tenant(connection):
        if flask.has_request_context():
            connection.connection.dbapi_connection.cursor().execute(
                f"SET LOCAL app.tenant = '{tenant}'; SET LOCAL search_path = ann, public"
            )

    return bank


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("way", ["model", "function"])
def test_a_hook_that_bills_a_tenant_on_each_retry(tenants_bank, way):
    bank, billed = tenants_bank, []

    @bank.app.after_request
    def bill(response):
        if billed and response.status_code == 201:
            bank.add(1) if way == "model" else bank.run("SELECT bill()")
            bank.session.commit()
        return response

    bank.route()(bank.pay)
    report = str(check(bank.app.test_client()))
    billed.append(True)
    with pytest.raises(AssertionError, match="a replay wrote to payment"):
        check(bank.app.test_client())
    assert "wrote to: payment" in report
    check(bank.app.test_client(), ignore_tables=["payment"])


@pytest.mark.databases("postgresql")
def test_a_tenants_write_that_outlives_a_failure(tenants_bank):
    bank = tenants_bank
    bank.app.before_request(lambda: None if bank.runs else insert(bank))
    bank.route()(bank.pay)
    with pytest.raises(AssertionError, match="a write to payment escaped"):
        check(bank.app.test_client())


def insert_by_a_raw_cursor(bank):
    with closing(bank.engine.raw_connection()) as raw:
        raw.cursor().execute("INSERT INTO payment (amount) VALUES (1)")
        raw.commit()


@pytest.mark.parametrize("write", [insert_in_a_thread, insert_by_a_raw_cursor])
def test_reading_the_tables_shows_what_no_statement_does(bank, client, write):
    bank.app.after_request(lambda response: (is_replay(response) and write(bank)) or response)
    bank.route()(bank.pay)
    with pytest.raises(AssertionError, match="a replay wrote to payment"):
        check(client)


# Locks under atomic=True


def holding(lock, function):
    def run():
        with lock:
            return function()

    return run


class RemoteLock:
    """Like a Redis lock, it is made for each use and keeps its state elsewhere."""

    def __init__(self, server):
        self._server = server

    def acquire(self):
        self._server.add("key")

    def release(self, *_):
        self._server.discard("key")

    def locked(self):
        return "key" in self._server

    __enter__, __exit__ = acquire, release


@contextmanager
def file_lock():
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield
        fcntl.flock(file, fcntl.LOCK_UN)


LOCKS = {
    "Lock": (lambda shared: shared.setdefault("lock", threading.Lock()), "a threading lock"),
    "RLock": (lambda shared: shared.setdefault("lock", threading.RLock()), "a threading lock"),
    "Condition": (lambda shared: shared.setdefault("c", threading.Condition()), "a threading lock"),
    "remote": (lambda shared: RemoteLock(shared.setdefault("keys", set())), "test_helpers lock"),
    "file": (lambda _: file_lock(), "a file lock"),
}


@pytest.mark.parametrize("name", LOCKS)
def test_a_lock_that_ends_before_the_real_commit(bank, client, name):
    (lock_of, words), shared = LOCKS[name], {}

    def locked(function):
        return lambda: holding(lock_of(shared), function)()

    bank.route()(locked(bank.pay))
    bank.route("/held", atomic=True)(locked(bank.pay))
    bank.route("/step", atomic=True)(locked(lambda: attempt.step("pay", bank.pay)[0]))
    bank.route("/apart", atomic=True)(lambda: [locked(dict)(), bank.pay()[0], locked(dict)()])
    assert Timing.BEFORE_RESPONSE in str(check(client))
    with pytest.raises(AssertionError, match=f"{words} after its commit"):
        check(client, "/held")
    assert Timing.IN_STEPS in str(check(client, "/step"))
    assert Timing.WITH_RESPONSE in str(check(client, "/apart"))


@pytest.mark.databases(*SERVERS)
def test_an_advisory_lock(bank, client, database):
    unlock = "RELEASE_LOCK('a')" if database == "mariadb" else "pg_advisory_unlock(1)"
    bank.route(atomic=True)(lambda: (bank.pay(), bank.run(f"SELECT {unlock}"))[0])
    with pytest.raises(AssertionError, match="released an advisory lock"):
        check(client)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_decorators_lock_counts(bank, app, client, is_async):
    lock = threading.Lock()

    async def pay():
        answer = bank.pay()
        await asyncio.sleep(0)
        return answer

    view = idempotent(atomic=True)(pay if is_async else lambda: bank.pay())
    app.post("/pay", endpoint="pay")(view)
    app.post("/locked", endpoint="locked")(wraps(view)(holding(lock, app.ensure_sync(view))))
    assert Timing.WITH_RESPONSE in str(check(client))
    with pytest.raises(AssertionError, match="released a threading lock"):
        check(client, "/locked")


@pytest.mark.databases(*EVERYWHERE)
def test_no_false_alarm_from_threads_or_a_lock_that_lasts_until_teardown(bank, app):
    lock = threading.Lock()
    app.before_request(lambda: lock.acquire() and None)
    app.teardown_request(lambda _: lock.locked() and lock.release())

    @bank.route(atomic=True)
    def view():
        jobs = queue.Queue()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(jobs.get)
            try:
                return bank.pay()
            finally:
                jobs.put("paid")

    assert Timing.WITH_RESPONSE in str(check(app.test_client()))
