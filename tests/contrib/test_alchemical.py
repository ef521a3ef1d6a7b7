"""Alchemical gives us its sessionmaker, and keeps another session of its own in `db.session`."""

from contextlib import nullcontext

import pytest
import sqlalchemy as sa
from alchemical.flask import Alchemical
from flask import Flask, request
from sqlalchemy.orm import DeclarativeBase

from flask_idem import Idempotency, UsageError
from flask_idem.testing import run_tasks
from tests.support.bank import KEY, UNKNOWN, Bank, caller, is_replay, problem

pytestmark = pytest.mark.databases("sqlite", "postgresql")

with_and_without_autocommit = pytest.mark.parametrize("autocommit", [False, True])
in_either_session = pytest.mark.parametrize("opener", ["db.begin()", "db.session"])


class AlchemicalBank(Bank):
    def __init__(self, url, autocommit):
        class Base(DeclarativeBase):
            __metadatas__ = {}  # noqa: RUF012

        self.app = app = Flask(__name__)
        app.config.update(ALCHEMICAL_DATABASE_URL=url, ALCHEMICAL_AUTOCOMMIT=autocommit)
        app.config.update(TESTING=True, IDEMPOTENCY_SWEEP_SECONDS=0, IDEMPOTENCY_POLL_SECONDS=0)
        self.db = db = Alchemical(app, model_class=Base)
        db.Model.__metadatas__ = {}  # Otherwise every app in the process shares one.

        class Payment(db.Model):
            id = sa.Column(sa.Integer, primary_key=True)
            amount = sa.Column(sa.Integer, nullable=False)

        self.idem = Idempotency(db.Session, metadata=db.Model.metadata, scope=caller, app=app)
        self.mails = []
        self.mail = self.idem.task(lambda: self.mails.append(1), name="mail")
        db.create_all()
        self.Payment, self.engine, self.engines = Payment, db.get_engine(), db.engines
        self.runs = 0

    @property
    def session(self):
        return self.db.session

    def transact(self, opener, work):
        """Call `work` with a session, and have that committed as an Alchemical app would."""
        if opener == "db.begin()":
            with self.db.begin() as session:
                work(session)
        else:
            work(self.db.session)
            if not self.app.config["ALCHEMICAL_AUTOCOMMIT"]:
                self.db.session.commit()

    def add_to(self, session):
        session.add(self.Payment(amount=5))


@pytest.fixture
def autocommit():
    return False


@pytest.fixture
def bank(database_url, autocommit):
    bank = AlchemicalBank(database_url, autocommit)
    yield bank
    bank.close()


@in_either_session
@with_and_without_autocommit
def test_a_view_pays_once(bank, opener):
    bank.route()(lambda: bank.transact(opener, bank.add_to) or ({}, 201))
    first, retry = bank.post(), bank.post()
    assert (first.status_code, retry.status_code, is_replay(retry)) == (201, 201, True)
    assert (bank.amounts(), bank.runs, bank.cases()) == ([5], 1, [])


@in_either_session
@with_and_without_autocommit
def test_a_failure_after_the_commit_is_a_case(bank, opener):
    bank.route()(lambda: bank.transact(opener, bank.add_to) or ({}, 500))
    assert (bank.post().status_code, problem(bank.post())) == (500, UNKNOWN)
    assert (bank.amounts(), len(bank.cases())) == ([5], 1)


@in_either_session
@with_and_without_autocommit
def test_a_failure_before_the_commit_frees_the_key(bank, opener):
    def work(session):
        bank.add_to(session)
        session.flush()
        if bank.runs == 1:
            raise LookupError

    bank.route()(lambda: bank.transact(opener, work) or ({}, 201))
    with pytest.raises(LookupError):
        bank.post()
    assert (bank.post().status_code, bank.amounts(), bank.cases()) == (201, [5], [])


@pytest.mark.parametrize("autocommit", [True])
def test_no_success_is_stored_if_the_commit_in_teardown_fails(bank):
    bank.route()(lambda: bank.add(None if bank.runs == 1 else 5) and ({}, 201))
    with pytest.raises(sa.exc.IntegrityError):
        bank.post()
    retry = bank.post()
    assert (retry.status_code, is_replay(retry), bank.amounts()) == (201, False, [5])


@in_either_session
@with_and_without_autocommit
@pytest.mark.parametrize("passes_it", [False, True])
def test_once_needs_the_session(bank, opener, passes_it):
    def work(session):
        options = {"session": session} if passes_it else {}
        bank.idem.once("paid", "event", lambda: bank.add_to(session), **options)

    bank.plain_route()(lambda: bank.transact(opener, work) or {})
    for _ in range(3):
        with nullcontext() if passes_it else pytest.raises(UsageError, match="session="):
            bank.post("/plain")
    assert (bank.amounts(), bank.count("records")) == (([5], 1) if passes_it else ([], 0))


@in_either_session
@with_and_without_autocommit
def test_a_task_commits_with_the_session_that_it_is_given(bank, opener):
    def work(session):
        bank.add_to(session)
        bank.mail.using(session=session).defer()
        if request.json == "fail":
            raise LookupError

    bank.route()(lambda: bank.transact(opener, work) or ({}, 201))
    with pytest.raises(LookupError):
        bank.post(key="failing", json="fail")
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert (run_tasks(bank.app), bank.mails, bank.amounts()) == (1, [1], [5])


@with_and_without_autocommit
@pytest.mark.parametrize("key", [KEY, None])
@pytest.mark.parametrize("flushes", [False, True])
def test_commit_true_refuses_a_row_in_alchemicals_own_session(bank, key, flushes):
    bank.app.testing = False  # The refusal is then a 500, as it is in production.
    bank.app.errorhandler(500)(lambda error: (str(error.original_exception), 500))

    @bank.route(commit=True, required=False)
    def view():
        bank.add()
        flushes and bank.db.session.flush()
        return {}, 201

    assert "has left changes" in bank.post(key=key).text
    assert (bank.amounts(), bank.count("records")) == ([], 0)


@with_and_without_autocommit
def test_commit_true_works_through_our_session(bank):
    @bank.route(commit=True)
    def view():
        bank.db.session.scalars(bank.Payment.select()).all()
        bank.add_to(bank.idem.session)
        bank.mail.defer()
        return {}, 500 if bank.runs == 1 else 201

    assert [bank.post().status_code for _ in range(3)] == [500, 201, 201]
    assert (bank.runs, bank.amounts(), run_tasks(bank.app)) == (2, [5], 1)
