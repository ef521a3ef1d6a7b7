"""An operator's decision is safe when it is stale, and leaves an entry that says whose it was."""

import getpass
import json
from contextlib import nullcontext, suppress
from datetime import UTC, datetime, timedelta

import pytest
from flask import abort

from flask_idem import GiveUp, UsageError, attempt
from flask_idem.testing import run_tasks
from tests.support.bank import EVERYWHERE, KEY, THREE, UNKNOWN, in_parallel, problem
from tests.tasks.test_keys import in_context, reason_of

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]


def call(bank, method, *args, **kwargs):
    with bank.app.app_context():
        return getattr(bank.idem, method)(*args, **kwargs)


def open_a_case(bank):
    bank.route()(lambda: bank.pay() and abort(502))
    bank.post()
    return call(bank, "cases")[0]


def test_a_stale_decision_does_not_free_a_later_case(bank):
    old = open_a_case(bank)
    call(bank, "resolve", old, free=True)
    bank.post()
    with pytest.raises(UsageError, match="has changed"):
        call(bank, "resolve", old, free=True)
    assert call(bank, "resolve", [old], free=True) == 0
    assert bank.cli("resolve", old.id, "--revision", old.revision, "--free").exit_code == 1
    assert (problem(bank.post()), bank.amounts(), bank.count("history")) == (UNKNOWN, [5, 5], 1)


def test_a_stale_decision_does_not_close_a_task_that_has_failed_again(bank):
    in_context(bank, bank.task(lambda: 1 / 0, retries=0).defer)
    bank.work()
    (old,) = call(bank, "cases")
    call(bank, "resolve", old, free=True)
    assert call(bank, "case", old.id) is None
    bank.work()
    with pytest.raises(UsageError, match="has changed"):
        call(bank, "resolve", old, discard=True)


def test_of_operators_who_race_one_decides(bank):
    case = open_a_case(bank)
    closed = in_parallel(lambda n: call(bank, "resolve", [case], status=200 + n, by=str(n)), 6)
    (entry,) = call(bank, "history")
    assert (sum(closed), entry.by) == (1, str(closed.index(1)))
    assert bank.post().status_code == entry.status == 200 + closed.index(1)


@pytest.mark.databases(*EVERYWHERE, "pg8000", "mysqlclient")
def test_the_history_says_who_and_why_and_outlives_the_record(bank):
    case = open_a_case(bank)
    call(
        bank, "resolve", case, status=201, body={"email": "a@b.c"}, by="Zoë", reason="paid \x1b[2J"
    )
    assert call(bank, "lookup", "ann", KEY).is_supplied
    assert "by an operator" in bank.cli("show", "--id", case.id).output
    assert bank.cli("erase", "--caller", "ann", "--yes", "--reason", "asked").exit_code == 0
    assert call(bank, "forget", "ann", KEY, by="bob") == 1
    entries = call(bank, "history")
    assert [(e.action, e.id, e.route, e.status, e.by, e.reason) for e in entries] == [
        ("forget", case.id, "POST /pay", None, "bob", None),
        ("erase", None, None, None, getpass.getuser(), "asked"),
        ("answer", case.id, "POST /pay", 201, "Zoë", "paid \x1b[2J"),
    ]
    assert bank.count("records") == 0
    assert call(bank, "history", caller="ann") == entries
    assert call(bank, "history", caller="bob") == []
    assert call(bank, "history", id=case.id, after=entries[0], limit=1) == entries[2:]
    stored = repr(bank.sql("SELECT * FROM idempotency_history"))
    assert not any(text in stored for text in ("'ann'", KEY, "a@b.c"))
    assert "\x1b" not in bank.cli("history", color=True).output


