"""A guarded request inside another writes for the outer one too."""

from contextlib import nullcontext
from uuid import uuid4

import pytest
from flask import request

from flask_idem import attempt
from tests.support.bank import THREE, UNKNOWN, is_replay, problem

pytestmark = [pytest.mark.any_session, pytest.mark.databases("memory", *THREE)]


@pytest.fixture(params=["a shared session", "a session of its own"])
def send_inner(request, bank):
    def send(**options):
        with nullcontext() if request.param == "a shared session" else bank.app.app_context():
            return bank.post("/inner", key=str(uuid4()), **options)

    return send


@pytest.mark.parametrize(
    "options", [{}, {"atomic": True}, {"commit": True}, {"atomic": False}], ids=str
)
def test_the_inner_write_is_made_once(bank, send_inner, options):
    bank.route("/inner", **options)(bank.pay)
    bank.route()(lambda: send_inner() and ("", request.json))
    assert (bank.post(json=502).status_code, problem(bank.post(json=502))) == (502, UNKNOWN)
    assert [is_replay(bank.post(key="k", json=200)) for _ in range(2)] == [False, True]
    assert bank.amounts() == [5, 5]


@pytest.mark.parametrize(
    "leave",
    [lambda bank: attempt.step("pay", bank.pay), lambda bank: attempt.derived_key("charge")],
    ids=["a step", "a derived key"],
)
def test_whatever_it_leaves_counts(bank, send_inner, leave):
    bank.route("/inner")(lambda: leave(bank) and ("", 502))
    bank.route()(lambda: send_inner() and ("", 502))
    assert (bank.post().status_code, problem(bank.post())) == (502, UNKNOWN)


def test_an_inner_request_that_leaves_nothing_frees_both_keys(bank, send_inner):
    bank.route("/inner")(lambda: ([bank.Payment.query.count()], 404))
    bank.route()(lambda: ("", send_inner().status_code))
    assert [bank.post().status_code for _ in range(2)] == [404, 404]
    assert (bank.runs, bank.count("records")) == (4, 0)


@pytest.mark.parametrize("writer", ["/pay", "/inner"])
def test_one_of_them_commits_what_the_other_has_flushed(bank, writer):
    def write_or_commit():
        if request.path == writer:
            bank.add()
            bank.session.flush()
        else:
            bank.session.commit()

    @bank.route()
    def outer():
        if writer == "/pay":
            write_or_commit()
        bank.post("/inner", key=str(uuid4()))
        if writer == "/inner":
            write_or_commit()
        return "", 500

    bank.route("/inner")(lambda: write_or_commit() or ("", 400))
    assert (bank.post().status_code, problem(bank.post()), bank.amounts()) == (500, UNKNOWN, [5])


def test_an_inner_request_with_no_key_is_part_of_the_view(bank):
    bank.route("/inner", required=False)(bank.pay)
    bank.route()(lambda: bank.post("/inner", key=None) and ("", 500))
    assert (bank.post().status_code, problem(bank.post()), bank.amounts()) == (500, UNKNOWN, [5])


@pytest.mark.parametrize("status", [201, 500])
def test_the_outer_request_takes_its_session_back(make_bank, status):
    """A later hook commits its row. With a 201 that row is one that cannot be inserted."""
    bank = make_bank(TESTING=False)
    bank.app.after_request(lambda r: (request.path == "/pay" and bank.session.commit()) or r)
    bank.route("/inner")(lambda: ([bank.Payment.query.count()], 404))

    @bank.route()
    def outer():
        bank.post("/inner", key=str(uuid4()))
        bank.add(None if status == 201 else 5)
        return "", status

    assert [bank.post().status_code for _ in range(2)] == [500, 500 if status == 201 else 409]
    assert bank.amounts() == ([] if status == 201 else [5])


def test_an_inner_hook_does_not_commit_what_the_outer_view_holds(make_bank):
    bank = make_bank(TESTING=False)

    @bank.app.before_request
    def turn_away():
        if request.path == "/inner":
            bank.pay(0)
            return "", 403
        return None

    bank.route("/inner")(dict)
    bank.route(atomic=True)(lambda: bank.pay() and bank.post("/inner", key="inner") and ("", 500))
    assert ([bank.post().status_code for _ in range(2)], bank.amounts()) == ([500, 500], [])


@pytest.mark.parametrize("key", ["key", None])
def test_an_error_handler_that_dispatches_the_request_again(bank, key):
    failures = [LookupError()]
    bank.idem.protect(bank.app, required=False)
    bank.app.errorhandler(LookupError)(lambda _: bank.app.dispatch_request())

    @bank.app.post("/pay")
    def view():
        if failures:
            raise failures.pop()
        return bank.pay()[0], 500

    assert [bank.post(key=key).status_code for _ in range(2)] == [500, 409 if key else 500]
