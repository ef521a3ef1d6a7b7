"""A guarded request's way in and out: hooks, middleware, test clients, and what it leaves."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from flask import (
    Flask,
    abort,
    after_this_request,
    copy_current_request_context,
    request,
    stream_with_context,
)
from flask_sqlalchemy import SQLAlchemy
from werkzeug.test import EnvironBuilder, run_wsgi_app

from flask_idem import Idempotency, UsageError, attempt, idempotent
from flask_idem.lifecycle.context import current
from tests.support.bank import BODY, KEY, is_replay, problem

pytestmark = pytest.mark.databases("memory")

HEADERS = {"Idempotency-Key": KEY, "Caller": "ann"}


def test_the_response_is_taken_after_after_this_request_and_before_after_request(bank):
    counts = iter("12")
    bank.app.after_request(lambda r: r.headers.add("Count", next(counts)) or r)

    @bank.route()
    def view():
        after_this_request(lambda r: r.headers.set("Location", "/payments/1") or r)
        return bank.pay()

    answers = [bank.post() for _ in range(2)]
    assert [(a.location, a.headers.getlist("Count")) for a in answers] == [
        ("/payments/1", ["1"]),
        ("/payments/1", ["2"]),
    ]


def test_what_an_error_handler_makes_of_a_committed_view_is_replayed(bank):
    bank.app.errorhandler(LookupError)(lambda error: ("Paid, but no receipt", 202))
    bank.route()(lambda: bank.pay() and {}["receipt"])
    assert [(a.status_code, is_replay(a)) for a in (bank.post(), bank.post())] == [
        (202, False),
        (202, True),
    ]


@pytest.mark.parametrize("has_own_page", [True, False])
@pytest.mark.parametrize("is_read_early", [True, False])
def test_a_body_that_is_too_large(make_bank, has_own_page, is_read_early):
    bank = make_bank(MAX_CONTENT_LENGTH=5)
    if has_own_page:
        bank.app.errorhandler(413)(lambda error: ("Ours is smaller", 413))
    if is_read_early:
        bank.app.before_request(lambda: request.get_data() and None)
    bank.route()(bank.pay)
    answer = bank.post()
    assert (answer.status_code, answer.text == "Ours is smaller") == (413, has_own_page)


def test_a_catch_all_error_handler_does_not_rewrite_our_errors(bank):
    bank.app.errorhandler(Exception)(lambda error: ("Oops", 500))
    bank.route()(bank.pay)
    assert problem(bank.post(key=None)) == (400, "IDEMPOTENCY_KEY_REQUIRED")


def dispatch(app, path="/pay", **options):
    with app.test_request_context(path, method="POST", json=BODY, **{"headers": HEADERS} | options):
        return app.full_dispatch_request()


@pytest.mark.parametrize("options", [{}, {"atomic": True}, {"atomic": False}], ids=str)
def test_a_request_that_the_app_dispatches_by_itself(bank, options):
    bank.route(**options)(bank.pay)
    assert [is_replay(dispatch(bank.app)) for _ in range(2)] == [False, True]
    assert current.get() is None
    assert is_replay(bank.post())
    assert bank.amounts() == [5]


def test_a_failure_that_the_app_dispatches_by_itself_frees_its_key(bank):
    bank.route()(lambda: bank.pay() if bank.runs > 1 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dispatch(bank.app)
    assert dispatch(bank.app).status_code == 201


def test_each_request_of_a_batch_ends_by_itself(bank):
    bank.route()(lambda: bank.pay() if bank.runs > 1 else bank.add() and abort(404))

    @bank.app.post("/batch")
    def batch():
        statuses = []
        for _ in range(3):
            inner = EnvironBuilder("/pay", method="POST", headers=HEADERS, json=BODY).get_environ()
            with bank.app.app_context(), bank.app.request_context(request.environ | inner):
                statuses.append(bank.app.full_dispatch_request().status_code)
        return statuses

    assert bank.post("/batch").json == [404, 201, 201]
    assert bank.amounts() == [5]


def passing_a_copy(app):
    return lambda environ, start_response: app(dict(environ), start_response)


def lazy(app):
    def middleware(environ, start_response):
        yield from app(environ, start_response)

    return middleware


def buffering(app):
    def middleware(environ, start_response):
        body, status, headers = run_wsgi_app(app, environ, buffered=True)
        start_response(status, list(headers))
        return body

    return middleware


def writing(app):
    def middleware(environ, start_response):
        body, status, headers = run_wsgi_app(app, environ, buffered=True)
        start_response(status, list(headers))(b"".join(body))
        return []

    return middleware


def overriding_the_method(app):
    return lambda environ, start_response: app(environ | {"REQUEST_METHOD": "PUT"}, start_response)


@pytest.mark.parametrize(
    "middleware", [passing_a_copy, lazy, buffering, writing, overriding_the_method]
)
@pytest.mark.parametrize("side", ["inside", "outside"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_middleware_on_either_side_of_ours(middleware, side, is_streamed):
    app, runs = Flask(__name__), []
    app.config.update(TESTING=True, SQLALCHEMY_DATABASE_URI="sqlite://")
    db = SQLAlchemy(app)
    if side == "inside":
        app.wsgi_app = middleware(app.wsgi_app)
    Idempotency(db, scope=lambda: "ann", app=app).protect(app)
    if side == "outside":
        app.wsgi_app = middleware(app.wsgi_app)
    with app.app_context():
        db.create_all()

    @app.route("/pay", methods=["POST", "PUT"])
    def pay():
        runs.append(1)
        return stream_with_context(part for part in ("pa", "id")) if is_streamed else "paid"

    method = "GET" if middleware is overriding_the_method else "POST"
    for expected in (False, True):
        answer = app.test_client().open("/pay", method=method, headers=HEADERS)
        assert (answer.text, is_replay(answer)) == ("paid", expected)
    assert (runs, current.get()) == ([1], None)


@pytest.mark.parametrize("atomic", [None, True])
def test_a_client_that_keeps_the_context(bank, atomic):
    bank.route(atomic=atomic)(bank.pay)
    with bank.app.test_client() as client:
        for expected in (False, True):
            assert is_replay(client.post("/pay", headers=HEADERS, json=BODY)) == expected
            assert (request.json, current.get()) == (BODY, None)
        bank.pay(7)
    assert bank.amounts() == [5, 7]


def in_a_copy_of_the_context():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(copy_current_request_context(dict)).result()
    return attempt.derived_key("still running")


async def failing_on_another_thread():
    raise ZeroDivisionError


ENDINGS = {
    "success": lambda: {},
    "refusal": lambda: abort(404),
    "exception": lambda: 1 / 0,
    "async exception": failing_on_another_thread,
    "stream": lambda: (part for part in "ab"),
    "copied context": in_a_copy_of_the_context,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("method", "key"), [("POST", KEY), ("POST", None), ("GET", None)])
def test_nothing_is_left_on_the_thread(make_bank, ending, method, key):
    bank = make_bank(PROPAGATE_EXCEPTIONS=False)
    view = idempotent(required=False)(ENDINGS[ending])
    bank.app.add_url_rule("/pay", "pay", view, methods=["GET", "POST"])
    bank.app.post("/next")(lambda: attempt.derived_key("of nobody"))
    bank.app.errorhandler(UsageError)(lambda error: "No attempt")
    for _ in range(2):
        with bank.post(method=method, key=key):
            assert current.get() is None
    assert bank.post("/next").text == "No attempt"


@pytest.mark.parametrize("atomic", [None, True])
@pytest.mark.parametrize("entrance", ["decorator", "protect"])
def test_no_cycle_keeps_a_body_alive(bank, entrance, atomic):
    alive = []

    def view():
        return bank.pay() if request.json["amount"] else ("No amount", 400)

    @bank.app.before_request
    def note():
        alive.extend(map(weakref.ref, (request._get_current_object(), request.stream)))

    bank.app.post("/pay")(idempotent(view) if entrance == "decorator" else view)
    bank.idem.protect(bank.app, atomic=atomic)
    gc.disable()
    try:
        for amount in (0, 5, 5, 6):
            bank.post(json={"amount": amount}).close()
            assert [reference() for reference in alive] == [None] * len(alive), amount
    finally:
        gc.enable()


def test_a_teardown_function_that_raises_leaves_nothing_on_the_thread(bank):
    bank.app.get("/form")(idempotent(lambda: "form"))
    bank.app.teardown_request(lambda _: 1 / 0)

    def get():
        with pytest.raises((ZeroDivisionError, ExceptionGroup)):
            bank.post("/form", method="GET")
        return current.get()

    assert copy_context().run(get) is None
