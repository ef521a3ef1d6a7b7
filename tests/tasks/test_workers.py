"""One task does not hold up the others, and a task keeps its lease while its worker lives."""

import asyncio
import threading
import time
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from flask_idem.tasks.outbox import outbox_of
from tests.support.bank import THREE, Gate
from tests.support.processes import wait_until
from tests.tasks.test_keys import in_context
from tests.tasks.test_outbox import NO_PAUSE, crediting, defer

pytestmark = pytest.mark.databases("postgresql")


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, KeyboardInterrupt])
def test_any_exception_is_a_failed_try(make_bank, error):
    bank, tries = make_bank(IDEMPOTENCY_POLL_SECONDS=0.02), []

    @bank.task(backoff=NO_PAUSE)
    def credit(amount):
        tries.append(1)
        if len(tries) <= 6:
            raise error
        bank.add(amount)

    bank.serve_a_request()
    defer(bank, credit, 5)
    wait_until(lambda: bank.amounts() == [5], 30)
    assert len(tries) == 7


@pytest.mark.databases(*THREE)
@pytest.mark.parametrize("way", ["deferred", "called"])
def test_a_long_task_runs_once_and_is_shown_as_overdue(make_bank, caplog, way):
    bank = make_bank(IDEMPOTENCY_LEASE_SECONDS=1, IDEMPOTENCY_MAX_ATTEMPT_SECONDS=1)
    gate, runs = Gate(), []
    keyed = bank.task(
        lambda: runs.append(1) or gate.wait() or (bank.add() and None), name="slow"
    ).using(key=1)
    if way == "deferred":
        in_context(bank, keyed.defer)
    with gate.holding(bank.work if way == "deferred" else lambda: in_context(bank, keyed)):
        started = time.monotonic()
        wait_until(lambda: in_context(bank, bank.idem.stats)["overdue_tasks"] == 1, 30)
        while time.monotonic() < started + 2.2:
            assert bank.work() == (0, 0)
    assert (runs, bank.amounts(), caplog.text.count("is overdue")) == ([1], [5], 1)
    assert in_context(bank, bank.idem.stats)["overdue_tasks"] == 0


@contextmanager
def hanging(bank):
    """Give a task that hangs until the block ends, and the list of its runs."""
    released, runs = threading.Event(), []
    try:
        yield bank.task(lambda n: runs.append(n) or released.wait(30), name="hang"), runs
    finally:
        released.set()


def test_a_provider_that_hangs_leaves_a_thread_for_other_tasks(make_bank):
    bank = make_bank(IDEMPOTENCY_POLL_SECONDS=0.02)
    credit = crediting(bank)
    with hanging(bank) as (hang, runs):
        bank.serve_a_request()
        defer(bank, hang, *range(8))
        wait_until(lambda: len(runs) == 3, 30)
        defer(bank, credit, 1, 2, 3)
        wait_until(lambda: len(bank.amounts()) == 3, 20)
        assert len(runs) == 3
    wait_until(lambda: bank.count("tasks") == 0, 30)


def test_two_providers_that_hang_leave_the_last_thread_for_a_third_name(make_bank):
    bank, gate, runs = make_bank(IDEMPOTENCY_POLL_SECONDS=0.02), threading.Event(), []
    hung = [bank.task(lambda n: runs.append(n) or gate.wait(30), name=name) for name in "ab"]
    credit = crediting(bank)
    for task in hung:
        defer(bank, task, *range(4))
    bank.serve_a_request()
    try:
        wait_until(lambda: len(runs) >= 3, 30)
        defer(bank, credit, 1)
        wait_until(bank.amounts, 10)
        assert len(runs) == 3
    finally:
        gate.set()
    wait_until(lambda: bank.count("tasks") == 0, 30)


def test_a_free_thread_goes_to_the_name_with_the_fewest_running(make_bank):
    bank, order = make_bank(), []
    tasks = [bank.task(lambda n, name=name: order.append(name), name=name) for name in "ab"]
    for task in tasks:
        defer(bank, task, *range(20))
    bank.work()
    assert order == ["a", "b"] * 20


