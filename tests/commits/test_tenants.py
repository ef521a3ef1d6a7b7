"""A session whose `get_bind` picks a tenant's schema or database."""

from functools import cache

import pytest
import sqlalchemy as sa
from flask import g, request
from flask_sqlalchemy.session import Session as FlaskSession

from flask_idem import UsageError
from flask_idem.testing import run_tasks
from tests.support.bank import UNKNOWN, is_replay, problem

pytestmark = [pytest.mark.any_session, pytest.mark.databases("postgresql")]


def routed(make_bank, sessions, choose):
    """Build an app whose session asks `choose` for an engine whenever a request has a tenant."""

    class Routing(FlaskSession if sessions == "db" else sa.orm.Session):
        def get_bind(self, mapper=None, **options):
            usual = super().get_bind(mapper, **options)
            return choose(usual, mapper) if g.get("tenant") and not options.get("bind") else usual

    bank = make_bank(session_options={"class_": Routing}, TESTING=False)
    bank.app.before_request(lambda: setattr(g, "tenant", request.headers["Caller"]))
    return bank


@pytest.fixture(params=["everything", "models"])
def by_schema(request, make_bank, sessions):
    copy_of = cache(lambda engine: engine.execution_options(schema_translate_map={None: "ann"}))
    only_models = request.param == "models"
    bank = routed(
        make_bank,
        sessions,
        lambda usual, mapper: usual if only_models and not mapper else copy_of(usual),
    )
    bank.sql("CREATE SCHEMA ann")
    bank.sql(
        "CREATE TABLE ann.payment (id serial, amount int UNIQUE INITIALLY DEFERRED, reference text)"
    )
    bank.tenants_amounts = lambda: [n for (n,) in bank.sql("SELECT amount FROM ann.payment")]
    bank.only_models = only_models
    return bank


@pytest.mark.parametrize("options", [{}, {"commit": True}, {"atomic": True}], ids=str)
def test_a_task_commits_with_the_tenants_row_or_not_at_all(by_schema, options):
    bank, sent = by_schema, []
    mail = bank.task(lambda: sent.append(1), name="mail")

    @bank.route(**options)
    def view():
        bank.run("SELECT 1")
        bank.add(), bank.session.flush()
        mail.defer()
        bank.run("SELECT 1")
        options.get("commit") or bank.session.commit()
        return {}, 201

    assert [bank.post(key=str(n)).status_code for n in range(8)] == [201] + [500] * 7
    run_tasks(bank.app)
    assert (bank.tenants_amounts(), bank.amounts(), sent, bank.cases()) == ([5], [], [1], [])
    assert is_replay(bank.post(key="0"))


def test_a_task_that_was_deferred_on_another_copy_stops_the_commit(by_schema):
    bank = by_schema
    mail = bank.task(lambda: None, name="mail")
    bank.route()(lambda: mail.defer() or bank.pay())
    is_refused = bank.only_models
    assert bank.post().status_code == (500 if is_refused else 201)
    assert (len(bank.tenants_amounts()), bank.count("tasks")) == (not is_refused, not is_refused)


def test_once_in_a_tenants_schema(by_schema):
    bank = by_schema

    @bank.plain_route()
    def webhook():
        if bank.only_models:
            bank.add(request.json), bank.session.flush()  # That shows which connection to use.
        ran = bank.idem.once("paid", "event", lambda: bank.add() and None).ran
        bank.session.commit()
        return [ran]

    assert [bank.post("/plain", json=n).json for n in (1, 2)] == [[True], [False]]
    assert bank.tenants_amounts().count(5) == 1


def test_a_tenants_own_database(make_bank, sessions, tmp_path):
    other = sa.create_engine(f"sqlite:///{tmp_path}/ann.db", poolclass=sa.NullPool)
    bank = routed(make_bank, sessions, lambda usual, _: other)
    bank.Payment.__table__.create(other)
    bank.app.errorhandler(UsageError)(lambda error: (str(error), 500))
    bank.route()(lambda: bank.pay() and ("", 500))

    @bank.plain_route()
    def webhook():
        bank.idem.once("paid", "event", lambda: bank.add(1) and None)
        bank.session.commit()
        return {}

    assert "writes through another bind" in bank.post("/plain").text
    assert (bank.post().status_code, problem(bank.post())) == (500, UNKNOWN)
    with other.connect() as connection:
        assert connection.scalars(sa.select(bank.Payment.amount)).all() == [5]