def test_the_history_is_kept_until_it_is_pruned(bank):
    call(bank, "resolve", open_a_case(bank), status=200)
    bank.sql("UPDATE idempotency_history SET written_at = 0")
    call(bank, "forget", "ann")
    bank.cli("sweep")
    before = (datetime.now(UTC) - timedelta(days=1)).isoformat()
    pruned = bank.cli("prune-history", "--before", before, "--yes", "--json")
    assert json.loads(pruned.stdout) == {"entries_deleted": 1}
    assert [entry.action for entry in call(bank, "history")] == ["forget"]


def test_no_change_commits_without_its_entry(bank):
    case = open_a_case(bank)
    for wrong in ({"reason": "x" * 1001}, {"by": "\0"}, {"by": 7}):
        with pytest.raises(UsageError, match="at most"):
            call(bank, "resolve", case, free=True, **wrong)
    bank.sql("DROP TABLE idempotency_history")
    with pytest.raises(UsageError, match="flask db migrate"):
        call(bank, "resolve", case, free=True)
    assert call(bank, "cases") == [case]


@pytest.mark.databases(*EVERYWHERE)
@pytest.mark.parametrize("way", ["pending", "flushed", "explicit"])
@pytest.mark.parametrize("commits", [False, True])
def test_a_decision_commits_with_the_repair_of_the_ledger(bank, way, commits):
    case = open_a_case(bank)
    with bank.app.app_context(), bank.session.begin() if way == "explicit" else nullcontext():
        if way != "explicit":
            bank.add(-5)
        if way == "flushed":
            bank.session.flush()
        bank.idem.resolve(case, free=True)
        if way == "explicit":
            bank.add(-5)
        bank.session.commit() if commits else bank.session.rollback()
    after = bank.amounts(), len(call(bank, "cases")), bank.count("history")
    assert after == (([5, -5], 0, 1) if commits else ([5], 1, 0))


@pytest.mark.parametrize("status", [200, 500])
def test_a_decision_is_held_with_the_commits_of_an_atomic_view(bank, status):
    @bank.route("/repair", atomic=True)
    def repair():
        bank.pay(-5)
        bank.idem.resolve(case, free=True)
        bank.session.commit()
        return {}, status

    case = open_a_case(bank)
    assert bank.post("/repair", key="repair").status_code == status
    after = bank.amounts(), len(call(bank, "cases"))
    assert after == (([5, -5], 0) if status == 200 else ([5], 1))


def test_a_discarded_task_never_runs_and_its_key_stays_used(bank):
    runs = []
    task = bank.task(lambda: runs.append(1) or 1 / 0, name="mail", retries=0)
    bank.route("/calls")(lambda: in_view())
    in_view = bank.task(lambda: attempt.step("hold", dict) or abort(502), name="pay", retries=0)
    request = open_a_case(bank)
    bank.post("/calls", key="calls")
    in_context(bank, task.using(key=1).defer)
    run_tasks(bank.app)
    with pytest.raises(UsageError, match="Only a task"):
        call(bank, "resolve", request, discard=True)
    assert bank.cli("resolve", "--kind", "failed task", "--discard", "--yes").exit_code == 0
    in_context(bank, task.using(key=1).defer)
    assert reason_of(bank, task.using(key=1)) == "not_stored"
    assert (run_tasks(bank.app), runs, call(bank, "cases")) == (0, [1], [request])
    assert bank.post("/calls", key="calls").status_code == 410


@pytest.mark.databases("sqlite")
def test_the_advice_on_unfinished_steps_is_not_to_repeat_them(bank):
    bank.route()(lambda: attempt.step("hold", dict) or abort(502))
    bank.post()
    bank.sql("UPDATE idempotency_records SET written_at = 0")
    (case,) = call(bank, "cases")
    refusal = bank.cli("resolve", case.id, "--free").output
    assert ("same key" in refusal, "forget" in refusal, [*case.actions]) == (
        True,
        False,
        ["answer"],
    )


