"""The view's writes count whenever they commit. What hooks write for themselves does not."""

from contextlib import suppress
from functools import wraps

import pytest
import sqlalchemy as sa
from flask import Response, abort, after_this_request, request, stream_with_context

from flask_idem import idempotent
from flask_idem.wire import streams
from tests.support.bank import THREE, UNKNOWN, Gate, ignoring_result, is_replay, problem

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]


def commit_at(bank, place, commit):
    """Have the app call `commit` once for each request, and return the decorator that it needs."""

    def passing(response):
        commit()
        return response

    def committing(view):
        return wraps(view)(lambda: passing(view()))

    if place == "after_this_request":
        bank.app.before_request(ignoring_result(lambda: after_this_request(passing)))
    elif place != "decorator":
        getattr(bank.app, place)(passing)
    return committing if place == "decorator" else lambda view: view


PLACES = ["decorator", "after_this_request", "after_request"]
PLACES += ["teardown_request", "teardown_appcontext"]


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_later_commit_carries_the_record(bank, place, flush):
    states = []

    def commit():
        bank.session.commit()
        states.append(bank.sql("SELECT state FROM idempotency_records"))

    def view():
        bank.add()
        if flush:
            bank.session.flush()
        return {}, 201

    bank.app.post("/pay")(commit_at(bank, place, commit)(idempotent(view)))
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert bank.amounts() == [5]
    assert states[0] == [("done" if place in PLACES[2:] else "unknown",)]


@pytest.mark.parametrize("status", [400, 500])
@pytest.mark.parametrize("place", ["after_request", "teardown_appcontext"])
def test_a_failure_whose_write_a_hook_commits_does_not_run_again(bank, place, status):
    commit_at(bank, place, bank.session.commit)
    bank.route()(lambda: bank.add() and ("", status))
    assert [bank.post().status_code for _ in range(2)] == [status, 400 if status == 400 else 409]
    assert bank.amounts() == [5]


@pytest.mark.parametrize("place", ["after_request", "teardown_request"])
def test_a_success_is_not_stored_if_its_later_commit_fails(bank, place):
    def commit():
        try:
            bank.session.commit()
        except sa.exc.IntegrityError:
            bank.session.rollback()

    commit_at(bank, place, commit)
    bank.route()(lambda: bank.add(None if bank.runs == 1 else 5) and {})
    assert [is_replay(bank.post()) for _ in range(3)] == [False, False, True]
    assert bank.amounts() == [5]


@pytest.mark.parametrize("testing", [True, False])
@pytest.mark.parametrize("has_committed", [True, False])
def test_a_hook_that_raises_after_the_answer(make_bank, testing, has_committed):
    bank = make_bank(TESTING=testing)
    failures = [LookupError]

    @bank.app.after_request
    def commit_or_fail(response):
        if failures:
            raise failures.pop()
        if response.status_code < 400:
            bank.session.commit()
        return response

    bank.route()(lambda: bank.pay() if has_committed else bank.add() and {})
    with suppress(LookupError):
        assert bank.post().status_code == 500
    assert (is_replay(bank.post()), bank.amounts()) == (has_committed, [5])


def test_a_success_whose_writes_the_app_lets_go_is_stored(bank):
    bank.route()(lambda: bank.add() and (bank.session.flush() or {}))
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert bank.amounts() == []


@pytest.mark.parametrize("before", ["nothing", "a change", "a flush", "a statement"])
@pytest.mark.parametrize("status", [404, 500])
def test_an_access_log_is_not_the_views_write(bank, before, status):
    @bank.app.before_request
    def note_arrival():
        if before == "a statement":
            bank.run("INSERT INTO payment (amount) VALUES (1)")
        elif before != "nothing":
            bank.add(1)
        if before == "a flush":
            bank.session.flush()

    bank.app.after_request(lambda response: bank.pay(2) and response)
    bank.route()(lambda: (str(bank.Payment.query.count()), status))
    assert [bank.post().status_code for _ in range(2)] == [status] * 2
    assert (bank.runs, bank.count("records")) == (2, 0)


def test_a_change_to_what_authentication_changed_is_the_views(bank):
    bank.sql("INSERT INTO payment (amount) VALUES (0)")
    loaded = []

    def touch():
        loaded.append(bank.session.get(bank.Payment, 1))
        loaded[-1].reference = str(len(loaded))

    def view():
        loaded[-1].amount += 1
        abort(400)

    bank.app.before_request(touch)
    bank.app.after_request(lambda response: bank.session.commit() or response)
    bank.route()(view)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert bank.amounts() == [1]


@pytest.mark.parametrize("place", PLACES)
def test_an_overtaken_attempt_is_stopped_at_a_later_commit(bank, place):
    gate = Gate()
    view = idempotent(lambda: gate.wait() or (bank.add() and {"late": "Late" in request.headers}))
    bank.app.post("/pay")(commit_at(bank, place, bank.session.commit)(view))
    with gate.holding(lambda: bank.post(headers=[("Late", "yes")])) as overtaken:
        bank.lapse_reservations()
        bank.post()
    assert (overtaken.result().json, bank.amounts()) == ({"late": False}, [5])
    assert bank.engine.pool.checkedout() == 0


def test_a_stream_writes_when_it_is_pulled_and_not_before(bank):
    @bank.route()
    @stream_with_context
    def view():
        yield "first"
        yield str(bank.pay()[0])

    response = bank.post()
    assert (bank.amounts(), problem(bank.post())[0]) == ([], 409)
    assert (response.text, bank.amounts()) == ("first{'id': 1}", [5])
    retry = bank.post()
    assert (retry.text, is_replay(retry), bank.amounts()) == (response.text, True, [5])


