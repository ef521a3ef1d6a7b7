"""What each way of ending a view does to its writes and to its key."""

import pytest
from flask import abort, make_response, redirect, request

from flask_idem import UsageError
from tests.support.bank import EVERYWHERE, ignoring_result, is_replay, problem

pytestmark = pytest.mark.databases(*EVERYWHERE)


def test_a_success_replays(bank):
    bank.route()(bank.pay)
    first, retry = bank.post(), bank.post()
    assert (first.status_code, is_replay(first)) == (201, False)
    assert (retry.status_code, retry.data, is_replay(retry)) == (201, first.data, True)
    assert (bank.runs, bank.amounts()) == (1, [5])


def test_callers_do_not_share_keys(bank):
    bank.route()(bank.pay)
    first = {caller: bank.post(caller=caller).json for caller in ("ann", "Ann", "ann ", "ánn")}
    assert len(bank.amounts()) == 4
    assert {caller: bank.post(caller=caller).json for caller in first} == first


def test_a_key_is_bound_to_its_request(bank):
    bank.route("/orders/<int:order>/void")(lambda order: bank.pay())
    bank.route()(bank.pay)
    bank.post("/orders/1/void", data=b"")
    for other in (
        bank.post("/orders/2/void", data=b""),
        bank.post("/pay", data=b""),
        bank.post("/orders/1/void", data=b"", method="PUT"),
        bank.post("/orders/1/void?notify=1", data=b""),
        bank.post("/orders/1/void"),
        bank.post("/orders/1/void", data=b"", base_url="http://localhost/mounted"),
    ):
        assert problem(other) == (422, "IDEMPOTENCY_KEY_REUSED")
    assert bank.amounts() == [5]


def test_an_exception_after_the_commit_undoes_it_and_frees_the_key(bank):
    @bank.route()
    def view():
        response = bank.pay()
        if bank.runs == 1:
            raise LookupError
        return response

    with pytest.raises(LookupError):
        bank.post()
    assert bank.amounts() == []
    assert bank.post().status_code == 201
    assert bank.amounts() == [5]


@pytest.mark.parametrize("fail", [lambda: ("", 503), lambda: abort(500)], ids=["return", "abort"])
def test_a_5xx_undoes_the_commit_and_frees_the_key(bank, fail):
    @bank.route()
    def view():
        response = bank.pay()
        return fail() if bank.runs == 1 else response

    assert bank.post().status_code >= 500
    assert bank.post().status_code == 201
    assert bank.amounts() == [5]


def test_a_redirect_or_refusal_that_wrote_nothing_frees_the_key(bank):
    answers = [lambda: redirect("/login"), lambda: abort(404), lambda: ("", 402), bank.pay]

    @bank.route()
    def view():
        bank.session.commit()
        return answers[bank.runs - 1]()

    statuses = [bank.post(json={"try": number}).status_code for number in range(4)]
    assert statuses == [302, 404, 402, 201]


def test_a_redirect_after_a_write_replays(bank):
    bank.route()(lambda: bank.pay() and redirect("/payments/1", 303))
    bank.post()
    retry = bank.post()
    assert (retry.status_code, retry.location, is_replay(retry)) == (303, "/payments/1", True)
    assert bank.amounts() == [5]


class Declined(Exception):
    pass


def decline():
    raise Declined


@pytest.mark.parametrize("refuse", [lambda: ("", 429), lambda: abort(429), decline])
def test_a_refusal_after_a_write_does_as_on_refusal_says(bank, refuse):
    bank.app.register_error_handler(Declined, lambda _: ("", 429))
    bank.route("/unsaid")(lambda: bank.pay(1) and refuse())
    bank.route("/undo", on_refusal="undo")(lambda: bank.pay(2) and refuse())
    bank.route("/keep", on_refusal="keep")(lambda: bank.pay(3) and bank.add(4) and refuse())
    for _ in range(2):
        with pytest.raises(UsageError, match="on_refusal='undo'"):
            bank.post("/unsaid")
        assert bank.post("/undo").status_code == bank.post("/keep").status_code == 429
    assert bank.amounts() == [3, 3]


def test_an_update_that_changed_no_row_is_not_a_write(bank):
    @bank.route()
    def view():
        bank.session.execute(bank.db.update(bank.Payment).values(amount=0))
        bank.session.commit()
        abort(409)

    assert bank.post().status_code == 409


def test_an_error_handler_can_write_after_a_failed_attempt(bank):
    bank.route()(decline)
    bank.app.register_error_handler(Declined, lambda _: bank.pay(9) and ("", 400))
    assert bank.post().status_code == 400
    assert bank.amounts() == [9]


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("status", [200, 303])
def test_a_success_with_uncommitted_writes_is_an_error(bank, flush, status):
    @bank.route()
    def view():
        if status == 200:
            bank.pay()
        bank.add(6)
        if flush:
            bank.session.flush()
        return {}, status

    with pytest.raises(UsageError, match="commit=True"):
        bank.post()
    assert (bank.amounts(), bank.count("records"), bank.count("reservations")) == ([], 0, 0)


def test_commit_true_commits_a_success_and_nothing_else(bank):
    bank.route(commit=True)(lambda: bank.add() and ("", request.json["status"]))
    bank.app.after_request(lambda response: bank.session.commit() or response)
    for status in (400, 500, 303, 303):
        assert bank.post(json={"status": status}).status_code == status
    assert (bank.runs, bank.amounts()) == (3, [5])


def test_commit_true_keeps_what_an_earlier_hook_wrote(bank):
    bank.app.before_request(ignoring_result(lambda: bank.add(1)))
    bank.app.after_request(lambda response: bank.session.commit() or response)
    bank.route("/read", commit=True)(dict)
    bank.route(commit=True)(lambda: bank.add() and (bank.session.flush() or abort(409)))
    assert [bank.post().status_code, bank.post("/read").status_code] == [409, 200]
    assert bank.amounts() == [1, 1]


def test_a_success_that_is_raised_is_stored(bank):
    bank.route()(lambda: abort(make_response("queued", 202)))
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]


def test_an_expired_record_starts_a_new_operation_before_any_sweep(bank):
    bank.route()(bank.pay)
    bank.post()
    bank.sql("UPDATE idempotency_records SET expires_at = written_at - 1")
    again = bank.post(json={"another": "request"})
    assert (again.status_code, is_replay(again)) == (201, False)
    assert bank.amounts() == [5, 5]


def test_credentials_and_request_bodies_are_not_stored(bank, caplog):
    caplog.set_level("DEBUG", "flask_idem")
    bank.route()(bank.pay)
    for _ in range(2):
        bank.post(json={"card": "private"}, headers=[("Authorization", "Bearer private")])
    assert b"private" not in bank.stored_bytes()
    assert "replayed" in caplog.text
    assert "private" not in caplog.text
