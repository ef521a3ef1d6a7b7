"""An app's own tests, each inside a transaction that is rolled back."""

import json
import re
from contextlib import ExitStack, suppress

import pytest
import sqlalchemy as sa
from flask import abort, request

from flask_idem import GiveUp, attempt
from flask_idem.jobs.sweep import sweep
from flask_idem.lifecycle import runtime
from flask_idem.testing import expire_keys, run_tasks
from tests.support.bank import THREE, UNKNOWN, ignoring_result, is_replay, problem
from tests.support.processes import wait_until
from tests.support.servers import PROJECT
from tests.tasks.test_giving_up import CLOSED, Payouts
from tests.tasks.test_keys import in_context

pytestmark = [pytest.mark.any_session, pytest.mark.databases("memory", *THREE)]


def engines_replaced(bank, connection, monkeypatch):
    """Flask-SQLAlchemy's recipe, or its like for a plain factory."""
    if bank.sessions != "db":
        monkeypatch.setitem(bank.db.sessionmaker.kw, "bind", connection)
        return
    with bank.app.app_context():
        monkeypatch.setitem(bank.db.engines, None, connection)


def session_replaced(bank, connection, monkeypatch):
    """SQLAlchemy's."""
    if bank.sessions != "db":
        monkeypatch.setitem(bank.db.sessionmaker.kw, "join_transaction_mode", "create_savepoint")
        engines_replaced(bank, connection, monkeypatch)
        return
    factory = sa.orm.sessionmaker(connection, join_transaction_mode="create_savepoint")
    bank.session = bank.db.session = sa.orm.scoped_session(factory)


@pytest.fixture(params=[engines_replaced, session_replaced])
def recipe(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["own contexts", "pushed context"])
def amounts(request, bank, recipe):
    """Encloses the test, and gives a function that reads the rows."""
    bank.app.before_request(ignoring_result(lambda: bank.session.get(bank.Payment, 0)))
    with ExitStack() as stack:
        connection = stack.enter_context(bank.engine.connect())
        stack.callback(connection.begin().rollback)
        connection.execute(sa.insert(bank.Payment).values(amount=1))
        recipe(bank, connection, stack.enter_context(pytest.MonkeyPatch.context()))
        if request.param:
            stack.enter_context(bank.app.app_context())
        yield lambda: sorted(connection.scalars(sa.select(bank.Payment.amount)))
    assert (bank.amounts(), bank.count("records"), bank.count("reservations")) == ([], 0, 0)


def test_each_mode_acts_as_it_does_in_production(bank, amounts):
    def answer():
        return {} if request.json == 200 else abort(request.json)

    def twice(path, status):
        first, retry = (bank.post(path, key=f"{path}{status}", json=status) for _ in range(2))
        assert first.status_code == status
        return "replay" if is_replay(retry) else retry.status_code

    bank.route("/read")(lambda: bank.Payment.query.count() and (bank.session.commit() or answer()))
    bank.route("/real")(lambda: bank.pay(2) and answer())
    bank.route("/held", atomic=True)(lambda: bank.pay(3) and answer())
    bank.route("/ours", commit=True)(lambda: bank.add(4) and (bank.session.flush() or answer()))
    bank.route("/step")(lambda: attempt.step("pay", lambda: bank.pay(5)) and answer())
    bank.route("/case", atomic=False)(answer)
    paths = ["/read", "/real", "/held", "/ours", "/step", "/case"]
    assert [twice(path, 200) for path in paths] == ["replay"] * 6
    assert amounts() == [1, 2, 3, 4, 5]
    assert [twice(path, 500) for path in paths] == [500, 409, 500, 500, 500, 409]
    assert amounts() == [1, 2, 2, 3, 4, 5, 5]
    assert problem(bank.post("/real", key="/real500", json=500)) == UNKNOWN


@pytest.mark.databases("postgresql")
def test_the_helpers_commands_and_domain_keys_see_the_tests_records(bank, amounts):
    bank.route(commit=True)(lambda: [bank.idem.once("pay", 1, lambda: bank.add() and 1).ran])
    assert bank.post().json == [True]
    assert json.loads(bank.cli("stats", "--json").stdout)["outcomes"] == 1
    assert expire_keys(bank.app) == 1
    assert (bank.post().json, amounts()) == ([False], [1, 5])


@pytest.mark.databases("sqlite")
def test_dropping_the_tables_logs_nothing(make_bank, caplog, monkeypatch):
    bank, sweeps = make_bank(IDEMPOTENCY_SWEEP_SECONDS=0.02), []
    bank.route()(bank.pay)
    bank.post()
    with bank.app.app_context():
        bank.db.drop_all()
    monkeypatch.setattr(runtime, "sweep", lambda *arguments: sweeps.append(1) or sweep(*arguments))
    wait_until(lambda: len(sweeps) > 1)
    assert caplog.text == ""


@pytest.fixture
def payouts(bank):
    return Payouts(bank)


@pytest.mark.parametrize("error", [TimeoutError, CLOSED])
@pytest.mark.parametrize("way", ["view", "call", "defer"])
def test_a_task_that_fails_after_a_step_keeps_the_test(bank, payouts, amounts, error, way):
    payouts.errors.append(error)
    bank.route()(lambda: payouts.task(5) or {})
    keyed = payouts.task.using(key=1)
    with suppress(TimeoutError, GiveUp):
        bank.post() if way == "view" else in_context(bank, getattr(keyed, way, keyed), 5)
    run_tasks(bank.app)
    assert amounts() == ([-5, 1, 5] if error is CLOSED else [-5, 1, 1])


def test_few_files_know_of_a_tests_transaction():
    mentions = re.compile(r"\b(is_)?enclos(ing|ed|ure)\b|Enclos|test's (transaction|connection)")
    files = (PROJECT / "flask_idem").rglob("*.py")
    assert len([path for path in files if mentions.search(path.read_text())]) <= 10
