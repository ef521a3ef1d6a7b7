"""A deferred task is never dropped in silence, and never runs as another."""

from contextlib import nullcontext, suppress

import pytest
import sqlalchemy as sa
from flask import Flask, redirect
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, UsageError, attempt
from flask_idem.testing import run_tasks
from tests.support.bank import THREE, is_replay
from tests.tasks.test_keys import in_context
from tests.tasks.test_outbox import crediting

pytestmark = [pytest.mark.any_session, pytest.mark.databases("sqlite")]


@pytest.mark.databases(*THREE)
@pytest.mark.parametrize("key", ["key", None])
@pytest.mark.parametrize("atomic", [None, True])
def test_a_task_that_is_deferred_after_the_views_commit_runs(bank, atomic, key):
    credit = crediting(bank)
    bank.route(atomic=atomic, required=False)(lambda: bank.pay() and (credit.defer(6) or {}))
    assert [is_replay(bank.post(key=key)) for _ in range(1 + bool(key))] == [False, True][
        : 1 + bool(key)
    ]
    assert (bank.work(), bank.amounts()) == ((1, 0), [5, 6])


@pytest.mark.databases("postgresql")
def test_it_commits_with_the_outcome(bank):
    credit = crediting(bank)
    bank.route()(lambda: bank.pay() and (credit.defer(6) or {}))
    bank.post()
    written_by = "SELECT xmin::text FROM idempotency_{}"
    assert bank.sql(written_by.format("records")) == bank.sql(written_by.format("tasks"))


@pytest.mark.databases(*THREE)
@pytest.mark.parametrize("in_a_view", [True, False])
def test_a_task_that_an_on_commit_function_defers_runs(bank, in_a_view):
    credit = crediting(bank)

    def order():
        attempt.on_commit(lambda: credit.defer(6))
        return bank.pay()

    bank.route()(order)
    with bank.app.app_context():
        bank.post() if in_a_view else order()
    assert (bank.work(), bank.amounts()) == ((1, 0), [5, 6])


@pytest.mark.parametrize(
    "view",
    [
        lambda bank, defer: defer() or redirect("/"),
        lambda bank, defer: bank.pay() and (defer() or ("", 400)),
        lambda bank, defer: bank.pay() and bank.add(7) and (defer() or {}),
    ],
    ids=["with no commit", "with a refusal", "beside a write that is not committed"],
)
@pytest.mark.parametrize("testing", [False, True])
def test_any_other_drop_is_reported(make_bank, caplog, view, testing):
    bank = make_bank(TESTING=testing)
    credit = crediting(bank)
    bank.route()(lambda: view(bank, lambda: credit.defer(6)))
    with pytest.raises(UsageError, match="will not run") if testing else nullcontext():
        assert bank.post().status_code < 500
    errors = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert [message[:26] for message in errors] == ["Task 'credit' was deferred"]
    assert (bank.work(), 7 in bank.amounts()) == ((0, 0), False)


@pytest.mark.databases("postgresql", "psycopg2")
@pytest.mark.parametrize("testing", [False, True])
def test_the_commit_of_an_aborted_transaction_raises(make_bank, testing):
    bank = make_bank(TESTING=testing)
    credit = crediting(bank)
    with bank.app.app_context():
        credit.defer(6)
        with suppress(sa.exc.DataError):
            bank.run("SELECT 1 / 0")
        with pytest.raises(UsageError, match="Task 'credit' was lost"):
            bank.session.commit()
    assert bank.count("tasks") == 0


@pytest.mark.databases("postgresql", "psycopg2")
@pytest.mark.parametrize("options", [{}, {"key": 1}])
def test_a_defer_in_an_aborted_transaction_raises(bank, options):
    credit = crediting(bank).using(**options)
    with bank.app.app_context():
        with suppress(sa.exc.DataError):
            bank.run("SELECT 1 / 0")
        with pytest.raises(sa.exc.DBAPIError, match="aborted"):
            credit.defer(6)


def test_a_drop_does_not_hide_the_error_that_caused_it(bank, caplog):
    credit = crediting(bank)
    bank.route()(lambda: credit.defer(6) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        bank.post()
    assert "will not run" in caplog.text


def test_a_rollback_drops_it_quietly(bank, caplog):
    credit = crediting(bank)
    bank.route("/ours", commit=True)(lambda: credit.defer(1) or ("", 400))

    @bank.route(required=False)
    def view():
        credit.defer(2)
        bank.session.rollback()
        with suppress(LookupError), bank.session.begin_nested():
            with bank.session.begin_nested():
                credit.defer(3)
            raise LookupError
        return {}

    bank.post("/ours", key="ours"), bank.post(), bank.post(key=None)
    assert (caplog.text, bank.work()) == ("", (0, 0))


def test_a_deferred_tasks_result_is_ignored(bank):
    calls = []
    in_context(bank, bank.task(lambda: calls.append(1) or object(), name="call_out").defer)
    assert (bank.work(), calls) == ((1, 0), [1])


def settling(settled, currency):
    def settle():
        settled.append(currency)

    return settle


def test_two_closures_of_one_factory_are_refused(bank):
    settled = []
    euros = bank.task(settling(settled, "EUR"))
    with pytest.raises(UsageError, match="Two tasks are named 'settle'"):
        bank.task(settling(settled, "USD"))
    dollars = bank.task(settling(settled, "USD"), name="settle dollars")
    in_context(bank, lambda: euros.defer() or dollars.defer())
    assert (bank.work(), sorted(settled)) == ((2, 0), ["EUR", "USD"])


@pytest.fixture
def create_app(tmp_path):
    """An app factory around one extension. It calls `before` and `after` around `init_app`."""
    db, apps = SQLAlchemy(), []
    idem = Idempotency(db, scope=str)

    def create(before=dict, after=dict):
        apps.append(app := Flask(__name__))
        url = f"sqlite:///{tmp_path}/{len(apps)}.db"
        app.config.update(SQLALCHEMY_DATABASE_URI=url, IDEMPOTENCY_POLL_SECONDS=0)
        db.init_app(app)
        first, _, second = before(), idem.init_app(app), after()
        with app.app_context():
            db.create_all()
        return app, first, second

    create.db, create.idem = db, idem
    yield create
    for app in apps:
        idem.close(app)


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_app_factory_declares_its_task_for_each_app(create_app, when):
    settled, made = [], []
    for name in ("first", "second"):
        app, *tasks = create_app(
            **{when: lambda name=name: create_app.idem.task(settling(settled, name))}
        )
        made.append((app, tasks[when == "after"]))
    for app, task in made:
        with app.app_context():
            task.defer()
            create_app.db.session.commit()
        run_tasks(app)
    assert settled == ["first", "second"]


def test_closures_on_either_side_of_init_app_do_not_run_as_each_other(create_app):
    declare = lambda currency: lambda: create_app.idem.task(settling([], currency))  # noqa: E731
    app, euros, _ = create_app(declare("EUR"), declare("USD"))
    with app.app_context(), pytest.raises(UsageError, match="Two tasks are named 'settle'"):
        euros.defer()
