"""A task's row stays until its own outcome is stored, whoever else meets its key."""

import time
from contextlib import closing, suppress
from datetime import timedelta

import pytest

from flask_idem import IdempotencyError
from flask_idem.jobs import worker
from flask_idem.storage.task_queue import TaskQueue
from flask_idem.testing import expire_keys, run_tasks
from tests.support.bank import THREE, Bank, Gate
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.tasks.test_giving_up import Payouts
from tests.tasks.test_keys import in_context

pytestmark = pytest.mark.databases(*THREE)


def pause_before(monkeypatch, method):
    gate, real = Gate(), getattr(TaskQueue, method)
    monkeypatch.setattr(TaskQueue, method, lambda *given: gate.wait() or real(*given))
    return gate


def booking(bank, name="book", **options):
    return bank.task(lambda amount: bank.add(amount) and None, name=name, **options)


def test_a_call_with_other_arguments_does_not_displace_a_deferred_task(bank, monkeypatch):
    book = booking(bank).using(key=1)
    in_context(bank, book.defer, 5)
    with pause_before(monkeypatch, "add_for_call").holding(
        lambda: in_context(bank, book, 6)
    ) as call:
        bank.work()
    with pytest.raises(IdempotencyError, match="other arguments"):
        call.result()
    assert (run_tasks(bank.app), bank.amounts()) == (1, [5])


def test_a_late_finisher_leaves_the_keys_next_task_alone(bank, monkeypatch):
    book = booking(bank).using(key=1, retention=timedelta(hours=1))
    with pause_before(monkeypatch, "finish").holding(lambda: in_context(bank, book, 5)):
        run_tasks(bank.app), expire_keys(bank.app)
        in_context(bank, book.defer, 6)
    assert (run_tasks(bank.app), bank.amounts()) == (1, [5, 6])


@pytest.mark.databases("postgresql")
def test_the_row_stays_while_the_outcome_cannot_be_stored(database_url):
    def refuse_records(moment, sql):
        if runs and moment == "before" and "INSERT" in sql and "idempotency_records" in sql:
            raise ConnectionError

    with Proxy(database_url) as proxy, closing(Bank(proxy.url)) as bank:
        runs = []
        mail = bank.task(lambda: runs.append(1)).using(key=1, retention=timedelta(hours=1))
        in_context(bank, mail.defer)
        with proxy.watching(refuse_records):
            bank.cli("work", "--once")  # A retry of the record may break its last statement too.
            assert (bank.count("tasks"), bank.count("records")) == (1, 0)
        wait_until(lambda: bank.count("records"))
        assert (run_tasks(bank.app), runs, expire_keys(bank.app)) == (1, [1], 1)


def test_work_that_a_call_has_begun_does_not_wait_out_a_delay(make_bank):
    bank = make_bank(IDEMPOTENCY_RESUME_SECONDS=1)
    payouts = Payouts(bank, TimeoutError)
    in_context(bank, payouts.task.using(key=1, delay=timedelta(days=30)).defer, 5)
    with suppress(TimeoutError):
        in_context(bank, payouts.task.using(key=1), 5)
    wait_until(lambda: bank.work() and payouts.sent)


@pytest.mark.databases("mariadb")
def test_a_name_that_differs_only_in_case_costs_no_try(make_bank):
    old, new = make_bank(), make_bank()
    booking(old, "book")
    in_context(new, booking(new, "Book", retries=0).defer, 5)
    for bank in (old, old, old, new):
        run_tasks(bank.app)
    assert new.amounts() == [5]


@pytest.mark.databases("sqlite")
def test_tasks_run_again_once_threads_can_be_started(make_bank, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("can't start new thread")

    bank = make_bank(IDEMPOTENCY_POLL_SECONDS=0.05)
    book = booking(bank)
    with monkeypatch.context() as patch:
        patch.setattr(worker, "spawn", refuse)
        bank.serve_a_request()
        for amount in range(6):
            in_context(bank, book.defer, amount)
        time.sleep(0.1)
    wait_until(lambda: len(bank.amounts()) == 6)
