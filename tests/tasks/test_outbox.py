"""`@idem.task` and `.defer()`: the outbox."""

import signal
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta

import pytest
from flask import abort, has_request_context, request

from flask_idem import UsageError, attempt
from flask_idem.testing import expire_keys, run_tasks
from tests.support.bank import THREE, Bank, Gate, in_parallel
from tests.support.processes import wait_until

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]

NO_PAUSE = timedelta(0)


def crediting(bank, **options):
    @bank.task(**options)
    def credit(amount):
        bank.add(amount)

    return credit


def defer(bank, task, *arguments):
    with bank.app.app_context():
        for argument in arguments:
            task.defer(argument)
        bank.session.commit()


@pytest.mark.databases("memory", "psycopg2", *THREE)
@pytest.mark.parametrize("options", [{}, {"atomic": True}, {"required": False}], ids=str)
def test_a_task_exists_if_and_only_if_its_transaction_commits(bank, options):
    credit = crediting(bank)

    @bank.route(**options)
    def view():
        credit.defer(1)
        bank.session.rollback()
        with suppress(LookupError), bank.session.begin_nested():
            credit.defer(2)
            raise LookupError
        credit.defer(amount=3)
        bank.session.commit()
        return {}

    bank.post(key=None if "required" in options else "key")
    assert (bank.amounts(), bank.work(), bank.work()) == ([], (1, 0), (0, 0))
    assert (bank.amounts(), bank.count("tasks")) == ([3], 0)


def test_a_deferred_task_counts_as_the_views_write(bank):
    credit = crediting(bank)
    bank.route()(lambda: credit.defer(1) or bank.session.commit() or abort(400))
    bank.route("/held", atomic=True)(lambda: credit.defer(2) or bank.session.commit() or abort(500))
    for _ in range(2):
        bank.post(), bank.post("/held", key="held")
    assert (bank.work(), bank.amounts()) == ((1, 0), [1])


@pytest.mark.databases("memory")
def test_an_app_with_no_tasks_has_no_table_for_them(bank):
    assert "idempotency_tasks" not in bank.db.metadata.tables
    assert "no tasks" in bank.cli("work", "--once").output
    credit = bank.idem.task(lambda: None)
    with bank.app.app_context(), pytest.raises(UsageError, match="create_all") as raised:
        credit.defer()
    assert "first task adds idempotency_tasks" in str(raised.value)
    tables = [name for name in bank.db.metadata.tables if name.startswith("idempotency_")]
    assert [name for name in tables if name not in str(raised.value)] == []


@pytest.mark.databases("memory")
@pytest.mark.parametrize(
    "argument", [object(), float("nan"), b"", {1: "a"}, [{"a": {2}}], "x" * 2**20], ids=type
)
def test_arguments_that_are_not_json_fail_before_anything_commits(bank, argument):
    credit = crediting(bank)
    bank.route()(lambda: bank.add() and (credit.defer(argument) or bank.pay()))
    with pytest.raises(UsageError, match="arguments of task 'credit'"):
        bank.post()
    with bank.app.app_context(), pytest.raises(TypeError, match="amount"):
        credit.defer()
    assert (bank.amounts(), bank.count("tasks")) == ([], 0)


@pytest.mark.databases("memory")
def test_mistakes_in_a_declaration(bank):
    crediting(bank), crediting(bank)
    with pytest.raises(UsageError, match="Two tasks are named 'credit'"):
        bank.task(name="credit")(lambda: None)
    with pytest.raises(UsageError, match="retries: "):
        bank.task(retries=-1)(lambda: None)
    with pytest.raises(UsageError, match="takes a function"):
        bank.task("credit")


