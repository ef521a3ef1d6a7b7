"""With atomic=True the commits are held, and the session otherwise acts as it does anywhere."""

from functools import partial

import pytest
import sqlalchemy as sa
from flask import g, request
from flask_sqlalchemy.track_modifications import models_committed

from flask_idem import UsageError
from tests.support.bank import EVERYWHERE, SERVERS, THREE, Gate, ignoring_result, is_replay

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*EVERYWHERE)]


@pytest.fixture
def make_bank(make_bank):
    return partial(make_bank, IDEMPOTENCY_ATOMIC=True)


def via_begin(bank):
    with bank.session.begin():
        bank.add()


def via_savepoint(bank):
    with bank.session.begin_nested():
        bank.add()
    bank.session.commit()


def via_connection(bank):
    connection = bank.session.connection()
    connection.execute(sa.insert(bank.Payment).values(amount=5))
    connection.commit()


def via_driver(bank):
    pooled = bank.session.connection().connection
    pooled.cursor().execute("INSERT INTO payment (amount) VALUES (5)")
    pooled.commit()


def via_new_session(bank):
    bank.session.remove()
    bank.pay()


@pytest.mark.filterwarnings("ignore:transaction already deassociated")
@pytest.mark.parametrize(
    "commit", [via_begin, via_savepoint, via_connection, via_driver, via_new_session]
)
def test_every_way_to_commit_is_deferred(bank, commit):
    bank.route()(lambda: commit(bank) or ("", 500 if bank.runs == 1 else 201))
    bank.post()
    assert bank.amounts() == []
    bank.post()
    assert bank.amounts() == [5]


@pytest.mark.parametrize("flush", [False, True])
def test_what_authentication_changed_is_committed_with_the_view(bank, flush):
    bank.sql("INSERT INTO payment (amount) VALUES (1)")

    @bank.app.before_request
    def authenticate():
        g.user = bank.session.get(bank.Payment, 1)
        g.user.amount += 1
        if flush:
            bank.session.flush()

    bank.route()(bank.pay)
    bank.route("/read")(lambda: {"rows": bank.Payment.query.count()})
    bank.route("/refuse")(lambda: bank.session.commit() or ("", 400))
    bank.app.after_request(lambda response: g.user.amount and response)
    assert bank.post().status_code == 201
    assert is_replay(bank.post())
    assert bank.post("/read", key="read").status_code == 200
    assert bank.amounts() == [2, 5]
    assert bank.post("/refuse", key="refuse").status_code == 400
    assert bank.amounts() == [3, 5]


def test_commits_after_the_view_are_real_again(bank):
    bank.route()(bank.pay)
    bank.app.after_request(lambda response: bank.pay(7) and response)
    bank.post()
    assert bank.amounts() == [5, 7]


@pytest.mark.databases("sqlite", *SERVERS)
def test_nobody_sees_the_commit_until_the_view_returns(bank):
    gate = Gate()
    bank.route()(lambda: [bank.pay(), gate.wait()][0])
    with gate.holding(bank.post):
        assert bank.amounts() == []
    assert bank.amounts() == [5]
    assert bank.engine.pool.checkedout() == 0


@pytest.mark.databases("memory", "sqlite")
@pytest.mark.parametrize("atomic", [None, True])
def test_an_app_that_sends_its_own_begin_to_sqlite(bank, atomic):
    bank.engine.raw_connection().dbapi_connection.isolation_level = None
    sa.event.listen(bank.engine, "connect", lambda raw, _: setattr(raw, "isolation_level", None))
    sa.event.listen(bank.engine, "begin", lambda c: c.exec_driver_sql("BEGIN"))
    bank.app.before_request(ignoring_result(lambda: bank.Payment.query.count()))
    status = lambda: 500 if atomic and bank.runs == 1 else 201  # noqa: E731
    bank.route(atomic=atomic)(lambda: bank.pay() and (bank.pay(6)[0], status()))
    assert [bank.post().status_code for _ in range(3)][1:] == [201, 201]
    assert bank.amounts() == [5, 6]


def test_a_pushed_context_with_an_open_transaction_is_shared_safely(bank):
    bank.route()(lambda: (bank.pay()[0], 500 if bank.runs == 1 else 201))
    with bank.app.test_request_context():
        assert bank.post().status_code == 500
        bank.add(1)
        bank.session.flush()
        assert bank.post().status_code == 201
        assert bank.Payment.query.count() == 2
        assert is_replay(bank.post())
    assert bank.amounts() == [1, 5]


@pytest.mark.databases(*SERVERS)
def test_a_view_may_choose_its_isolation_level_before_its_first_commit(bank):
    def choose():
        bank.session.connection(execution_options={"isolation_level": "SERIALIZABLE"})

    bank.route()(lambda: choose() or bank.pay())
    bank.route("/late")(lambda: bank.add() and (bank.session.commit() or choose()))
    assert bank.post().status_code == 201
    with pytest.raises(UsageError, match="isolation level"):
        bank.post("/late", key="late")
    assert bank.amounts() == [5]


def test_get_bind_is_the_engine_to_app_code(bank):
    bank.route()(lambda: bank.pay() and [bank.session.get_bind() is bank.engine, bank.pay()[0]])
    assert bank.post().json == [True, {"id": 2}]


@pytest.mark.databases(*THREE)
@pytest.mark.flask_sqlalchemy_only
def test_after_commit_listeners_wait_for_the_real_commit(make_bank):
    bank, seen = make_bank(SQLALCHEMY_TRACK_MODIFICATIONS=True), []

    @bank.route()
    def view():
        bank.pay()
        sa.event.listen(bank.session(), "after_commit", lambda _: seen.append("own"), once=True)
        bank.pay(6)
        return "", request.json

    def wake_worker(app, changes):
        seen.append((len(changes), bank.amounts()))

    with models_committed.connected_to(wake_worker, bank.app):
        bank.post(json=500)
        assert seen == []
        bank.post(json=201)
    assert seen == [(2, [5, 6]), "own"]