@pytest.mark.databases("sqlite")
def test_a_refusal_is_not_supplied_as_a_keyed_calls_result(bank):
    task = bank.task(lambda: attempt.step("hold", dict) or 1 / 0, retries=0).using(key=1)
    with pytest.raises(ZeroDivisionError):
        in_context(bank, task)
    run_tasks(bank.app)
    (case,) = call(bank, "cases")
    with pytest.raises(UsageError, match="discard"):
        call(bank, "resolve", case, status=422, body={"error": "no"})
    call(bank, "resolve", case, status=200, body={"id": 7})
    assert in_context(bank, task) == {"id": 7}


@pytest.fixture
def gave_up(make_bank):
    """Give a bank whose view has called a task that gave up before any step."""
    bank, errors = make_bank(TESTING=False), [GiveUp("Not today.")]

    @bank.task
    def book(email):
        if errors:
            raise errors.pop()
        bank.add(5)

    bank.route()(lambda: book("ann@example.com") or {})
    bank.post()
    return bank


@pytest.mark.parametrize(
    ("decision", "status", "amounts"),
    [({"status": 202}, 202, []), ({"discard": True}, 410, []), ({"free": True}, 200, [5])],
)
def test_a_task_that_gave_up_before_a_step_is_settled(gave_up, decision, status, amounts):
    assert call(gave_up, "resolve", kind="failed task", **decision) == 1
    run_tasks(gave_up.app)
    assert gave_up.amounts() == amounts
    assert (gave_up.post().status_code, gave_up.amounts(), gave_up.cases()) == (status, amounts, [])


def test_such_a_case_closes_when_a_retry_does_the_task(gave_up):
    assert (gave_up.post().status_code, gave_up.amounts(), gave_up.cases()) == (200, [5], [])


def test_such_a_case_is_erased(gave_up):
    assert (call(gave_up, "erase", "ann"), gave_up.count("tasks")) == ((1, 1), 0)


def test_a_task_whose_view_has_answered_can_only_be_discarded(bank):
    @bank.task
    def book():
        raise GiveUp("Not today.")

    @bank.route()
    def view():
        with suppress(GiveUp):
            book()
        return {}

    bank.post()
    assert call(bank, "resolve", kind="failed task", status=201) == 0
    assert call(bank, "resolve", kind="failed task", discard=True) == 1
    assert (bank.post().status_code, bank.cases()) == (200, [])


def test_an_answer_for_a_deferred_task_closes_it_and_can_be_erased(bank):
    inner = bank.task(lambda: None, name="inner")
    outer = bank.task(lambda: inner() or 1 / 0, name="outer", retries=0)
    in_context(bank, outer.using(caller="ann").defer), bank.work()
    call(bank, "resolve", kind="failed task", status=200, body="ann@example.com")
    assert (bank.cases(), call(bank, "erase", "ann")) == ([], (1, 0))
    assert b"ann@example.com" not in bank.stored_bytes()


def test_a_joined_decision_that_fails_leaves_nothing_to_commit(bank):
    case = open_a_case(bank)
    bank.sql("DROP TABLE idempotency_history")
    with bank.app.app_context():
        bank.add(-5)
        with pytest.raises(UsageError):
            bank.idem.resolve(case, free=True)
        bank.session.commit()
    assert (bank.amounts(), call(bank, "cases")) == ([5, -5], [case])


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("ending", ["commit", "rollback", "close"])
def test_a_joined_decision_that_is_never_committed_is_reported(bank, caplog, ending):
    case = open_a_case(bank)
    expected = pytest.raises(UsageError) if ending == "close" else nullcontext()
    with bank.app.app_context(), expected:
        bank.add(-5), bank.idem.resolve(case, free=True), getattr(bank.session, ending)()
    assert ("has not taken effect" in caplog.text) == (ending == "close")


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(
    "wrong", [{"status": "201"}, {"body": object()}, {"body": b"{no"}, {"headers": {"A": "b\nc"}}]
)
def test_an_answer_that_cannot_be_sent_is_refused(bank, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong)).removesuffix("s")):
        call(bank, "resolve", open_a_case(bank), **{"status": 201} | wrong)