def test_a_failing_task_backs_off_holds_up_no_other_and_becomes_a_case(bank):
    is_broken = [True]

    @bank.task(retries=2, backoff=timedelta(seconds=100))
    def credit(amount):
        assert not has_request_context()
        bank.add(amount)
        bank.session.flush()
        if amount < 0 and is_broken:
            raise LookupError("private")

    defer(bank, credit, -1, 1, 2)
    assert (bank.work(), bank.work(), sorted(bank.amounts())) == ((2, 1), (0, 0), [1, 2])
    for longest in (100, 200):
        (left,) = bank.sql("SELECT due_at - created_at FROM idempotency_tasks")[0]
        assert 0.75 * longest <= left / 1000 <= longest + 30
        assert (bank.cases(), run_tasks(bank.app)) == ([], 0)
    (case,) = bank.cases()
    assert (case["kind"], case["route"]) == ("failed task", "task credit")
    assert (case["arguments"], case["error"]) == ([[-1], {}], "LookupError")
    assert run_tasks(bank.app) == 0

    is_broken.clear()
    assert bank.cli("resolve", "--route", "task credit", "--free", "--yes").exit_code == 0
    assert (bank.work(), sorted(bank.amounts()), bank.cases()) == ((1, 0), [-1, 1, 2], [])


def test_a_task_has_steps_derived_keys_and_callbacks(bank):
    keys, called = [], []

    @bank.task(backoff=NO_PAUSE)
    def pay_out(amount):
        attempt.step("hold", lambda: bank.add(-amount) and None)
        keys.append(attempt.derived_key("send"))
        attempt.on_commit(lambda: called.append(bank.amounts())) if len(keys) == 2 else 1 / 0
        bank.add(amount)

    defer(bank, pay_out, 5)
    assert (bank.work(), len(set(keys)), called) == ((1, 1), 1, [[-5, 5]])


@pytest.mark.parametrize(("atomic", "amounts"), [(None, [5]), (True, []), (False, [5])])
def test_a_task_that_commits_and_then_fails(bank, atomic, amounts):
    @bank.task(atomic=atomic, retries=3, backoff=NO_PAUSE)
    def credit(amount):
        bank.pay(amount)
        raise LookupError

    defer(bank, credit, 5)
    assert (bank.work(), bank.amounts()) == ((0, 4 if atomic else 1), amounts)
    (case,) = bank.cases()
    assert case["kind"] == ("failed task" if atomic else "outcome unknown")
    assert bank.cli("resolve", case["id"], "--status", "200").exit_code == 0
    assert (bank.work(), bank.cases(), bank.count("tasks")) == ((0, 0), [], 0)


def test_a_task_whose_row_outlives_its_success_does_not_run_again(bank, monkeypatch):
    defer(bank, crediting(bank), 5)
    with monkeypatch.context() as patch:
        patch.setattr(bank.app.extensions["idempotency"].store.tasks, "finish", lambda *_, **__: 0)
        bank.work()
    expire_keys(bank.app)
    bank.cli("sweep")
    assert (run_tasks(bank.app), bank.amounts(), bank.count("tasks")) == (1, [5], 0)
    assert expire_keys(bank.app) == 1


@pytest.mark.parametrize("lapses", [False, True])
def test_a_slow_task_is_not_run_twice(bank, lapses):
    gate = Gate()

    @bank.task
    def credit(amount):
        gate.wait()
        bank.add(amount)

    defer(bank, credit, 5)
    with gate.holding(lambda: run_tasks(bank.app)):
        if lapses:
            bank.lapse_reservations()
        assert run_tasks(bank.app) == lapses
    assert (bank.amounts(), bank.count("tasks")) == ([5], 0)


def test_many_workers_run_each_task_once(bank):
    defer(bank, crediting(bank), *range(120))
    with bank.app.app_context():
        worker = bank.app.extensions["idempotency.outbox"].worker()
    in_parallel(lambda _: worker.drain(), 4)
    run_tasks(bank.app)
    assert sorted(bank.amounts()) == list(range(120))


def test_a_task_of_an_unknown_name_waits_and_is_reported(make_bank, caplog):
    newer, older = make_bank(), make_bank()
    defer(newer, crediting(newer, name="new"), 1)
    defer(older, crediting(older), 2)
    assert (older.work(), older.amounts()) == ((1, 0), [2])
    assert "Tasks named 'new' are waiting" in caplog.text
    with older.app.app_context():
        assert older.idem.stats()["unknown_tasks"] == 1
    assert (newer.work(), newer.amounts()) == ((1, 0), [2, 1])


