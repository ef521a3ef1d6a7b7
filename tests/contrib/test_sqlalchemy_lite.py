"""Flask-SQLAlchemy-Lite as `db`, and `metadata=`."""

import subprocess
import sys

import flask_sqlalchemy
import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy_lite import SQLAlchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from flask_idem import Idempotency, UsageError, attempt
from flask_idem.testing import check_endpoint
from tests.support.bank import THREE, UNKNOWN, Bank, Gate, is_replay, problem

pytestmark = pytest.mark.databases("sqlite")


class Model(DeclarativeBase):
    pass


class Payment(Model):
    __tablename__ = "payment"
    id: Mapped[int] = mapped_column(primary_key=True)
    amount: Mapped[int]


class LiteBank(Bank):
    Payment = Payment

    def __init__(self, url):
        url = sa.make_url(url)
        self.app = Flask(__name__)
        self.app.config.update(TESTING=True, SQLALCHEMY_ENGINES={"default": url})
        if name := {"sqlite": "sqlite+aiosqlite", "postgresql+psycopg": url.drivername}.get(
            url.drivername
        ):
            # Each async view has an event loop of its own, which a pooled connection would outlive.
            options = {"url": url.set(drivername=name), "poolclass": sa.NullPool}
            self.app.config["SQLALCHEMY_ASYNC_ENGINES"] = {"default": options}
        self.db = db = SQLAlchemy(self.app)
        self.idem = Idempotency(db, metadata=Model.metadata, scope=lambda: 1, app=self.app)
        with self.app.app_context():
            self.engines, self.engine = db.engines, db.engine
        Model.metadata.create_all(self.engine)
        self.runs = 0

    @property
    def session(self):
        return self.db.session


@pytest.fixture
def bank(database_url):
    bank = LiteBank(database_url)
    yield bank
    bank.close()


@pytest.mark.databases("memory", *THREE)
def test_each_mode(bank):
    bank.route("/real")(lambda: bank.pay(1))
    bank.route("/held", atomic=True)(lambda: bank.pay(2))
    bank.route("/ours", commit=True)(lambda: bank.add(3) and ({}, 201))
    for path in ("/real", "/held", "/ours"):
        first, retry = bank.post(path, key=path), bank.post(path, key=path)
        assert (first.status_code, is_replay(retry), retry.json) == (201, True, first.json)
    assert bank.amounts() == [1, 2, 3]


@pytest.mark.databases(*THREE)
def test_a_failure_after_the_commit(bank):
    bank.route("/real")(lambda: bank.pay(1) and ("", 500))
    bank.route("/held", atomic=True)(lambda: bank.pay(2) and ("", 500))
    for path, retried in (("/real", 409), ("/held", 500)):
        assert [bank.post(path, key=path).status_code for _ in range(2)] == [500, retried]
    assert bank.amounts() == [1]


def test_the_fence(bank):
    gate = Gate()
    bank.route()(lambda: gate.wait() or bank.pay())
    with gate.holding(bank.post) as overtaken:
        bank.lapse_reservations()
        successor = bank.post()
    assert (overtaken.result().json, bank.amounts()) == (successor.json, [5])


def test_steps_domain_keys_and_callbacks(bank):
    sent = []

    @bank.route()
    def view():
        attempt.step("hold", lambda: bank.add(1).amount)
        if bank.runs == 1:
            return "", 500
        bank.idem.once("award", 1, lambda: bank.add(2).amount)
        attempt.on_commit(lambda: sent.append(bank.amounts()))
        return bank.pay(3)

    assert [bank.post().status_code for _ in range(3)] == [500, 201, 201]
    assert sent == [[1, 2, 3]]


def test_a_write_by_a_named_session_keeps_the_key(bank):
    @bank.route()
    def view():
        with bank.db.get_session("other").begin() as transaction:
            transaction.session.add(Payment(amount=5))
        return "", 500

    assert bank.post().status_code == 500
    assert problem(bank.post()) == UNKNOWN


def route_async_writes(bank, status, **options):
    async def write():
        async with bank.db.async_sessionmaker.begin() as session:
            session.add(Payment(amount=5))
            await session.flush()
            await session.execute(sa.text("CREATE TABLE receipt (id INT)"))
        return "", status

    bank.route(**options)(bank.app.ensure_sync(write))


@pytest.mark.databases("sqlite", "postgresql")
@pytest.mark.parametrize(("status", "retried"), [(201, 201), (500, 409)])
def test_a_write_by_an_async_engine_keeps_the_key(bank, status, retried):
    route_async_writes(bank, status)
    assert [bank.post().status_code for _ in range(2)] == [status, retried]
    assert bank.amounts() == [5]


def test_atomic_refuses_a_write_by_an_async_engine(bank):
    route_async_writes(bank, 201, atomic=True)
    with pytest.raises(UsageError, match="would escape"):
        bank.post()
    assert bank.amounts() == []


def test_check_endpoint(bank):
    bank.route(atomic=True)(bank.pay)
    report = check_endpoint(bank.app.test_client(), "/pay", json={})
    assert "A duplicate was replayed" in str(report)


def test_flask_sqlalchemy_is_not_imported():
    program = "import sys, flask_idem.testing; sys.exit('flask_sqlalchemy' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_flask_sqlalchemy_with_models_that_are_not_its_own():
    db, metadata = flask_sqlalchemy.SQLAlchemy(), sa.MetaData()
    Idempotency(db, metadata=metadata, scope=str)
    assert "idempotency_records" in metadata.tables
    assert not db.metadata.tables


@pytest.mark.parametrize("metadata", [None, Model])
def test_metadata_that_is_missing_or_is_something_else(metadata):
    with pytest.raises(UsageError, match=r"metadata=Model\.metadata"):
        Idempotency(SQLAlchemy(), metadata=metadata, scope=str)


def test_async_engines_alone():
    app = Flask(__name__)
    app.config["SQLALCHEMY_ASYNC_ENGINES"] = {"default": "sqlite+aiosqlite://"}
    with pytest.raises(UsageError, match=r'SQLALCHEMY_ENGINES\["default"\]'):
        Idempotency(SQLAlchemy(app), metadata=sa.MetaData(), scope=str, app=app)
