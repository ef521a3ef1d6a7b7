"""An app's own suite, which knows nothing of keys. test_plugin.py runs it with --idem-twice."""

import io
import os
from functools import wraps
from itertools import product

import pytest
import sqlalchemy as sa
from flask import Flask, g, redirect, request, session
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from flask_idem import exempt, policies
from flask_idem.testing import check_endpoint
from tests.support.bank import Bank, is_replay
from tests.testing.test_helpers import replace_commit
from tests.testing.test_rollback_fixtures import engines_replaced, session_replaced


@pytest.fixture
def bank(tmp_path):
    sessions = os.environ.get("SUITE_SESSIONS", "db")
    bank = Bank(f"sqlite:///{tmp_path}/bank.db", sessions=sessions, SECRET_KEY="secret")
    bank.idem.protect(bank.app, scope=lambda: g.get("user") or session.get("user", "guest"))
    yield bank
    bank.close()


@pytest.fixture
def app(bank):
    return bank.app


@pytest.fixture
def plain(bank):
    """A client with no context pushed, unlike that of pytest-flask."""
    return bank.app.test_client()


def test_a_header_key(bank, plain):
    bank.route()(bank.pay)
    answers = [plain.post("/pay") for _ in range(2)]
    assert [(is_replay(a), a.json["id"]) for a in answers] == [(True, 1), (True, 2)]


def test_a_key_of_its_own_is_kept(bank, plain):
    bank.route("/own")(bank.pay)
    bank.route("/own-json", policy=policies.WALLET)(bank.pay)
    bank.route("/own-form", policy=policies.FORM)(bank.pay)
    for _ in range(2):
        plain.post("/own", headers={"Idempotency-Key": "mine"})
        plain.post("/own-json", json={"operationId": 7})
        plain.post("/own-form", data={"idempotency_key": "mine"})
    assert bank.runs == 3


@pytest.mark.parametrize("body", ["{}", ' {"amount": 0.10000000000000000001}'])
def test_a_json_key(bank, plain, body):
    bank.route("/wallet", policy=policies.WALLET)(lambda: {"got": request.get_data(as_text=True)})
    answer = plain.post("/wallet", data=body, content_type="application/json").json
    assert answer["alreadyProcessed"]
    assert answer["got"].endswith(body.strip()[1:])


@pytest.mark.parametrize("policy", [policies.FORM, policies.DEFAULT], ids=lambda p: p.name)
def test_forms_and_uploads(bank, plain, policy):
    @bank.route("/form", policy=policy)
    def view():
        return [request.form.get("name"), [len(file.read()) for file in request.files.values()]]

    upload = {"name": "ann", "file": (io.BytesIO(bytes(600_000)), "large.bin")}
    answers = [plain.post("/form", data=data) for data in (None, {"name": "ann"}, upload)]
    assert [a.json for a in answers] == [[None, []], ["ann", []], ["ann", [600_000]]]
    assert all(map(is_replay, answers))


def test_a_login_under_pytest_flask(bank, app, client):
    cookies = []
    app.before_request(lambda: cookies.append((request.method, "session" in request.cookies)))
    app.get("/home")(lambda: f"Hello, {session['user']}")

    @bank.route("/login")
    def login():
        bank.pay()
        session["user"] = g.user = "ann"
        return redirect("/home")

    answer = client.post("/login", follow_redirects=True)
    assert (answer.text, is_replay(answer.history[0])) == ("Hello, ann", True)
    assert cookies == [("POST", False), ("POST", False), ("GET", True)]
    assert (g.user, bank.amounts()) == ("ann", [5])


def test_with_client_keeps_one_context(bank, plain):
    teardowns = []
    bank.app.teardown_request(lambda _: teardowns.append(request.path))
    bank.route("/kept")(lambda: session.update(cart=1) or {})
    bank.plain_route("/hook")(exempt(lambda: {}))
    with plain:
        plain.post("/hook")
        assert request.path == "/hook"
        assert is_replay(plain.post("/kept"))
        assert session["cart"] == 1
    assert teardowns == ["/hook"] * 2 + ["/kept"] * 3


def test_middleware_and_a_redirect_that_keeps_the_body(bank, plain):
    bank.app.wsgi_app = DispatcherMiddleware(Flask("other"), {"/api": bank.app.wsgi_app})
    bank.route("/slash/")(lambda: request.json)
    answer = plain.post("/api/slash", json={"a": 1}, follow_redirects=True)
    assert (answer.json, is_replay(answer)) == ({"a": 1}, True)


def test_a_stream(bank, plain):
    bank.route("/stream")(lambda: iter(["a", "b"]))
    answer = plain.post("/stream")
    assert (answer.text, is_replay(answer)) == ("ab", True)


def test_repeated_writes(bank, plain):
    @bank.app.after_request
    def log(response):
        if request.path == "/logged":
            bank.pay()
        return response

    bank.route("/logged")(dict)
    bank.route("/counted", on_refusal="keep")(lambda: (bank.pay() and {}, 401))
    plain.post("/logged")
    plain.post("/counted")
    assert bank.amounts() == [5] * 4


