"""A retry settles its own case with `recover`, which only looks."""

import re
from contextlib import suppress
from functools import wraps

import pytest
import sqlalchemy as sa
from flask import abort, after_this_request, redirect, render_template_string, request, session
from flask.views import MethodView

from flask_idem import UsageError, attempt, idempotent, outcome_reached, policies
from flask_idem.testing import check_endpoint
from tests.support.bank import THREE, UNKNOWN, Gate, is_replay, problem

pytestmark = pytest.mark.databases(*THREE)


@pytest.fixture
def bank(make_bank):
    return make_bank(TESTING=False, SECRET_KEY="secret")


def found(case):
    return {"id": int(case.commits[0]["payment"][0])}, 201


def with_a_case(bank, recover, **options):
    @bank.route(recover=recover, **options)
    def view():
        bank.pay()
        raise LookupError

    failure = bank.post()
    assert (failure.status_code, failure.headers["Retry-After"]) == (500, "1")


def history(bank):
    with bank.app.app_context():
        return [(entry.action, entry.by) for entry in bank.idem.history()]


@pytest.mark.any_session
@pytest.mark.parametrize("options", [{}, {"commit": True}])
def test_its_answer_is_stored_and_closes_the_case(bank, options):
    calls = []
    with_a_case(bank, lambda case: calls.append(1) or found(case), **options)
    retry, again = bank.post(), bank.post()
    assert (retry.status_code, retry.json, again.json) == (201, {"id": 1}, {"id": 1})
    assert (is_replay(again), calls, bank.amounts(), bank.cases()) == (True, [1], [5], [])
    assert history(bank) == [("answer", "recover")]


def test_it_is_not_called_without_a_case_or_for_another_request(bank):
    calls = []
    with_a_case(bank, calls.append)
    assert bank.post(json={"amount": 6}).status_code == 422
    assert bank.post(caller="bob").status_code == 500
    assert calls == []


@pytest.mark.parametrize(
    "recover",
    [lambda _: None, lambda _: {}, lambda _: ("", 503), lambda _: abort(404), lambda _: 1 / 0],
)
def test_no_answer_leaves_the_case(bank, recover):
    with_a_case(bank, recover)
    before = bank.cases()
    assert [problem(bank.post()) for _ in range(2)] == [UNKNOWN] * 2
    assert (bank.cases(), bank.amounts(), history(bank)) == (before, [5], [])


@pytest.mark.parametrize(
    "deed",
    ["add", "flush", "commit", "connection", "step", "call", "defer", "once", "free", "on_commit"],
)
def test_whatever_it_tries_to_do_is_refused_even_if_it_catches_that(bank, caplog, deed):
    task = bank.task(lambda: bank.add(9) and None, name="pay")

    def on_a_connection():
        with bank.engine.begin() as connection:
            connection.execute(sa.text("INSERT INTO payment (amount) VALUES (9)"))

    deeds = {
        "add": lambda: bank.add(9),
        "flush": lambda: (bank.add(9), bank.session.flush()),
        "commit": lambda: bank.pay(9),
        "connection": on_a_connection,
        "step": lambda: attempt.step("pay", lambda: bank.add(9) and None),
        "call": task,
        "defer": lambda: (task.defer(), bank.session.commit()),
        "once": lambda: (bank.idem.once("pay", 1, lambda: None), bank.session.commit()),
        "free": lambda: attempt.free(),
        "on_commit": lambda: attempt.on_commit(lambda: bank.pay(9)),
    }

    def recover(case):
        with suppress(Exception):
            deeds[deed]()
        return found(case)

    bank.app.after_request(lambda response: bank.session.commit() or response)
    with_a_case(bank, recover)
    assert problem(bank.post()) == UNKNOWN
    assert (bank.amounts(), len(bank.cases()), bank.count("tasks")) == ([5], 1, 0)
    assert "only looks" in caplog.text


