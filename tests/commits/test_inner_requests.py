"""A guarded request inside another writes for the outer one too."""

from contextlib import nullcontext
from uuid import uuid4

import pytest
from flask import request

from flask_idem import attempt
from tests.support.bank import THREE, UNKNOWN, is_replay, problem

pytestmark = pytest.mark.databases("memory", *THREE)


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