@pytest.mark.parametrize("atomic", [None, True])
def test_a_commit_wakes_the_scheduler(make_bank, atomic):
    bank = make_bank(IDEMPOTENCY_POLL_SECONDS=3600)
    credit = crediting(bank)
    bank.route(atomic=atomic)(lambda: credit.defer(request.json) or bank.session.commit() or {})
    # Its first look comes by itself, and is its last for an hour.
    for amounts in ([1], [1, 2], [1, 2, 3]):
        bank.post(key=str(amounts), json=amounts[-1]) if len(amounts) < 2 else defer(
            bank, credit, amounts[-1]
        )
        wait_until(lambda amounts=amounts: bank.amounts() == amounts, 30)


@pytest.mark.databases("sqlite")
def test_any_request_starts_the_search_for_what_an_earlier_process_left(make_bank):
    earlier, bank = make_bank(), make_bank(IDEMPOTENCY_POLL_SECONDS=0.05)
    defer(earlier, crediting(earlier), 5)
    crediting(bank)
    bank.post("/nowhere", method="GET")
    wait_until(lambda: bank.amounts() == [5], 30)


@pytest.mark.databases("sqlite")
def test_arguments_are_encrypted_and_rekeyed(make_bank):
    old, new = ("a" * 43 + "=", "b" * 43 + "=")
    first, both, last = (
        make_bank(IDEMPOTENCY_ENCRYPTION_KEYS=k) for k in ([old], [new, old], [new])
    )
    tasks = [crediting(bank) for bank in (first, both, last)]
    defer(first, tasks[0], 123456)
    assert b"123456" not in first.sql("SELECT payload FROM idempotency_tasks")[0][0]
    assert both.cli("rekey").exit_code == 0
    assert (last.work(), last.amounts()) == ((1, 0), [123456])


def create_app(url):
    """For `flask idem work`. Its task stops or kills its worker, as the amount says."""
    bank = Bank(url, IDEMPOTENCY_LEASE_SECONDS=1)

    @bank.task(retries=0)
    def credit(amount):
        bank.add(amount)
        if amount < 0:
            signal.raise_signal(-amount)

    bank.app.credit = credit
    return bank.app


def work_in_a_process(url, *options):
    app = f"tests.tasks.test_outbox:create_app({url!r})"
    command = [sys.executable, "-m", "flask", "--app", app, "idem", "work", *options]
    return subprocess.run(command, capture_output=True, timeout=60).returncode


@pytest.mark.databases("postgresql")
def test_sigterm_finishes_the_running_task_and_gives_back_the_rest(bank, database_url):
    credit = crediting(bank)
    for amount in (1, 2, 3, -signal.SIGTERM, 4, 5):
        defer(bank, credit, amount)
    assert work_in_a_process(database_url) == 0
    assert -signal.SIGTERM in bank.amounts()
    left = 6 - len(bank.amounts())
    assert bank.sql("SELECT tries FROM idempotency_tasks") == [(0,)] * left
    assert (bank.work(), len(bank.amounts())) == ((left, 0), 6)


@pytest.mark.databases("postgresql")
def test_a_task_that_kills_its_workers_becomes_a_case(bank, database_url):
    credit = crediting(bank, retries=0)
    defer(bank, credit, -signal.SIGKILL)
    for _ in range(2):
        assert work_in_a_process(database_url, "--once") == -signal.SIGKILL
        bank.lapse_reservations()
        bank.sql("UPDATE idempotency_tasks SET due_at = 0")
    assert (bank.work(), bank.amounts()) == ((0, 1), [])
    assert bank.cases()[0]["error"] == "its worker died"


@pytest.mark.databases("sqlite")
def test_a_process_exits_although_tasks_are_still_due(database_url):
    program = f"""
import threading
from tests.support.bank import Bank
bank, has_run = Bank({database_url!r}, IDEMPOTENCY_POLL_SECONDS=0.01), threading.Event()
again = bank.task(lambda: has_run.set() or again.defer())
bank.serve_a_request()
with bank.app.app_context():
    again.defer()
    bank.session.commit()
assert has_run.wait(30)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=40)
    assert (ended.returncode, ended.stderr) == (0, b"")
