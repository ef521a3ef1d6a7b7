"""`flask_idem.testing`, used as an app's own tests would use it: under pytest-flask."""

import asyncio
import fcntl
import io
import logging
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import wraps
from logging.handlers import QueueHandler
from unittest.mock import Mock

import flask
import pytest
import sqlalchemy as sa

from flask_idem import attempt, idempotent, policies
from flask_idem.testing import check_endpoint, expire_keys
from tests.library.test_enclosed import engines_replaced, session_replaced
from tests.support.bank import BODY, EVERYWHERE, SERVERS

pytestmark = pytest.mark.databases("sqlite")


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
    assert "atomic=True fits" in str(report)
    assert report.response.status_code == 201
    for path in ("/held", "/ours"):
        assert "Its mode fits" in str(check(client, path))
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
        assert "left no write behind" in str(check(app.test_client(), path))
    assert (bank.amounts(), bank.runs, bank.cases()) == ([5, 5, 5, 5, 1], 10, [])


@pytest.mark.databases("memory", "postgresql")
@pytest.mark.parametrize("recipe", [engines_replaced, session_replaced])
def test_inside_a_transaction_that_is_rolled_back(bank, recipe, monkeypatch):
    bank.route()(bank.pay)
    bank.route("/held", atomic=True)(lambda: (bank.pay(), queue.Queue().put(1))[0])
    bank.route("/ours", commit=True)(lambda: bank.add() and (bank.session.flush() or {}))
    client = bank.app.test_client()
    with bank.engine.connect() as connection, connection.begin() as transaction:
        connection.execute(sa.insert(bank.Payment).values(amount=1))
        recipe(bank, connection, monkeypatch)
        assert "atomic=True fits" in str(check(client))
        assert "Its mode fits" in str(check(client, "/ours"))
        with pytest.raises(AssertionError, match="puts on a queue"):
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
    assert "writes of its steps" in str(check(client))
    assert "atomic=False" in str(check_endpoint(client, "/unsafe", headers={"Caller": "ann"}))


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
    with pytest.raises(AssertionError, match="not protected"):
        check(client)


@pytest.mark.databases(*EVERYWHERE)
def test_expire_keys(bank, app):
    bank.route()(bank.pay)
    bank.post()
    assert expire_keys(app) == 1
    assert bank.post().json == {"id": 2}


# What a view does after its commit


def holding(lock):
    def run(pay):
        with lock:
            pay()

    return run


def by_hand(pay):
    lock = threading.Lock()
    lock.acquire()
    pay()
    lock.release()


def through_a_generator(pay):
    @contextmanager
    def locked():
        with threading.Lock():
            yield

    holding(locked())(pay)


def with_a_file_lock(pay):
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        pay()
        fcntl.flock(file, fcntl.LOCK_UN)


def send_on_an_open_socket(pay):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        pay()
        ours.sendall(b"paid")


def hand_to_a_pool(pay):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        pay()
        pool.submit(int)


def then(effect):
    return lambda pay: (pay(), effect())


EFFECTS = {
    "with": (holding(threading.RLock()), "releases a lock"),
    "semaphore": (holding(threading.Semaphore()), "releases a lock"),
    "condition": (holding(threading.Condition()), "releases a lock"),
    "by hand": (by_hand, "releases a lock"),
    "generator": (through_a_generator, "releases a lock"),
    "file": (with_a_file_lock, "locks or unlocks a file"),
    "socket": (send_on_an_open_socket, "sends on a socket"),
    "pool": (hand_to_a_pool, "puts on a queue"),
    "queue": (then(lambda: queue.Queue().put(1)), "puts on a queue"),
    "event": (then(lambda: threading.Event().set()), "wakes a thread"),
    "thread": (then(lambda: threading.Thread(target=int).start()), "starts a thread"),
    "process": (then(lambda: subprocess.run(["true"])), "starts a process"),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_what_atomic_would_break(bank, client, name):
    run, words = EFFECTS[name]

    def view():
        run(bank.pay)
        return {}

    bank.route()(view)
    bank.route("/held", atomic=True)(view)
    advice = check(client).findings[-1]
    assert advice.startswith("Keep its commits real")
    assert f"{words} (test_testing.py:" in advice
    with pytest.raises(AssertionError, match=f"atomic=True breaks it.*{words}"):
        check(client, "/held")


@pytest.mark.databases(*SERVERS)
def test_an_advisory_lock_and_a_read_on_another_connection(bank, client, database):
    unlock = "RELEASE_LOCK('a')" if database == "mariadb" else "pg_advisory_unlock(1)"

    @bank.route(atomic=True)
    def view():
        bank.pay()
        bank.run(f"SELECT {unlock}")
        return {"amounts": bank.amounts()}

    with pytest.raises(AssertionError, match=r"releases a lock.*reads on another connection"):
        check(client)


def test_what_atomic_would_refuse(bank, client):
    bank.route()(lambda: insert(bank) or {})
    bank.route("/step")(lambda: bank.pay() and attempt.step("send", dict))
    assert "writes on another connection" in str(check(client))
    assert "runs a step" in str(check(client, "/step"))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_decorators_lock_counts_and_a_hooks_send_does_not(bank, app, client, is_async):
    def locked(view):
        @wraps(view)
        def wrapper():
            with threading.Lock():
                return app.ensure_sync(view)()

        return wrapper

    async def pay():
        answer = bank.pay()
        await asyncio.sleep(0)
        return answer

    view = idempotent(atomic=True)(pay if is_async else lambda: bank.pay())
    app.post("/pay", endpoint="pay")(view)
    app.post("/locked", endpoint="locked")(locked(view))
    app.after_request(lambda response: queue.Queue().put(1) or response)
    assert "Its mode fits" in str(check(client))
    with pytest.raises(AssertionError, match="releases a lock"):
        check(client, "/locked")


@pytest.mark.databases(*EVERYWHERE)
@pytest.mark.parametrize("atomic", [None, True])
def test_no_false_alarm(bank, client, atomic):
    jobs, lock, log = queue.Queue(), threading.Lock(), logging.Logger("own")
    log.addHandler(QueueHandler(jobs))
    sa.event.listen(bank.session, "after_commit", lambda _: jobs.put("deferred"))

    @bank.route(atomic=atomic)
    def view():
        with lock:
            jobs.put("before the commit")
        payment = bank.add()
        bank.session.commit()
        attempt.on_commit(lambda: jobs.put("waits for the real commit"))
        with attempt.outside_transaction():
            jobs.put("deliberate")
        log.warning("paid")
        with lock:
            count = bank.session.query(bank.Payment).count()
        with threading.Condition():
            return flask.render_template_string("{{ p.id }} of {{ n }}", p=payment, n=count)

    assert ("Its mode fits" if atomic else "atomic=True fits") in str(check(client))


def test_a_lock_around_a_step_fits_any_mode(bank, client):
    @bank.route(atomic=True)
    def view():
        with threading.Lock():
            return attempt.step("pay", bank.pay)[0]

    assert "kept the writes of its steps" in str(check(client))


def test_what_cannot_be_seen_is_not_called_safe(bank, client):
    send_receipt = Mock()
    bank.route()(lambda: (bank.pay(), send_receipt())[0])
    assert "could not be seen. It calls a mock" in str(check(client))
    sys.setprofile(lambda *_: None)
    try:
        assert "could not be seen. It ran under a profiler" in str(check(client))
    finally:
        sys.setprofile(None)