def test_a_refusal_is_stored_without_cookies_or_session_changes(bank):
    def recover(_case):
        session["paid"] = True
        return {"error": "declined"}, 402, {"Set-Cookie": "a=b"}

    with_a_case(bank, recover, on_refusal="keep")
    retry, again = bank.post(), bank.post()
    assert (retry.status_code, again.status_code, is_replay(again)) == (402, 402, True)
    assert "Set-Cookie" not in again.headers


def test_its_secrets_are_not_stored(bank):
    with_a_case(bank, lambda _: ({"token": "hunter2"}, 201), secrets=["token"])
    assert (bank.post().json, b"hunter2" in bank.stored_bytes()) == ({"token": "hunter2"}, False)
    assert "hunter2" not in bank.post().text


def test_it_may_answer_with_a_stream(bank):
    with_a_case(bank, lambda _: (iter(["a", "b"]), 201))
    assert [bank.post().text for _ in range(2)] == ["ab", "ab"]
    assert bank.cases() == []


@pytest.mark.parametrize("is_async", [False, True])
def test_an_async_view(bank, is_async):
    async def found_later(case):
        return found(case)

    @bank.app.post("/pay")
    @idempotent(recover=found_later if is_async else found)
    async def view():
        bank.pay()
        raise LookupError

    assert [bank.post().status_code for _ in range(3)] == [500, 201, 201]
    assert bank.amounts() == [5]


def test_a_form_is_sent_to_the_page_that_it_finds(bank):
    @bank.route(policy=policies.FORM, recover=lambda _: redirect("/receipt", 303))
    def view():
        bank.pay()
        raise LookupError

    bank.app.get("/")(lambda: render_template_string("{{ idempotency_field() }}"))
    client = bank.app.test_client()
    name, value = re.search('name="(.*?)" value="(.*?)"', client.get("/").text).groups()
    sent = [client.post("/pay", data={name: value}, headers={"Caller": "ann"}) for _ in range(3)]
    assert [each.status_code for each in sent] == [500, 303, 303]
    assert (sent[-1].location, bank.amounts(), bank.cases()) == ("/receipt", [5], [])


def test_decorators_above_take_its_result_and_those_beneath_do_not_run(bank):
    def wrapping(name):
        return lambda view: wraps(view)(lambda: {name: view()})

    @bank.app.post("/pay")
    @wrapping("above")
    @idempotent(recover=lambda _: {"id": 1})
    @wrapping("beneath")
    def view():
        bank.pay()
        raise LookupError

    assert bank.post().status_code == 500
    assert [bank.post().json for _ in range(2)] == [{"above": {"id": 1}}] * 2


def test_at_most_once_it_asks_the_provider(bank):
    sent = []

    @bank.route(atomic=False, recover=lambda case: case.key in sent and ({"sent": True}, 201))
    def view():
        sent.append(request.headers["Idempotency-Key"])
        raise LookupError

    assert [bank.post().status_code for _ in range(3)] == [500, 201, 201]
    assert len(sent) == 1


@pytest.mark.databases("postgresql", "mariadb")
def test_a_frozen_attempt_cannot_write_after_its_recovery(bank):
    gate = Gate()

    @bank.route(recover=found)
    def view():
        bank.pay()
        gate.wait()
        return bank.pay(6)

    with gate.holding(bank.post) as frozen:
        bank.lapse_reservations()
        assert bank.post().json == {"id": 1}
    assert (frozen.result().json, bank.amounts()) == ({"id": 1}, [5])


@pytest.mark.databases("postgresql", "mariadb")
def test_an_operator_and_a_recovery_agree_on_one_answer(bank):
    gate = Gate()
    with_a_case(bank, lambda case: gate.wait() or found(case))
    (case,) = bank.cases()
    with gate.holding(bank.post) as recovery:
        bank.lapse_reservations()
        with bank.app.app_context():
            bank.idem.resolve(case["id"], status=200, body={"by": "hand"}, by="ann", reason="Paid.")
    assert recovery.result().json == bank.post().json == {"by": "hand"}
    assert history(bank) == [("answer", "ann")]