@pytest.mark.parametrize("rescuer", ["another thread", "another process"])
def test_quick_tasks_do_not_wait_behind_a_slow_one_of_their_batch(make_bank, rescuer):
    bank, gate = make_bank(IDEMPOTENCY_POLL_SECONDS=3600 * (rescuer == "another thread")), Gate()
    credit = bank.task(lambda n: gate.wait() if n == 40 else bank.add(n) and None, name="credit")

    def defer_in_order():
        with bank.app.app_context():
            for number in range(60):
                credit.defer(number)
                time.sleep(0.001)
            bank.session.commit()

    def are_done():
        return (rescuer == "another thread" or bank.work()) and len(bank.amounts()) == 59

    bank.serve_a_request()
    defer_in_order()
    if rescuer == "another thread":
        wait_until(are_done, 20)
        gate.open()
    else:
        with gate.holding(bank.work):
            wait_until(are_done, 20)
    wait_until(lambda: bank.count("tasks") == 0, 20)


@pytest.mark.databases("sqlite")
def test_only_and_except(bank):
    for number, name in enumerate("abc"):
        defer(bank, crediting(bank, name=name), number)
    bank.cli("work", "--once", "--only", "b")
    assert bank.amounts() == [1]
    bank.cli("work", "--once", "--except", "a")
    assert bank.amounts() == [1, 2]
    for options, cause in {
        ("--only", "d"): "no task named 'd'",
        ("--only", "a", "--except", "a"): "leave no task",
    }.items():
        refused = bank.cli("work", "--once", *options)
        assert (refused.exit_code, cause in refused.output) == (2, True)


@pytest.mark.databases("sqlite")
def test_a_task_of_a_newer_format_waits_and_is_charged_no_try(bank):
    defer(bank, crediting(bank, retries=0), 5)
    bank.sql("UPDATE idempotency_tasks SET payload = x'7f'")
    assert (bank.work(), bank.cases()) == ((0, 0), [])
    assert bank.sql("SELECT tries, due_at > created_at FROM idempotency_tasks") == [(0, 1)]


def test_a_look_does_not_read_the_dead_rows_that_an_old_snapshot_keeps(bank):
    def entries_read():
        bank.idem.close(bank.app)  # A session reports its counts as it ends.
        time.sleep(0.1)
        query = "SELECT idx_tup_read FROM pg_stat_user_indexes WHERE indexrelname LIKE '%due_at'"
        return bank.sql(query)[0][0]

    credit = crediting(bank)
    with bank.engine.connect().execution_options(isolation_level="REPEATABLE READ") as old:
        old.execute(sa.text("SELECT count(*) FROM idempotency_tasks"))
        bank.sql(
            "INSERT INTO idempotency_tasks SELECT n::text::bytea, 'credit', '', n, n, 0"
            " FROM generate_series(1, 20000) n; ANALYZE idempotency_tasks;"
            " DELETE FROM idempotency_tasks"
        )
        worker = in_context(bank, outbox_of(bank.app).worker)
        worker.drain()
        before = entries_read()
        for number in range(20):
            defer(bank, credit, number)
            worker.drain()
        assert (len(bank.amounts()), entries_read() - before < 10 * 20_000) == (20, True)


@pytest.mark.parametrize("poll", [3600, 0.02], ids=["its own process", "another process"])
def test_a_task_that_commits_long_after_it_was_deferred_is_found(make_bank, poll):
    bank = make_bank(IDEMPOTENCY_POLL_SECONDS=poll)
    deferrer = bank if poll > 1 else make_bank()
    credit, theirs = crediting(bank), crediting(deferrer)
    bank.serve_a_request()
    with deferrer.app.app_context():
        theirs.defer(2)
        time.sleep(0.4)
        threading.Thread(target=defer, args=(bank, credit, 1)).start()
        wait_until(lambda: bank.amounts() == [1], 20)
        deferrer.session.commit()
    wait_until(lambda: bank.amounts() == [1, 2], 20)
