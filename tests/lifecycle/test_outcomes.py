"""What each way of ending a view does to its writes and to its key."""

import pytest
import sqlalchemy as sa
from flask import abort, make_response, redirect, request

from flask_idem import UsageError, attempt, policies
from tests.support.bank import EVERYWHERE, THREE, UNKNOWN, ignoring_result, is_replay, problem

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]


class Declined(Exception):
    pass


def end(how):
    match how:
        case "raise":
            raise LookupError
        case "abort":
            abort(429)
        case "handled":
            raise Declined
        case "free":
            attempt.free()
            return {}
    return {}, how, {"Retry-After": "5", "Location": "/next"}


def retry_gets(bank, path, how):
    key, runs = f"{path} {how}", bank.runs + 1
    first, retry = (bank.post(path, key=key, json=how) for _ in range(2))
    if bank.runs > runs:
        return "runs"
    if is_replay(retry):
        assert (retry.status, retry.data) == (first.status, first.data)
        return "replay"
    assert (problem(retry), retry.json["retryable"]) == (UNKNOWN, False)
    return "case"


ENDINGS = [201, 303, 307, 429, "abort", "handled", 503, "raise", "free"]
#: By what the view does and its options: what a retry gets after each ending, and the rows left.
TABLE = [
    ("nothing", {}, "replay replay runs runs runs runs runs runs runs", 0),
    ("flushes", {}, "replay replay runs runs runs runs runs runs runs", 0),
    ("commits", {}, "replay replay replay replay replay replay case case runs", 10),
    ("commits", {"on_refusal": "keep"}, "replay replay replay runs runs runs case case runs", 13),
    ("commits", {"atomic": True}, "replay replay replay replay replay replay runs runs runs", 6),
    ("commits", {"on_refusal": "undo"}, "replay replay replay runs runs runs runs runs runs", 3),
    ("flushes", {"commit": True}, "replay replay replay runs runs runs runs runs runs", 3),
    ("nothing", {"atomic": False}, "replay replay replay replay replay case case case runs", 0),
    ("steps", {}, "replay replay replay replay replay replay runs runs runs", 9),
    ("steps", {"on_refusal": "keep"}, "replay replay replay runs runs runs runs runs runs", 9),
    ("derives", {}, "replay replay replay replay replay replay runs runs runs", 0),
]


@pytest.mark.databases("memory", *THREE)
@pytest.mark.parametrize(("does", "options", "retries", "rows"), TABLE, ids=str)
def test_how_an_attempt_ends(make_bank, does, options, retries, rows):
    bank = make_bank(TESTING=False)
    bank.app.register_error_handler(Declined, lambda _: ("", 429))
    work = {
        "nothing": lambda: bank.Payment.query.count() + 1 and bank.session.commit(),
        "flushes": lambda: bank.add() and bank.session.flush(),
        "commits": bank.pay,
        "steps": lambda: attempt.step("pay", bank.pay),
        "derives": lambda: attempt.derived_key("charge"),
    }[does]
    bank.route(**options)(lambda: [work(), end(request.json)][1])
    assert [retry_gets(bank, "/pay", how) for how in ENDINGS] == retries.split()
    assert len(bank.amounts()) == rows
    assert len(bank.cases()) == retries.count("case")


@pytest.mark.databases(*EVERYWHERE)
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


@pytest.mark.databases("memory")
def test_a_refusal_that_is_stored_loses_its_retry_after_and_is_explained_once(bank, caplog):
    bank.route()(lambda: bank.pay() and end(429))
    bank.route("/wallet", policy=policies.WALLET)(lambda: bank.pay() and end(409))
    for key in "ab":
        assert [bank.post(key=key).headers.get("Retry-After") for _ in range(2)] == ["5", None]
    for _ in range(2):
        assert bank.post("/wallet", json={"operationId": 1}).headers["Retry-After"] == "5"
    (warning,) = caplog.messages
    assert "POST /pay" in warning
    assert "on_refusal" in warning


@pytest.mark.databases("memory")
def test_undo_takes_back_the_writes_of_a_refusal_that_the_policy_stores(bank):
    bank.route(policy=policies.WALLET, on_refusal="undo")(lambda: bank.pay() and end(402))
    assert [is_replay(bank.post(json={"operationId": 1})) for _ in range(2)] == [False, True]
    assert bank.amounts() == []


@pytest.mark.databases("memory")
def test_a_307_to_another_guarded_route_writes_once(bank):
    bank.route("/old")(lambda: redirect("/pay", 307))
    bank.route()(bank.pay)
    answers = [bank.post("/old", json={}, follow_redirects=True) for _ in range(2)]
    assert (answers[0].status_code, bank.amounts()) == (201, [5])
    assert answers[1].json == answers[0].json


@pytest.mark.databases("memory")
def test_the_setting_makes_atomic_the_default_and_a_route_can_opt_out(make_bank):
    bank = make_bank(IDEMPOTENCY_ATOMIC="true")
    bank.route()(lambda: bank.pay(1) and abort(500))
    bank.route("/real", atomic=None)(lambda: bank.pay(2) and abort(500))
    bank.post(), bank.post("/real", key="real")
    assert bank.amounts() == [2]


def test_an_update_that_changed_no_row_is_not_a_write(bank):
    @bank.route()
    def view():
        bank.session.execute(sa.update(bank.Payment).values(amount=0))
        bank.session.commit()
        abort(409)

    assert [bank.post().status_code, bank.post().status_code, bank.runs] == [409, 409, 2]


