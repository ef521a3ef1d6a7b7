"""SQLAlchemy-Continuum writes its versions through a second session on the app's connection."""

from contextlib import suppress

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles, deregister
from sqlalchemy.orm import Session, configure_mappers
from sqlalchemy_continuum import VersioningManager, make_versioned, remove_versioning

from flask_idem import attempt
from flask_idem.testing import run_tasks
from tests.support.bank import THREE, is_replay

pytestmark = pytest.mark.databases(*THREE)

INSERTED, UPDATED = 0, 1

# Importing Continuum changes BIGINT on SQLite for the whole process, and so for other tests.
deregister(sa.BigInteger)


@pytest.fixture(autouse=True)
def _continuums_integers():
    compiles(sa.BigInteger, "sqlite")(lambda *_, **__: "INTEGER")
    yield
    deregister(sa.BigInteger)


@pytest.fixture
def manager():
    """Continuum listens to every mapper, session and engine, so this stops it after each test."""
    manager = VersioningManager()
    make_versioned(manager=manager, user_cls=None)
    yield manager
    remove_versioning(manager=manager)
    assert not sa.event.contains(Session, "before_flush", manager.before_flush)
    assert not sa.event.contains(sa.Engine, "rollback", manager.clear_connection)


@pytest.fixture
def bank(manager, make_bank):
    """The payments of this bank are versioned."""
    bank = make_bank(create_tables=False)

    class VersionedPayment(bank.db.Model):
        __tablename__ = "versioned"
        __versioned__ = {}  # noqa: RUF012
        id = sa.Column(sa.Integer, primary_key=True)
        amount = sa.Column(sa.Integer, nullable=False)

    configure_mappers()
    bank.Payment = VersionedPayment
    bank.db.metadata.create_all(bank.engine)
    return bank


def versions(bank):
    query = "SELECT operation_type, amount FROM versioned_version ORDER BY transaction_id, id"
    return [tuple(row) for row in bank.sql(query)]


def assert_paid(bank, *amounts):
    """Check that exactly these payments are committed, and that each has its one version."""
    assert [row.amount for row in bank.sql("SELECT * FROM versioned ORDER BY id")] == [*amounts]
    assert versions(bank) == [(INSERTED, amount) for amount in amounts]


def write(bank, amount=5):
    payment = bank.add(amount)
    bank.session.flush()
    return payment.id


@pytest.mark.parametrize("commits", [False, True])
def test_on_commit_mails_only_for_a_write_that_commits(bank, commits):
    mails = []

    @bank.route()
    def view():
        bank.pay(1)
        write(bank)
        attempt.on_commit(lambda: mails.append(1))
        bank.session.commit() if commits else bank.session.rollback()
        return {}, 201

    bank.post()
    assert mails == [1] * commits
    assert_paid(bank, *([1, 5] if commits else [1]))


def test_a_lone_task_commits_no_abandoned_write(bank):
    bank.app.testing = False  # The dropped task is then logged, and not raised.
    mail = bank.task(lambda: None, name="mail")

    @bank.route()
    def view():
        bank.pay(1)
        write(bank)
        mail.defer()
        return {}, 201

    bank.post()
    assert_paid(bank, 1)
    assert bank.count("tasks") == 0


@pytest.mark.parametrize("commits", [False, True])
def test_resolve_commits_with_its_repair_or_not_at_all(bank, commits):
    bank.route()(lambda: bank.pay() and ("", 500))
    bank.post()
    (case,) = bank.cases()
    with bank.app.app_context():
        write(bank, -5)
        bank.idem.resolve(case["id"], free=True)
        bank.session.commit() if commits else bank.session.rollback()
    assert len(bank.cases()) == (not commits)
    assert_paid(bank, *([5, -5] if commits else [5]))


def test_once_commits_or_rolls_back_with_its_version(bank):
    for ending in ("rollback", "commit", "commit"):
        with bank.app.app_context():
            bank.idem.once("award", 1, lambda: write(bank))
            getattr(bank.session, ending)()
    assert_paid(bank, 5)


def test_a_deferred_task_follows_its_write_and_is_versioned_too(bank):
    fee = bank.task(lambda amount: write(bank, amount), name="fee")

    @bank.route()
    def view():
        write(bank, 4)
        fee.defer(-4)
        bank.session.rollback()
        fee.defer(-5)
        return bank.pay(5)

    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert run_tasks(bank.app) == 1
    assert_paid(bank, 5, -5)


def test_a_retry_skips_the_step_that_has_its_version(bank):
    def second():
        write(bank, 2)
        if bank.runs == 1:
            raise LookupError

    @bank.route()
    def view():
        attempt.step("first", lambda: write(bank, 1))
        attempt.step("second", second)
        return {}, 201

    with pytest.raises(LookupError):
        bank.post()
    assert_paid(bank, 1)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert_paid(bank, 1, 2)


@pytest.mark.parametrize("mode", ["commit", "atomic"])
def test_a_failure_leaves_no_version_and_its_retry_leaves_one(bank, mode):
    @bank.route(**{mode: True})
    def view():
        bank.pay() if mode == "atomic" else write(bank)
        return {}, 500 if bank.runs == 1 else 201

    assert bank.post().status_code == 500
    assert_paid(bank)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert_paid(bank, 5)


def revise(bank):
    """Commit a payment of 1, and change it to 2, 3 and 4, of which the 3 is rolled back."""
    payment = bank.add(1)
    bank.session.commit()
    for amount, ending in [(2, "commit"), (3, "rollback"), (4, "commit")]:
        payment.amount = amount
        bank.session.flush()
        getattr(bank.session, ending)()
    return {}, 201


def test_each_commit_of_a_view_makes_a_version_as_without_a_guard(bank):
    bank.plain_route()(lambda: revise(bank))
    bank.route()(lambda: revise(bank))
    assert [bank.post(path).status_code for path in ("/plain", "/pay", "/pay")] == [201] * 3
    assert versions(bank) == [(INSERTED, 1), (UPDATED, 2), (UPDATED, 4)] * 2


def test_a_rollback_between_held_commits_leaves_no_version(bank, manager):
    bank.route(atomic=True)(lambda: revise(bank))
    assert bank.post().status_code == 201
    assert versions(bank)[-2:] == [(UPDATED, 2), (UPDATED, 4)]
    assert not manager.units_of_work


@pytest.mark.parametrize("failing", ["once", "keyed call"])
def test_a_write_after_a_caught_failure_has_its_version(bank, failing):
    def fail():
        write(bank, 2)
        raise LookupError

    task = bank.task(fail)
    with bank.app.app_context():
        with suppress(LookupError):
            bank.idem.once("award", 1, fail) if failing == "once" else task.using(key=1)()
        bank.pay(3)
    assert_paid(bank, 3)
