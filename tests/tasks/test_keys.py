"""`task.using(...)`: keys, delays and callers, for deferred tasks and for calls."""

import os
import signal
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from functools import partial

import pytest
from flask import request

from flask_idem import IdempotencyError, UsageError, attempt
from flask_idem.testing import expire_keys, run_tasks
from tests.support.bank import THREE, Gate, in_parallel
from tests.tasks.test_outbox import crediting

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]


def in_context(bank, function, *arguments, **options):
    """Call it as a consumer would, and commit what it has deferred."""
    with bank.app.app_context():
        result = function(*arguments, **options)
        bank.session.commit()
        return result


def reason_of(bank, function, *arguments):
    with pytest.raises(IdempotencyError) as raised:
        in_context(bank, function, *arguments)
    return raised.value.reason


class Collection:
    """Holds an amount in a step, charges a provider, and books the receipt."""

    def __init__(self, bank, **options):
        self.keys, self.mishaps = [], []

        @bank.task(**options)
        def collect(amount, currency="EUR"):
            attempt.step("hold", lambda: bank.add(-amount) and None)
            attempt.step("charge", self.charge)
            bank.add(amount)
            return {"paid": Decimal(amount), "currency": currency}

        self.task = collect
        self.call = partial(in_context, bank, collect.using(key="m1"))

    def charge(self):
        self.keys.append(attempt.derived_key("charge"))
        if self.mishaps:
            self.mishaps.pop()()


PAID = {"paid": Decimal(5), "currency": "EUR"}


def time_out():
    raise TimeoutError


@pytest.mark.databases("memory", "psycopg2", *THREE)
def test_a_keyed_defer_takes_effect_once(bank):
    defer = partial(in_context, bank, crediting(bank).using(key=("order", 1)).defer)
    defer(5), defer(amount=5)
    assert (bank.count("tasks"), bank.work()) == (1, (1, 0))
    defer(5)
    expire_keys(bank.app)
    assert (bank.count("tasks"), bank.work(), bank.amounts()) == (0, (0, 0), [5])


def test_a_rollback_frees_the_key(bank):
    defer = crediting(bank).using(key=1).defer
    in_context(bank, lambda: defer(5) or bank.session.rollback() or defer(6))
    assert (bank.work(), bank.amounts()) == ((1, 0), [6])


def test_a_key_belongs_to_its_task_and_to_no_caller(bank):
    credit, debit = crediting(bank), bank.task(lambda amount: bank.add(-amount), name="debit")
    bank.route(commit=True)(lambda: credit.using(key=1).defer(5) or {})
    bank.post(caller="ann"), bank.post(caller="bob")
    in_context(bank, debit.using(key=1, caller="eve").defer, 5)
    assert (bank.work(), sorted(bank.amounts())) == ((2, 0), [-5, 5])


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("way", ["defer", "__call__"])
def test_other_arguments_under_a_known_key_raise_and_write_nothing(bank, way, has_run):
    keyed = crediting(bank).using(key=1)
    in_context(bank, keyed.defer, 5)
    if has_run:
        bank.work()
    assert reason_of(bank, getattr(keyed, way), 6) == "reused"
    run_tasks(bank.app)
    assert (bank.amounts(), bank.count("tasks"), bank.count("records")) == ([5], 0, 1)


@pytest.mark.databases("postgresql", "mariadb")
def test_an_old_snapshot_does_not_hide_a_known_key_from_defer(bank):
    keyed = crediting(bank).using(key=1)
    with bank.app.app_context():
        bank.session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
        bank.run("SELECT * FROM payment")
        in_context(bank, keyed, 5)
        keyed.defer(5)
        with pytest.raises(IdempotencyError, match="other arguments"):
            keyed.defer(6)
        bank.session.commit()
    assert (bank.count("tasks"), bank.amounts()) == (0, [5])


@pytest.mark.parametrize("pending", ["added", "flushed", "deferred"])
def test_a_call_leaves_its_callers_uncommitted_changes_alone(bank, pending):
    keyed = bank.task(lambda: time_out(), name="failing").using(key=1)
    with bank.app.app_context():
        keyed.defer() if pending == "deferred" else bank.add()
        if pending == "flushed":
            bank.session.flush()
        with pytest.raises(UsageError, match="Commit them first"):
            keyed()
        bank.session.commit()
    assert (bank.count("tasks"), bank.amounts()) == ((1, []) if pending == "deferred" else (0, [5]))


def test_racing_defers_of_one_key(bank):
    defer = crediting(bank).using(key=1).defer
    in_parallel(lambda _: in_context(bank, defer, 5), 4)
    assert (bank.work(), bank.amounts()) == ((1, 0), [5])