@pytest.mark.parametrize("options", [{}, {"atomic": True}, {"commit": True}], ids=str)
@pytest.mark.parametrize("error", [Declined, 404, 500])
def test_what_an_error_handler_writes_is_not_the_views(make_bank, options, error):
    bank = make_bank(TESTING=False)

    @bank.route(**options)
    def view():
        bank.Payment.query.count()
        raise {Declined: Declined, 500: LookupError}.get(error) or abort(404)

    bank.app.register_error_handler(error, lambda _: bank.pay(9) and ("", 400))
    assert [bank.post().status_code for _ in range(2)] == [400, 400]
    assert (bank.runs, bank.amounts()) == (2, [9, 9])


def test_commit_true_commits_a_success_and_nothing_else(bank):
    bank.route(commit=True)(lambda: bank.add() and ("", request.json["status"]))
    bank.app.after_request(lambda response: bank.session.commit() or response)
    for status in (400, 500, 303, 303):
        assert bank.post(json={"status": status}).status_code == status
    assert (bank.runs, bank.amounts()) == (3, [5])


@pytest.mark.parametrize("atomic", [None, True])
def test_commit_true_keeps_what_an_earlier_hook_wrote(bank, atomic):
    bank.app.before_request(ignoring_result(lambda: bank.add(1)))
    bank.app.after_request(lambda response: bank.session.commit() or response)
    guard = {"commit": True, "atomic": atomic}
    bank.route("/read", **guard)(dict)
    bank.route(**guard)(lambda: bank.add() and (bank.session.flush() or abort(409)))
    assert [bank.post().status_code, bank.post("/read").status_code] == [409, 200]
    assert bank.amounts() == [1, 1]


@pytest.mark.databases("memory")
def test_commit_true_commits_with_no_key_too(bank):
    bank.route(commit=True, required=False)(lambda: bank.add() and ("", request.json))
    bank.post(key=None, json=400), bank.post(key=None, json=201)
    assert bank.amounts() == [5]


@pytest.mark.databases("postgresql", "psycopg2")
@pytest.mark.parametrize("options", [{"atomic": True}, {"commit": True}], ids=str)
def test_a_constraint_that_fails_at_our_commit_hides_the_success(make_bank, options):
    bank = make_bank(TESTING=False)
    bank.sql("ALTER TABLE payment ADD UNIQUE (amount) DEFERRABLE INITIALLY DEFERRED")
    finish = bank.session.commit if "atomic" in options else bank.session.flush
    bank.route(**options)(lambda: bank.add() and bank.add() and (finish() or {}))
    assert bank.post().status_code == 500
    assert (bank.amounts(), bank.count("records"), bank.count("reservations")) == ([], 0, 0)


@pytest.mark.databases("memory")
def test_a_handler_cannot_make_an_outcome_of_writes_that_were_undone(bank):
    bank.app.register_error_handler(403, lambda _: redirect("/login"))
    bank.route(on_refusal="undo")(lambda: bank.pay() and abort(403))
    assert [bank.post().status_code for _ in range(2)] == [302, 302]
    assert (bank.runs, bank.amounts()) == (2, [])


@pytest.mark.databases("memory")
def test_a_success_that_is_raised_is_stored(bank):
    bank.route()(lambda: abort(make_response("queued", 202)))
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]


def test_free_works_only_in_a_guarded_view():
    with pytest.raises(UsageError, match="only inside a view"):
        attempt.free()


def test_an_expired_record_starts_a_new_operation_before_any_sweep(bank):
    bank.route()(bank.pay)
    bank.post()
    bank.sql("UPDATE idempotency_records SET expires_at = written_at - 1")
    again = bank.post(json={"another": "request"})
    assert (again.status_code, is_replay(again)) == (201, False)
    assert bank.amounts() == [5, 5]


@pytest.mark.databases("memory")
def test_credentials_and_request_bodies_are_not_stored(bank, caplog):
    caplog.set_level("DEBUG", "flask_idem")
    bank.route()(bank.pay)
    for _ in range(2):
        bank.post(json={"card": "private"}, headers=[("Authorization", "Bearer private")])
    assert b"private" not in bank.stored_bytes()
    assert "replayed" in caplog.text
    assert "private" not in caplog.text


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("left", ["a commit", "a provider call", "a derived key"])
def test_a_handlers_redirect_does_not_free_what_was_left(bank, left):
    bank.app.errorhandler(403)(lambda _: redirect("/declined", 303))

    @bank.route(commit=True, **({"atomic": False} if left == "a provider call" else {}))
    def view():
        if left == "a commit":
            bank.pay()
        elif left == "a derived key":
            attempt.derived_key("charge")
        bank.add(1)
        abort(403)

    assert bank.post().status_code == 303
    retry = bank.post(json={"amount": 6}) if left == "a derived key" else bank.post()
    assert bank.runs == 1
    assert retry.status_code == 422 if left == "a derived key" else problem(retry) == UNKNOWN


def test_an_error_handler_can_free_the_key_of_a_view_that_has_committed(bank):
    bank.route()(lambda: bank.pay() and abort(502))
    bank.app.register_error_handler(502, lambda _: attempt.free() or ("", 502))
    assert [bank.post().status_code for _ in range(2)] == [502, 502]
    assert bank.cases() == []
