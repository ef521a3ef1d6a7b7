"""Cases and tasks are listed by filter and by page."""

import json
import random
import tracemalloc
from datetime import timedelta

import pytest
from flask import abort

from flask_idem import UsageError, attempt
from flask_idem.operations import cases, resolution
from flask_idem.testing import run_tasks
from tests.support.bank import EVERYWHERE, THREE, Gate
from tests.tasks.test_keys import in_context

pytestmark = pytest.mark.databases(*THREE)


def open_cases(bank, seed, count):
    """Open cases of every kind at random, and return the route, caller and kind of each."""
    chance, opened, turns = random.Random(seed), [], []
    task = bank.task(lambda: 1 / 0, name="mail", retries=0)
    bank.route("/a")(lambda: bank.pay() and abort(502))
    bank.route("/b")(lambda: attempt.step(turns.pop(), dict) or abort(502))
    for number in range(count):
        caller, kind = chance.choice(["ann", "bob"]), chance.choice([*cases._KINDS])
        if kind == "failed task":
            in_context(bank, task.using(key=number, caller=caller).defer)
            opened.append(("task mail", (caller,), kind))
            continue
        path = "/a" if kind == "outcome unknown" else "/b"
        for step in range(2 if kind == "changed steps" else 1):
            turns.append(f"step {step}")
            bank.post(path, key=str(number), caller=caller)
        opened.append((f"POST {path}", (caller,), kind))
    run_tasks(bank.app)
    # Many at one instant, so that a page ends among equals.
    bank.sql("UPDATE idempotency_records SET written_at = 1000")
    return opened


@pytest.mark.databases(*EVERYWHERE, "pg8000", "mysqlclient")
def test_pages_under_any_filter_give_each_case_once(bank, monkeypatch):
    monkeypatch.setattr(cases, "_POSITIONS", 5)
    monkeypatch.setattr(cases, "PAGE", 2)
    opened = open_cases(bank, seed=1, count=24)
    filters = [{}, {"route": "POST /b"}, {"route": "task mail"}, {"caller": "bob"}]
    filters += [{"kind": kind} for kind in cases._KINDS] + [
        {"kind": "failed task", "caller": "ann"}
    ]
    with bank.app.app_context():
        for which in filters:
            paged = []
            while page := bank.idem.cases(**which, limit=3, after=paged[-1] if paged else None):
                paged += page
                assert len(paged) <= len(opened)
            assert paged == bank.idem.cases(**which)
            assert paged == sorted(paged, key=lambda case: (case.opened_at, case.id))
            wanted = {*which.values()}
            expected = [each for each in opened if wanted <= {each[0], *each[1], each[2]}]
            assert expected
            assert sorted((c.route, c.caller, c.kind) for c in paged) == sorted(expected)
            assert bank.idem.case(paged[0].id) == paged[0]
    listed = bank.cli("cases", "--caller", "ann", "--kind", "failed task", "--limit", "1", "--json")
    assert [case["id"] for case in json.loads(listed.stdout)] == [paged[0].id]


@pytest.mark.databases("sqlite")
def test_listing_and_resolving_take_flat_memory(bank, monkeypatch):
    monkeypatch.setattr(resolution, "PAGE", 5)
    monkeypatch.setattr(cases, "PAGE", 5)
    bank.route()(lambda: attempt.step("big", lambda: "x" * 100_000) and bank.pay() and abort(502))
    for number in range(150):
        bank.post(key=str(number))
    tracemalloc.start()
    try:
        done = bank.cli("resolve", "--route", "POST /pay", "--status", "200", "--yes", "--json")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (json.loads(done.stdout)["resolved"], bank.count("history")) == (150, 150)
    assert peak < 150 * 100_000 / 2


@pytest.mark.databases(*EVERYWHERE[1:], "pg8000")
def test_tasks_that_wait_run_or_retry_are_listed(bank):
    gate, hour = Gate(), timedelta(hours=1)
    in_context(bank, bank.task(lambda: 1 / 0, name="flaky", backoff=hour).defer)
    in_context(bank, bank.task(lambda: 1 / 0, name="hopeless", retries=0).defer)
    bank.work()
    later = bank.task(lambda to: None, name="later").using(delay=2 * hour, caller="ann")
    in_context(bank, later.defer, "ann@example.com")
    in_context(bank, bank.task(lambda: gate.wait(), name="slow").defer)
    with gate.holding(bank.work), bank.app.app_context():
        slow, flaky, waiting = tasks = bank.idem.tasks()
        assert [task.state for task in tasks] == ["running", "retrying", "waiting"]
        assert bank.idem.tasks(after=slow, limit=1) == bank.idem.tasks(state="retrying") == [flaky]
    assert (flaky.tries, flaky.error) == (1, "ZeroDivisionError")
    assert (waiting.caller, waiting.arguments) == (("ann",), (["ann@example.com"], {}))
    listed = json.loads(bank.cli("tasks", "--name", "later", "--json").stdout)
    assert [task["id"] for task in listed] == [waiting.id]


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize(
    "wrong",
    [{"kind": "odd"}, {"after": "x"}, {"limit": -1}, {"route": "\0"}, {"since": "2027"}, {"by": 1}],
)
def test_a_wrong_filter_is_named(bank, wrong):
    with bank.app.app_context(), pytest.raises(UsageError, match=f"{next(iter(wrong))}|datetime"):
        bank.idem.cases(**wrong)


@pytest.mark.databases("sqlite")
def test_stats_says_whether_to_act(bank):
    bank.route()(bank.pay)
    bank.route("/case")(lambda: bank.pay() and abort(502))
    bank.post(), bank.lapse_reservations()
    healthy = bank.cli("stats").output
    assert ("Nothing needs a person" in healthy, "Lapsed" in healthy) == (True, False)
    bank.post("/case", key="other")
    assert "1 case(s) need a person" in bank.cli("stats").output
