"""A domain key or a deferred task commits with its writes, or is refused."""

from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, UsageError, attempt, idempotent
from flask_idem.testing import run_tasks
from tests.support.bank import is_replay

pytestmark = pytest.mark.databases("sqlite", "postgresql")


@pytest.fixture
def shop(request, database_url, tmp_path):
    """An app whose payments are on the bind "ledger". The parameter names the main database."""
    app = Flask(__name__)
    app.config.update(
        TESTING=True,
        IDEMPOTENCY_POLL_SECONDS=0,
        SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/default.db",
        SQLALCHEMY_BINDS={"ledger": database_url},
    )
    db, sent = SQLAlchemy(app), []

    class Payment(db.Model):
        __bind_key__ = "ledger"
        id = db.Column(db.Integer, primary_key=True)

    class Order(db.Model):
        id = db.Column(db.Integer, primary_key=True)

    idem = Idempotency(db, app=app, scope=lambda: 1, metadata=db.metadatas[request.param])
    webhook = idem.task(name="webhook")(lambda: sent.append(1))
    with app.app_context():
        db.create_all()
        yield SimpleNamespace(**locals(), pay=lambda: db.session.add(Payment()))
        db.session.rollback()
        idem.close(app)
        for engine in db.engines.values():
            engine.dispose()


def main_database(name):
    return pytest.mark.parametrize("shop", [name], indirect=True)


def commit_by_itself(shop):
    with shop.db.engines["ledger"].begin() as connection:
        connection.execute(sa.insert(shop.Payment))


@main_database(None)
@pytest.mark.parametrize("is_idle", [True, False])
@pytest.mark.parametrize("write", [lambda shop: shop.pay(), commit_by_itself])
def test_a_domain_keys_function_may_not_write_to_another_bind(shop, write, is_idle):
    if not is_idle:
        shop.Order.query.count()
    with pytest.raises(UsageError, match=r"idem.once\('award', \.\.\.\) writes through another"):
        shop.idem.once("award", 1, lambda: write(shop))
    shop.db.session.commit()
    assert shop.Payment.query.count() == 0
    assert shop.idem.once("award", 1, lambda: shop.Payment.query.count()).ran


@main_database(None)
def test_unless_it_says_that_the_write_may_repeat(shop):
    def log():
        with attempt.outside_transaction():
            commit_by_itself(shop)

    shop.pay()  # What its caller writes there is not the function's.
    shop.db.session.commit()
    assert (shop.idem.once("award", 1, log).ran, shop.Payment.query.count()) == (True, 2)


@main_database(None)
@pytest.mark.parametrize("is_flushed", [False, True])
def test_a_task_may_not_be_deferred_beside_a_write_to_another_bind_alone(shop, is_flushed):
    shop.pay()
    if is_flushed:
        shop.db.session.flush()
    shop.webhook.defer()
    with pytest.raises(UsageError, match="'webhook' is deferred in a transaction that writes only"):
        shop.db.session.commit()
    shop.db.session.rollback()
    assert (run_tasks(shop.app), shop.Payment.query.count()) == (0, 0)


@main_database(None)
def test_a_task_goes_with_a_write_to_the_main_database(shop):
    shop.webhook.defer()
    shop.db.session.add_all([shop.Payment(), shop.Order()])
    shop.db.session.commit()
    assert (run_tasks(shop.app), shop.sent) == (1, [1])


@main_database("ledger")
def test_metadata_makes_another_bind_the_main_database(shop):
    @shop.app.post("/pay")
    @idempotent(atomic=True)
    def pay():
        shop.idem.once("pay", 1, shop.pay)
        shop.webhook.defer()
        shop.db.session.commit()
        return "", request.json

    def post(status):
        return shop.app.test_client().post("/pay", headers={"Idempotency-Key": "k"}, json=status)

    assert (post(500).status_code, shop.Payment.query.count()) == (500, 0)
    assert [is_replay(post(201)) for _ in range(2)] == [False, True]
    assert (shop.Payment.query.count(), run_tasks(shop.app)) == (1, 1)
    assert sa.inspect(shop.db.engine).get_table_names() == ["order"]
