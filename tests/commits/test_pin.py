"""While commits are held, everything that the session sends goes on the one connection."""

from functools import wraps

import pytest
import sqlalchemy as sa

from tests.support.bank import THREE, is_replay

pytestmark = pytest.mark.databases(*THREE)

INSERT = sa.text("INSERT INTO payment (amount) VALUES (6)")


@pytest.mark.parametrize("between", ["nothing", "close", "remove"])
def test_a_statement_that_names_the_engine(bank, between):
    @bank.route(atomic=True)
    def view():
        bank.pay()
        getattr(bank.session, between, dict)()
        bank.session.connection(bind_arguments={"bind": bank.engine}).execute(INSERT)
        bank.session.commit()
        return {}, 500 if bank.runs == 1 else 201

    assert (bank.post().status_code, bank.amounts()) == (500, [])
    assert (bank.post().status_code, bank.amounts()) == (201, [5, 6])
    assert (is_replay(bank.post()), bank.engine.pool.checkedout()) == (True, 0)


def test_an_app_that_wraps_get_bind_after_our_first_request(bank, monkeypatch):
    bank.route(atomic=True)(lambda: bank.pay() and bank.pay(6))
    bank.post(key="first")
    session_class = bank.session.session_factory.class_
    get_bind = session_class.get_bind
    traced = wraps(get_bind)(lambda *arguments, **options: get_bind(*arguments, **options))
    monkeypatch.setattr(session_class, "get_bind", traced)
    assert (bank.post().status_code, bank.amounts()) == (201, [5, 6, 5, 6])


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("between", ["nothing", "remove"])
def test_execution_options_still_apply_after_a_held_commit(bank, between):
    bank.sql("CREATE SCHEMA east; CREATE TABLE east.payment (LIKE payment INCLUDING ALL)")

    @bank.route(atomic=True)
    def view():
        bank.pay()
        getattr(bank.session, between, dict)()
        bank.session.connection(execution_options={"schema_translate_map": {None: "east"}})
        bank.add(6)
        return bank.session.commit() or {}

    bank.post()
    assert (bank.amounts(), bank.sql("SELECT amount FROM east.payment")) == ([5], [(6,)])


@pytest.mark.databases("mariadb")
def test_a_procedure_that_rolls_back_does_not_pass_for_held_commits(make_bank):
    bank = make_bank(TESTING=False)
    bank.sql("CREATE PROCEDURE take_back() ROLLBACK")
    bank.route(atomic=True)(
        lambda: (bank.pay() and bank.run("CALL take_back()") and bank.session.commit()) or {}
    )
    assert (bank.post().status_code, bank.amounts()) == (500, [])