@pytest.mark.parametrize("way", ["defer", "__call__"])
def test_a_key_is_kept_for_its_retention(bank, way):
    keyed = crediting(bank).using(key=1, retention=timedelta(days=3))
    for _ in range(2):
        in_context(bank, getattr(keyed, way), 5), bank.work()
    ((kept,),) = bank.sql("SELECT expires_at - written_at FROM idempotency_records")
    assert (round(kept / 86_400_000, 2), bank.amounts(), expire_keys(bank.app)) == (3, [5], 1)
    in_context(bank, getattr(keyed, way), 6), bank.work()
    assert bank.amounts() == [5, 6]


def test_a_delayed_task_waits(bank):
    in_context(bank, crediting(bank).using(delay=timedelta(hours=1)).defer, 5)
    assert bank.sql("SELECT due_at - created_at FROM idempotency_tasks") == [(3_600_000,)]
    assert (bank.work(), run_tasks(bank.app), bank.amounts()) == ((0, 0), 1, [5])


@pytest.mark.databases("memory", "psycopg2", *THREE)
@pytest.mark.parametrize("atomic", [None, True, False])
def test_a_repeated_call_returns_the_first_result(bank, atomic):
    @bank.task(atomic=atomic)
    def collect(amount, currency="EUR"):
        bank.pay(amount)
        return {"paid": Decimal(amount), "currency": currency}

    call = partial(in_context, bank, collect.using(key="m1"))
    assert [call(5), call(amount=5), call(5, "EUR")] == [PAID] * 3
    assert (bank.amounts(), bank.count("tasks"), bank.cases()) == ([5], 0, [])


@pytest.mark.parametrize("finisher", ["a repeat", "a worker"])
def test_a_call_that_fails_part_way_is_resumed(bank, finisher):
    collection = Collection(bank)
    collection.mishaps.append(time_out)
    with pytest.raises(TimeoutError):
        collection.call(5)
    assert (bank.work(), bank.amounts(), bank.cases()) == ((0, 0), [-5], [])
    if finisher == "a worker":
        assert run_tasks(bank.app) == 1
    assert (collection.call(5), bank.amounts(), bank.count("tasks")) == (PAID, [-5, 5], 0)
    assert (len(collection.keys), len(set(collection.keys))) == (2, 1)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_worker_finishes_a_call_whose_process_is_killed(bank):
    collection = Collection(bank)
    if (child := os.fork()) == 0:
        bank.engine.dispose(close=False)
        collection.mishaps.append(lambda: os.kill(os.getpid(), signal.SIGKILL))
        with suppress(BaseException):
            collection.call(5)
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert reason_of(bank, collection.task.using(key="m1"), 5) == "in_progress"
    bank.lapse_reservations()
    assert (run_tasks(bank.app), collection.call(5), bank.amounts()) == (1, PAID, [-5, 5])


@pytest.mark.parametrize(("derives", "is_finished"), [(False, 0), (True, 1)])
def test_a_call_that_leaves_nothing_frees_its_key(bank, derives, is_finished):
    mishaps = [time_out]

    @bank.task
    def credit(amount):
        bank.add(amount)
        bank.session.flush()
        if derives:
            attempt.derived_key("charge")
        if mishaps:
            mishaps.pop()()

    with pytest.raises(TimeoutError):
        in_context(bank, credit.using(key=1), 5)
    assert (run_tasks(bank.app), bank.amounts()) == (is_finished, [5] * is_finished)
    if not derives:
        in_context(bank, credit.using(key=1), 6)
        assert bank.amounts() == [6]


@pytest.mark.databases("postgresql", "mariadb")
def test_a_defer_outlives_a_call_of_its_key_that_fails(bank):
    gate, mishaps = Gate(), [time_out]
    credit = bank.task(lambda: gate.wait() or (mishaps and mishaps.pop()()) or bank.pay(), name="c")
    keyed = credit.using(key=1)
    with gate.holding(lambda: in_context(bank, keyed)) as call:
        assert reason_of(bank, keyed) == "in_progress"
        in_context(bank, keyed.defer)
    assert isinstance(call.exception(), TimeoutError)
    assert (bank.work(), bank.amounts()) == ((1, 0), [5])


def test_a_call_after_a_deferred_run_returns_none(bank):
    collection = Collection(bank)
    in_context(bank, collection.task.using(key="m1").defer, 5)
    assert (bank.work(), collection.call(5), bank.amounts()) == ((1, 0), None, [-5, 5])


def test_a_call_runs_a_deferred_task_in_its_place(bank):
    collection = Collection(bank)
    in_context(bank, collection.task.using(key="m1", delay=timedelta(hours=1)).defer, 5)
    assert (collection.call(5), run_tasks(bank.app), bank.amounts()) == (PAID, 0, [-5, 5])