def test_its_outcome_has_a_kind_of_its_own(bank):
    with_a_case(bank, found)
    kinds = []
    with outcome_reached.connected_to(lambda _, outcome: kinds.append(outcome.kind)):
        bank.post(), bank.post()
    assert kinds == ["recovered", "replayed"]


def test_protect_does_not_take_it(bank):
    with pytest.raises(UsageError, match="@idempotent"):
        bank.idem.protect(bank.app, recover=found)


@pytest.mark.parametrize(
    ("recover", "finding"),
    [
        (lambda case: len(case.commits) == 2 and found(case), None),
        (found, "success after commit 1 of 2"),
        (lambda _: None, "after the last commit"),
        (lambda case: len(case.commits) == 2 and ({"paid": True}, 201), "after the last commit"),
    ],
)
def test_check_endpoint_tries_it_after_each_commit(make_bank, recover, finding):
    bank = make_bank()
    bank.route(recover=recover)(lambda: (bank.pay(), bank.pay()) and ({"id": 1}, 201))
    if finding:
        with pytest.raises(AssertionError, match=finding):
            check_endpoint(bank.app.test_client(), "/pay", headers={"Caller": "ann"})
    else:
        assert "recover" in str(
            check_endpoint(bank.app.test_client(), "/pay", headers={"Caller": "ann"})
        )
    assert bank.cases() == []


@pytest.mark.parametrize("when", ["refusal", "bare_except"])
def test_a_retrying_decorator_does_not_run_the_view_in_a_recovery(bank, when):
    sent = []

    def retrying(view):
        @wraps(view)
        def wrapper():
            if when == "refusal":
                result = view()
                return view() if result[1] == 409 else result
            try:
                return view()
            except LookupError:
                raise
            except BaseException:
                return view()

        return wrapper

    @bank.app.post("/pay")
    @retrying
    @idempotent(atomic=False, recover=lambda _: when == "refusal" and ({"busy": 1}, 409))
    def view():
        sent.append(1)
        if len(sent) == 1:
            raise LookupError
        return {"paid": len(sent)}, 201

    statuses = [bank.post().status_code for _ in range(3)]
    assert sent == [1], statuses


def test_a_decorators_exception_after_recover_leaves_the_case(bank):
    class Invalid(Exception):
        pass

    def serialised(view):
        @wraps(view)
        def wrapper():
            view()
            raise Invalid

        return wrapper

    bank.app.errorhandler(Invalid)(lambda _: ({"error": "invalid"}, 400))

    @bank.app.post("/pay")
    @serialised
    @idempotent(recover=found)
    def view():
        bank.pay()
        raise LookupError

    bank.post()
    assert (problem(bank.post()), len(bank.cases())) == (UNKNOWN, 1)


@pytest.mark.parametrize("body", [None, False])
def test_a_status_beside_nothing_leaves_the_case(bank, body):
    with_a_case(bank, lambda _: (body, 201))
    assert (problem(bank.post()), len(bank.cases())) == (UNKNOWN, 1)


def test_only_the_outermost_guard_takes_it(bank):
    class Pay(MethodView):
        decorators = (idempotent,)

        @idempotent(recover=found)
        def post(self):
            return bank.pay()

    with pytest.raises(UsageError, match="outermost @idempotent"):
        bank.app.add_url_rule("/pay", view_func=Pay.as_view("pay"))


def test_nor_does_it_write_by_a_callback_that_it_registers_later(bank):
    def recover(case):
        after_this_request(lambda response: attempt.on_commit(lambda: bank.pay(9)) and response)
        return found(case)

    with_a_case(bank, recover)
    bank.post()
    assert (bank.amounts(), len(bank.cases())) == ([5], 1)