def test_writes_that_are_taken_back(bank, plain):
    @bank.route("/refused", on_refusal="keep")
    def refuse():
        with bank.session.begin_nested() as savepoint:
            bank.add()
            bank.session.flush()
            savepoint.rollback()
        bank.session.commit()
        bank.add()
        bank.session.flush()
        return {}, 400

    bank.route("/undone", on_refusal="undo")(lambda: (bank.pay()[0], 402))
    assert [plain.post(path).status_code for path in ("/refused", "/undone")] == [400, 402]
    assert (bank.amounts(), bank.runs) == ([], 4)


@pytest.mark.parametrize("recipe", [engines_replaced, session_replaced])
def test_inside_a_transaction(bank, plain, recipe, monkeypatch):
    bank.route("/enclosed")(bank.pay)
    with bank.engine.connect() as connection, connection.begin() as transaction:
        connection.execute(sa.insert(bank.Payment).values(amount=1))
        recipe(bank, connection, monkeypatch)
        assert is_replay(plain.post("/enclosed"))
        assert connection.scalars(sa.select(bank.Payment.amount)).all() == [1, 5]
        transaction.rollback()
    assert (bank.amounts(), bank.count("records")) == ([], 0)


@pytest.mark.parametrize("fake", ["flush", "savepoint"])
def test_a_replaced_commit(bank, client, monkeypatch, fake):
    bank.route(f"/{fake}")(bank.pay)
    replace_commit(bank, monkeypatch, fake, "handle")
    assert is_replay(client.post(f"/{fake}"))
    assert bank.Payment.query.count() == 1


@pytest.mark.parametrize(
    ("change", "fixture"),
    [("flushed", "committed"), *product(["added", "edited", "deleted"], ["committed", "flushed"])],
)
def test_an_abandoned_change(bank, client, change, fixture):
    payment = bank.add(1)
    bank.session.commit() if fixture == "committed" else bank.session.flush()

    @bank.route("/abandoned", on_refusal="keep")
    def view():
        seen = [each.amount for each in bank.Payment.query.all()]
        if change == "edited":
            payment.amount += 1
        else:
            bank.session.delete(payment) if change == "deleted" else bank.add()
        if change == "flushed":
            bank.session.flush()
        return seen, 400

    client.post("/abandoned")


def test_changed_answers(bank, plain):
    bank.app.after_request(lambda response: (request.args and bank.pay() and None) or response)
    statuses = iter([400, 404])
    bank.route("/status")(lambda: ({}, next(statuses)))
    bank.route("/body")(lambda: ({"tries": bank.runs}, 400))
    for path in ("/status?audit=1", "/body?audit=1", "/body"):
        plain.post(path)


def test_a_request_that_the_test_dispatches(bank):
    bank.route("/dispatched")(bank.pay)
    with bank.app.test_request_context(
        "/dispatched", method="POST", headers={"Idempotency-Key": "k"}
    ):
        assert bank.app.full_dispatch_request().status_code == 201


def test_a_hook_that_answers(bank, plain):
    bank.app.before_request(lambda: {})
    bank.route("/answered")(bank.pay)
    plain.post("/answered")


def test_revoked_credentials(bank, plain):
    tokens = ["one"]

    def authenticated(view):
        return wraps(view)(lambda: view() if tokens else ({}, 401))

    bank.plain_route("/revoke")(authenticated(lambda: {"revoked": tokens.pop()}))
    assert plain.post("/revoke").status_code == 401


def test_an_exception_is_raised_at_once(bank, plain):
    bank.route("/broken")(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        plain.post("/broken")
    assert bank.runs == 1


def test_an_app_without_the_extension():
    app, runs = Flask("bare"), []
    app.post("/bare")(lambda: runs.append(request.data) or {})
    app.test_client().post("/bare", data=b"body")
    assert runs == [b"body"]


def test_a_view_that_commits_early_only_sometimes(bank, plain):
    bank.route("/early", commit=True)(lambda: bank.pay() if request.args else bank.add() and {})
    bank.route("/late", commit=True)(lambda: bank.add() and {})
    for path in ("/early", "/early?now=1", "/early", "/late"):
        plain.post(path)
    assert bank.amounts() == [5] * 4


def test_routes_that_are_not_reached(bank, plain):
    bank.app.before_request(lambda: ("", 403) if request.path == "/forbidden" else None)
    bank.plain_route("/forgotten")(lambda: {})
    bank.plain_route("/forbidden")(lambda: {})
    bank.plain_route("/forgotten-but-exempt")(exempt(lambda: {}))
    assert plain.post("/forbidden").status_code == 403


def test_forms_that_a_browser_would_post_without_a_key(bank, plain):
    for path in ("/html", "/button", "/fetch"):
        bank.route(path)(lambda: redirect("/"))
    plain.post("/html", data={"name": "ann"})
    plain.post("/button")
    plain.post("/fetch", data={"name": "ann"}, headers={"Idempotency-Key": "mine"})


def test_a_body_with_no_room_for_a_key(bank, plain):
    bank.route("/list", policy=policies.WALLET)(bank.pay)
    assert plain.post("/list", json=[]).status_code == 400


@pytest.mark.idem_once
def test_the_marker(bank, plain):
    bank.route("/marked")(bank.pay)
    assert plain.post("/marked").status_code == 400
    assert not is_replay(plain.post("/marked", headers={"Idempotency-Key": "mine"}))


def test_check_endpoint_is_left_alone(bank, plain):
    bank.route("/checked")(bank.pay)
    assert not is_replay(check_endpoint(plain, "/checked").response)
