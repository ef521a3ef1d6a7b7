"""Work that we commit may read through other sessions, but may leave no write in one."""

import asyncio
import gc
from contextlib import closing, nullcontext, suppress

import pytest
import sqlalchemy as sa
from flask import g
from sqlalchemy.orm import Session

from flask_idem import UsageError, attempt
from tests.support.bank import KEY, SERVERS, THREE, ignoring_result

pytestmark = pytest.mark.databases(*THREE)

INSERT = "INSERT INTO payment (amount) VALUES ({})"


@pytest.fixture
def second(bank):
    with Session(bank.engine) as session:
        yield session


@pytest.mark.parametrize("key", [KEY, None])
@pytest.mark.parametrize("way", ["closed", "flushed and closed", "collected", "context", "cursor"])
def test_a_row_that_another_session_drops_is_refused(bank, second, key, way):
    @bank.route(commit=True, required=False)
    def view():
        if way == "collected":
            Session(bank.engine).add(bank.Payment(amount=5))
            gc.collect()
        elif way == "context":
            with bank.app.app_context():
                bank.add()
        elif way == "cursor":
            second.connection().connection.cursor().execute(INSERT.format(5))
        else:
            with second:
                second.add(bank.Payment(amount=5))
                if way != "closed":
                    second.flush()
        return {}, 201

    with pytest.raises(UsageError, match="has left changes"):
        bank.post(key=key)
    assert bank.amounts() == []


@pytest.mark.parametrize("ending", ["rollback", "exception"])
def test_a_row_that_another_session_rolls_back_is_meant_to_go(bank, second, ending):
    @bank.route(commit=True)
    def view():
        with suppress(LookupError), second:
            second.add(bank.Payment(amount=1))
            second.flush()
            if ending == "exception":
                raise LookupError
            second.rollback()
        bank.add(5)
        return {}, 201

    assert (bank.post().status_code, bank.amounts()) == (201, [5])


@pytest.mark.databases(*SERVERS)
@pytest.mark.parametrize("read", ["plain", "locking", "streamed"])
def test_another_session_may_go_on_reading(bank, second, read):
    bank.sql(INSERT.format("1), (2"))
    query = sa.select(sa.func.ascii("a") if read == "streamed" else 1).select_from(bank.Payment)
    query = query.where(bank.Payment.id == 1).with_for_update() if read == "locking" else query
    options, results = {"yield_per": 1} if read == "streamed" else {}, []

    @bank.route(commit=True)
    def view():
        results.append(second.execute(query, execution_options=options))
        bank.add(5)
        return {}, 201

    assert bank.post().status_code == 201
    results[0].close()


@pytest.mark.parametrize("afterwards", ["logs", "raises"])
def test_once_leaves_no_row_to_commit_without_its_key(bank, second, afterwards):
    def pay():
        second.add(bank.Payment(amount=5))
        with attempt.outside_transaction():
            if afterwards == "raises":
                raise LookupError

    bank.plain_route()(lambda: bank.idem.once("paid", 1, pay))
    with pytest.raises(UsageError, match="unflushed in another session"):
        bank.post("/plain")
    second.commit()
    assert bank.amounts() == []


@pytest.mark.databases(*SERVERS)
def test_once_refuses_a_write_from_a_thread_with_its_context(bank):
    def pay():
        with bank.engine.begin() as connection:
            connection.exec_driver_sql(INSERT.format(5))

    with bank.app.app_context(), pytest.raises(UsageError, match="another bind"):
        bank.idem.once("paid", 1, lambda: asyncio.run(asyncio.to_thread(pay)))
    assert bank.amounts() == []


@pytest.mark.databases(*SERVERS)
def test_a_hooks_change_does_not_excuse_a_task_apart_from_its_write(bank, second):
    bank.sql(INSERT.format(1))
    mail = bank.task(lambda: None, name="mail")

    @bank.app.before_request
    def hook():
        g.payment = bank.session.get(bank.Payment, 1)
        g.payment.amount = 2

    @bank.route()
    def view():
        second.execute(sa.text(INSERT.format(5)))
        mail.defer()

    with pytest.raises(UsageError, match="in another session"):
        bank.post()


@pytest.mark.databases(*SERVERS)
@pytest.mark.parametrize("is_ignored", [True, False])
def test_a_task_may_be_deferred_beside_a_log(bank, is_ignored):
    mail = bank.task(lambda: None, name="mail")

    @bank.route()
    def view():
        with closing(Session(bank.engine.execution_options(idempotency_ignore=is_ignored))) as log:
            with nullcontext() if is_ignored else attempt.outside_transaction():
                log.add(bank.Payment(amount=0))
            mail.defer()
            return bank.pay()

    assert (bank.post().status_code, bank.count("tasks")) == (201, 1)


def test_a_commit_over_an_open_savepoint_keeps_its_key(bank):
    with bank.app.app_context():
        with bank.session.begin():
            bank.idem.once("paid", 1, ignoring_result(bank.add))
            bank.session.begin_nested()
        assert not bank.idem.once("paid", 1, ignoring_result(bank.add)).ran


def test_a_task_dropped_after_a_vetoed_commit_is_reported(bank):
    mail = bank.task(lambda: None, name="mail")
    with bank.app.app_context():
        sa.event.listen(bank.session(), "before_commit", lambda _: 1 / 0, once=True)
        with suppress(ZeroDivisionError):
            bank.pay()
        mail.defer()
        with pytest.raises(UsageError, match="will not run"):
            bank.session.close()
