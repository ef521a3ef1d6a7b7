"""Threads that carry the request go ahead. A forked process has no attempt."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial

import gevent.event
import pytest
import sqlalchemy as sa
from flask import abort, copy_current_request_context, request

from flask_idem import UsageError, attempt, idempotent
from tests.support.bank import THREE, UNKNOWN, Gate, in_parallel, is_replay, problem
from tests.support.processes import wait_until

pytestmark = pytest.mark.databases(*THREE)


def with_variables(bank, function):
    def in_own_context():
        with bank.app.app_context():
            return function()

    return partial(copy_context().run, in_own_context)


def with_request(bank, function):
    return copy_current_request_context(function)


carriers = pytest.mark.parametrize("carry", [with_variables, with_request])


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@carriers
@pytest.mark.parametrize("atomic", [None, True])
def test_a_thread_that_the_view_waits_for(bank, pool, carry, atomic):
    bank.route(atomic=atomic)(lambda: pool.submit(carry(bank, bank.pay)).result() and ("", 500))
    assert (bank.post().status_code, problem(bank.post()), bank.amounts()) == (500, UNKNOWN, [5])


@carriers
def test_a_thread_that_only_reads_frees_the_key(bank, pool, carry):
    count = lambda: bank.Payment.query.count()  # noqa: E731
    bank.route()(lambda: ([pool.submit(carry(bank, count)).result()], 404))
    assert ([bank.post().status_code for _ in range(2)], bank.runs) == ([404, 404], 2)


@carriers
@pytest.mark.databases("postgresql")
def test_a_function_that_a_thread_calls_and_commits(bank, pool, carry):
    insert = "INSERT INTO payment (amount) VALUES (5)"
    bank.sql(f"CREATE FUNCTION debit() RETURNS void LANGUAGE sql AS '{insert}'")
    debit = lambda: bank.run("SELECT debit()") and bank.session.commit()  # noqa: E731
    bank.route()(lambda: pool.submit(carry(bank, debit)).result() or ("", 500))
    assert (bank.post().status_code, problem(bank.post()), bank.amounts()) == (500, UNKNOWN, [5])


@carriers
@pytest.mark.databases("postgresql", "mariadb")
def test_a_thread_that_flushes_before_a_timeout_and_commits_after_it(bank, pool, carry):
    has_flushed, may_commit, jobs = threading.Event(), threading.Event(), []

    def work():
        bank.add()
        bank.session.flush()
        has_flushed.set()
        assert may_commit.wait(30)
        bank.session.commit()

    @bank.route()
    def view():
        jobs.append(pool.submit(carry(bank, work)))
        assert has_flushed.wait(30)
        return "", 504

    assert bank.post().status_code == 504
    may_commit.set()
    jobs[0].result()
    assert (problem(bank.post()), bank.amounts()) == (UNKNOWN, [5])


@pytest.mark.databases("postgresql", "mariadb")
def test_a_greenlet_counts_as_a_thread_even_if_gevent_has_patched_nothing(bank):
    may_commit, jobs = gevent.event.Event(), []

    def work():
        bank.add()
        bank.session.flush()
        may_commit.wait(30)
        bank.session.commit()

    @bank.route()
    def view():
        jobs.append(gevent.spawn(copy_current_request_context(work)))
        gevent.sleep(0)
        return "", 504

    assert bank.post().status_code == 504
    may_commit.set()
    jobs[0].get()
    assert (problem(bank.post()), bank.amounts()) == (UNKNOWN, [5])


@carriers
def test_a_write_that_starts_after_the_answer_leaves_the_outcome_alone(bank, pool, carry):
    later = []
    bank.route()(lambda: later.append(carry(bank, bank.pay)) or ("", request.json))
    bank.app.after_request(
        lambda response: (later and pool.submit(later.pop()).result(), response)[1]
    )
    assert [is_replay(bank.post(json=202)) for _ in range(2)] == [False, True]
    assert [bank.post(key="k", json=400).status_code for _ in range(2)] == [400, 400]
    assert (bank.amounts(), bank.cases()) == ([5] * 3, [])


@carriers
@pytest.mark.databases("postgresql")
def test_threads_that_race_the_answer_open_no_case_and_lose_no_write(bank, pool, carry):
    jobs = []

    @bank.route()
    def view():
        jobs.append(pool.submit(carry(bank, partial(bank.pay, 1))))
        return bank.pay(2)

    def send(thread):
        return [bank.post(key=f"{thread}-{n}").status_code for n in range(20)]

    assert in_parallel(send, 3) == [[201] * 20] * 3
    assert [job.result()[1] for job in jobs] == [201] * 60
    assert sorted(bank.amounts()) == [1] * 60 + [2] * 60
    states = "SELECT DISTINCT state FROM idempotency_records"
    wait_until(lambda: bank.sql(states) == [("done",)], 10)


@pytest.mark.databases("postgresql")
def test_a_function_that_a_thread_calls_before_a_timeout_and_commits_after_it(bank, pool):
    insert = "INSERT INTO payment (amount) VALUES (5)"
    bank.sql(f"CREATE FUNCTION debit() RETURNS void LANGUAGE sql AS '{insert}'")
    gate = Gate()

    def work():
        bank.run("SELECT debit()")
        gate.wait()
        bank.session.commit()

    with ExitStack() as stack:
        bank.route()(
            lambda: stack.enter_context(gate.holding(with_request(bank, work))) and abort(504)
        )
        assert bank.post().status_code == 504
    assert (problem(bank.post()), bank.amounts()) == (UNKNOWN, [5])


def test_a_thread_that_reads_and_commits_frees_the_key(bank, pool):
    def count():
        with bank.session.begin():
            return bank.Payment.query.filter(bank.Payment.id.in_([1, 2])).count()

    bank.route()(lambda: ([pool.submit(with_request(bank, count)).result()], 503))
    assert [bank.post().status_code for _ in range(2)] == [503, 503]


def test_a_thread_counts_until_the_error_handler_has_answered(bank, pool):
    later = []
    bank.app.errorhandler(504)(lambda _: pool.submit(later.pop()).result() and ("", 504))
    bank.route()(lambda: later.append(with_request(bank, bank.pay)) or abort(504))
    assert (bank.post().status_code, problem(bank.post()), bank.amounts()) == (504, UNKNOWN, [5])


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_request_that_a_thread_makes(bank, pool, is_guarded):
    (bank.route if is_guarded else bank.plain_route)("/inner")(lambda: bank.pay())
    send = lambda: bank.post("/inner", key=str(bank.runs))  # noqa: E731
    bank.route()(lambda: pool.submit(with_request(bank, send)).result() and ("", 500))
    assert (bank.post().status_code, problem(bank.post()), bank.amounts()) == (500, UNKNOWN, [5])


@carriers
@pytest.mark.databases("postgresql")
def test_a_task_in_a_thread_does_not_hold_the_views_commit(bank, carry):
    gate = Gate()
    notify = bank.task(lambda: attempt.step("send", gate.wait), name="notify")

    with ExitStack() as stack:
        bank.route()(lambda: stack.enter_context(gate.holding(carry(bank, notify))) and bank.pay())
        assert (bank.post().status_code, bank.amounts()) == (201, [5])
    assert is_replay(bank.post())


@pytest.mark.databases("sqlite")
def test_a_thread_does_not_wait_for_the_views_lock_on_sqlite(bank, pool, tmp_path, caplog):
    other = sa.create_engine(f"sqlite:///{tmp_path}/other.db", poolclass=sa.NullPool)
    create = lambda: bank.Payment.__table__.create(other)  # noqa: E731

    @bank.route()
    def view():
        bank.add()
        bank.session.flush()
        pool.submit(with_request(bank, create)).result()
        bank.session.rollback()
        return [len(bank.markers())], 500

    assert (bank.post().json, problem(bank.post()), caplog.text) == ([1], UNKNOWN, "")


def test_a_coroutines_block_does_not_leave_out_anothers_write(bank):
    async def log():
        with attempt.outside_transaction():
            await asyncio.sleep(0.01)
            await asyncio.to_thread(bank.sql, "INSERT INTO payment (amount) VALUES (0)")

    async def write():
        return request.json and bank.sql("INSERT INTO payment (amount) VALUES (5)")

    async def view():
        await asyncio.gather(log(), write())
        return "", 500

    bank.app.post("/pay")(idempotent(view))
    assert [bank.post(json=False).status_code for _ in range(2)] == [500, 500]
    assert [bank.post(json=True).status_code for _ in range(2)] == [500, 409]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.databases("sqlite")
def test_a_forked_child_that_commits_the_session_it_has_inherited(bank):
    @bank.route()
    def view():
        bank.Payment.query.count()
        child = multiprocessing.get_context("fork").Process(target=bank.pay)
        child.start()
        child.join(30)
        return [child.exitcode], 201

    assert (bank.post().json, is_replay(bank.post()), bank.amounts()) == ([0], True, [5])


def test_the_thread_of_an_overtaken_attempt_does_not_write_again(bank, pool):
    gate = Gate()
    bank.route()(lambda: gate.wait() or pool.submit(with_request(bank, bank.pay)).result())
    with gate.holding(bank.post) as overtaken:
        bank.lapse_reservations()
        successor = bank.post()
    assert (overtaken.result().json, bank.amounts()) == (successor.json, [5])


@pytest.mark.databases("postgresql")
def test_a_threads_write_is_not_lost_if_the_case_cannot_be_written(bank, pool, caplog):
    @bank.route()
    def view():
        bank.sql_elsewhere("ALTER TABLE idempotency_records RENAME TO away")
        pool.submit(with_request(bank, bank.pay)).result()
        bank.sql_elsewhere("ALTER TABLE away RENAME TO idempotency_records")
        return "", 500

    bank.sql_elsewhere = lambda sql: pool.submit(bank.sql, sql).result()
    assert (bank.post().status_code, problem(bank.post()), bank.amounts()) == (500, UNKNOWN, [5])
    assert "no case on record" in caplog.text


def test_a_threads_block_does_not_leave_the_views_write_out(bank, pool):
    gate = Gate()

    def log():
        with attempt.outside_transaction():
            gate.wait()

    @bank.route()
    def view():
        with gate.holding(with_request(bank, log)):
            bank.sql("INSERT INTO payment (amount) VALUES (5)")
        return "", 500

    assert (bank.post().status_code, problem(bank.post())) == (500, UNKNOWN)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_an_async_view_is_the_view(bank, is_hidden):
    async def view():
        await asyncio.sleep(0)
        bank.pay()
        return "", request.json

    guarded = idempotent(atomic=True)(view)
    hidden = {"view": guarded}  # Nothing shows the gate until the request gets to it.
    bank.app.post("/pay")(
        (lambda: bank.app.ensure_sync(hidden["view"])()) if is_hidden else guarded
    )
    assert (bank.post(json=500).status_code, bank.amounts()) == (500, [])
    assert ([is_replay(bank.post(json=201)) for _ in range(2)], bank.amounts()) == (
        [False, True],
        [5],
    )


def test_an_async_view_that_lends_its_session_to_a_thread(bank):
    async def view():
        return await asyncio.to_thread(bank.pay)

    bank.app.post("/pay")(idempotent(view))
    assert ([is_replay(bank.post()) for _ in range(2)], bank.amounts()) == ([False, True], [5])


def _job():
    with _bank.app.app_context():
        _bank.engine.dispose(close=False)
        _bank.pay(6)
        with pytest.raises(UsageError, match="only inside a view"):
            attempt.derived_key("in the child")


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("atomic", [None, True])
def test_a_forked_job_writes_as_it_would_unprotected(bank, monkeypatch, atomic):
    monkeypatch.setitem(globals(), "_bank", bank)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as processes:
        bank.route(atomic=atomic)(lambda: processes.submit(int).result() or bank.pay())
        assert bank.post().status_code == 201
        processes.submit(_job).result()
    assert (is_replay(bank.post()), bank.amounts()) == (True, [5, 6])


_bank = None