def test_an_overtaken_call_gets_an_ordinary_error(bank):
    collection, gate = Collection(bank), Gate()
    collection.mishaps.append(gate.wait)
    with gate.holding(lambda: collection.call(5)) as overtaken:
        bank.lapse_reservations()
        assert collection.call(5) == PAID
    assert (overtaken.exception().reason, bank.amounts()) == ("in_progress", [-5, 5])


def test_a_call_that_commits_and_then_fails_is_a_case_with_its_caller(bank):
    credit = bank.task(lambda: bank.pay() and time_out(), name="credit")
    keyed = credit.using(key=1, caller=("shop", 7))
    with pytest.raises(TimeoutError):
        in_context(bank, keyed)
    assert (reason_of(bank, keyed), run_tasks(bank.app)) == ("outcome_unknown", 0)
    (case,) = bank.cases()
    assert (case["kind"], case["caller"]) == ("outcome unknown", ["shop", "7"])
    assert bank.cli("resolve", case["id"], "--status", "200", "--body", "[1]").exit_code == 0
    assert (in_context(bank, keyed), bank.amounts(), bank.count("tasks")) == ([1], [5], 0)


def test_a_failed_task_that_an_operator_closes_keeps_its_key(bank):
    failing = bank.task(lambda: time_out(), name="failing", retries=0)
    bank.route(commit=True)(lambda: failing.using(key=1).defer() or {})
    bank.post(), bank.work()
    (case,) = bank.cases()
    assert (case["caller"], bank.cli("resolve", case["id"], "--status", "200").exit_code) == (
        ["ann"],
        0,
    )
    in_context(bank, failing.using(key=1).defer)
    assert bank.count("tasks") == 0


@pytest.mark.databases("sqlite")
def test_a_webhook_handler_answers_with_the_policys_errors(bank):
    collection = Collection(bank)
    bank.plain_route()(lambda: collection.task.using(key="event")(request.json))
    assert [bank.post("/plain", json=amount).status_code for amount in (5, 5, 6)] == [200, 200, 422]
    assert bank.amounts() == [-5, 5]


@pytest.mark.databases("memory")
def test_a_derived_key_is_stable_or_refused(bank):
    derive = bank.task(lambda: attempt.free() or attempt.derived_key("charge"), name="derive")
    with pytest.raises(UsageError, match=r"using\(key="):
        in_context(bank, derive)
    first, again, other = (in_context(bank, derive.using(key=key)) for key in (1, "1", 2))
    assert first == again != other


@pytest.mark.databases("memory")
def test_a_keyed_call_inside_another_attempt_is_refused(bank):
    credit = crediting(bank)
    bank.route()(lambda: credit.using(key=1)(5))
    with pytest.raises(UsageError, match="Defer it"):
        bank.post()


@pytest.mark.databases("sqlite")
def test_a_task_in_a_nested_app_context_says_why_it_cannot_run(bank):
    credit = crediting(bank)
    bank.route(required=False)(lambda: in_context(bank, credit, 5) or {})
    with pytest.raises(UsageError, match="another app context"):
        bank.post()
    assert (bank.post(key=None).status_code, bank.amounts()) == (200, [5])


@pytest.mark.databases("memory")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"delay": timedelta(seconds=-1)}, "delay: Must be a timedelta from 0"),
        ({"delay": 5}, "delay: Must be a timedelta"),
        ({"key": None}, "key: "),
        ({"key": 1.5}, "key must be a stable id"),
        ({"key": ("order", "")}, "key must not be empty"),
        ({"caller": object()}, "caller must be a stable id"),
        ({"retention": timedelta(days=1)}, "needs key="),
        ({"key": 1, "retention": timedelta(0)}, "retention: Must be a positive"),
        ({"priority": 1}, "priority: "),
    ],
)
def test_bad_options_raise_at_the_call(bank, options, cause):
    with pytest.raises(UsageError, match=cause):
        crediting(bank).using(**options)


@pytest.mark.databases("memory")
def test_a_call_cannot_be_delayed(bank):
    with pytest.raises(UsageError, match="defer it"):
        in_context(bank, crediting(bank).using(key=1, delay=timedelta(hours=1)), 5)
    assert (bank.count("tasks"), bank.count("reservations")) == (0, 0)


def test_a_call_that_fails_after_a_write_of_no_rows_frees_its_key(bank):
    fail = bank.task(lambda: bank.run("DELETE FROM payment") and time_out(), name="fail")
    for _ in range(2):
        with pytest.raises(TimeoutError):
            in_context(bank, fail.using(key=1))
    assert (bank.count("tasks"), bank.count("reservations")) == (0, 0)