@pytest.mark.parametrize("writes", [False, True])
def test_a_stream_that_raises(bank, writes):
    @bank.route()
    @stream_with_context
    def view():
        yield str(writes and bank.pay())
        if bank.runs == 1:
            raise LookupError

    with pytest.raises(LookupError):
        bank.post().get_data()
    retry = bank.post()
    assert problem(retry) == UNKNOWN if writes else retry.text == "False"


@pytest.mark.databases("sqlite")
def test_a_short_stream_that_its_client_leaves_is_finished_for_the_retry(bank):
    bank.route()(lambda: bank.pay() and iter("abc"))
    bank.post().close()
    assert (bank.post().text, bank.runs) == ("abc", 1)


@pytest.mark.databases("sqlite")
def test_a_stream_that_a_hook_replaces_never_runs(bank):
    bank.app.after_request(lambda _: Response("instead"))
    bank.route()(lambda: (str(bank.sql("INSERT INTO payment (amount) VALUES (5)")) for _ in "a"))
    assert [bank.post().text for _ in range(2)] == ["instead"] * 2
    assert (bank.runs, bank.amounts()) == (2, [])


def commit_quietly(bank):
    try:
        bank.session.commit()
    except sa.exc.SQLAlchemyError:
        bank.session.rollback()


@pytest.mark.databases("postgresql")
def test_a_later_commit_that_fails_at_our_record_stores_no_success(bank):
    bank.app.teardown_request(lambda _: commit_quietly(bank))

    @bank.route()
    def view():
        bank.add()
        bank.session.flush()
        if bank.runs == 1:
            bank.pid = bank.run("SELECT pg_backend_pid()").scalar()
        return {}, 201

    @bank.app.after_request
    def lose_the_connection(response):
        if pid := vars(bank).pop("pid", None):
            bank.sql("SELECT pg_terminate_backend(:pid, 5000)", pid=pid)
        return response

    assert ([is_replay(bank.post()) for _ in range(2)], bank.amounts()) == ([False, False], [5])


@pytest.mark.databases("sqlite")
def test_a_later_commit_that_fails_before_a_stream_stores_no_success(bank):
    bank.app.after_request(lambda response: commit_quietly(bank) or response)
    bank.route()(lambda: bank.add(None if bank.runs == 1 else 5) and iter("ok"))
    bank.post().get_data()
    retry = bank.post()
    assert (retry.text, is_replay(retry), bank.amounts()) == ("ok", False, [5])


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("committer", ["ours", "a hook"])
def test_the_commit_of_an_aborted_transaction_stores_no_success(make_bank, committer):
    bank = make_bank(TESTING=False)
    if committer == "a hook":
        bank.app.after_request(lambda response: bank.session.commit() or response)

    @bank.route(commit=committer == "ours")
    def view():
        bank.add()
        bank.session.flush()
        if bank.runs == 1:
            with suppress(sa.exc.DBAPIError):  # Something optional.
                bank.run("SELECT 1 / 0")
        return {}, 201

    first = bank.post()
    assert (is_replay(bank.post()), bank.amounts()) == (False, [5])
    assert first.status_code == (500 if committer == "ours" else 201)


@pytest.mark.databases("sqlite", "postgresql")
@pytest.mark.parametrize("ending", ["the client leaves", "it raises when too large"])
def test_a_stream_that_never_gets_to_its_commit_is_no_success(make_bank, monkeypatch, ending):
    bank = make_bank(IDEMPOTENCY_MAX_RESPONSE_BYTES=2000)
    monkeypatch.setattr(streams, "PREFETCH_SECONDS", 0)  # As for an import of over 2 seconds.

    def progress():
        for amount in (1, 2, 3):
            bank.add(amount)
            bank.session.flush()
            yield "." * (1 if ending == "the client leaves" else 1500)
        if bank.runs == 1:
            raise LookupError
        bank.session.commit()

    bank.route()(lambda: stream_with_context(progress()))
    first = bank.post()
    with suppress(LookupError):
        first.close() if ending == "the client leaves" else first.get_data()
    retry = bank.post()
    retry.get_data()
    assert (retry.status_code, bank.amounts()) == (200, [1, 2, 3]), retry.text


def test_a_hooks_bulk_insert_does_not_pass_the_views_rows_off_as_its_own(bank):
    @bank.app.after_request
    def log_and_commit(response):
        bank.session.bulk_insert_mappings(bank.Payment, [{"amount": 0}])
        bank.session.commit()
        return response

    bank.route()(lambda: bank.add() and abort(500))
    assert [bank.post().status_code for _ in range(2)] == [500, 409]


def test_an_after_this_request_function_writes_for_the_view_after_a_failure_too(bank):
    bank.route()(
        lambda: after_this_request(lambda response: bank.pay() and response) and abort(500)
    )
    assert ([bank.post().status_code for _ in range(2)], bank.amounts()) == ([500, 409], [5])


def test_a_teardown_function_inside_a_stream_is_not_the_view(bank):
    bank.app.teardown_request(lambda _: commit_quietly(bank))

    @bank.route()
    @stream_with_context
    def view():
        bank.add(None if bank.runs == 1 else 5)
        yield "ok"

    answers = [(answer.text, is_replay(answer)) for answer in (bank.post() for _ in range(3))]
    assert (answers, bank.amounts()) == ([("ok", False), ("ok", False), ("ok", True)], [5])
