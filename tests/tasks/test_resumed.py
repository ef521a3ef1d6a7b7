"""A task that a view calls is finished for a client that never comes back."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from flask import abort, has_request_context, request
from werkzeug.exceptions import Conflict

from flask_idem import attempt
from flask_idem.testing import expire_keys, run_tasks
from tests.support.bank import IN_PROGRESS, KEY, THREE, Gate, is_replay, problem

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]


class Payouts:
    """Holds 5, asks a provider, and then books 7."""

    def __init__(self, bank, atomic, **options):
        self.bank, self.sent, self.is_down, self.gate = bank, [], True, None

        @bank.task(atomic=atomic, **options)
        def pay_out(amount):
            attempt.step("hold", lambda: bank.add(-amount) and None)
            transfer = attempt.step("send", self.send)
            bank.add(7)
            return {"transfer": transfer}

        self.task = pay_out

        @bank.route(atomic=atomic, required=False)
        def view():
            if "check" in request.args:
                attempt.step("check", lambda: bank.add(0) and None)
            result = pay_out(request.json["amount"])
            return abort(500) if "Fail" in request.headers else (result, 201)

    def send(self):
        self.sent.append(attempt.derived_key("send"))
        if self.gate:
            self.gate.wait()
        return abort(502) if self.is_down else len(self.sent)

    def state(self):
        with self.bank.app.app_context():
            record = self.bank.idem.lookup("ann", KEY)
        return record and (record.state, record.results)


@pytest.fixture(params=[None, True], ids=["default", "atomic"])
def payouts(request, bank):
    return Payouts(bank, request.param, retries=1)


def test_in_a_view_that_succeeds_it_leaves_nothing_waiting(bank, payouts):
    payouts.is_down = False
    assert [bank.post().json for _ in range(2)] == [{"transfer": 1}] * 2
    assert (bank.amounts(), bank.count("tasks"), bank.runs) == ([-5, 7], 0, 1)


@pytest.mark.parametrize("path", ["/pay", "/pay?check"])
def test_we_finish_it_and_a_late_retry_builds_its_answer(bank, payouts, path):
    body = {"json": {"amount": 5, "card": "private"}}
    assert bank.post(path, **body).status_code == 502
    assert b"private" not in bytes(bank.sql("SELECT payload FROM idempotency_tasks")[0][0])
    payouts.is_down = False
    assert (bank.work(), payouts.state()) == ((0, 0), ("unfinished", {}))  # A retry may yet come.
    (wait,) = bank.sql("SELECT due_at - created_at FROM idempotency_tasks")[0]
    assert (wait, run_tasks(bank.app), bank.count("tasks")) == (300_000, 1, 0)
    assert bank.amounts()[-2:] == [-5, 7]
    state = "unfinished" if "check" in path else "completed"
    assert payouts.state() == (state, {"pay_out": {"transfer": 2}})

    retry = bank.post(path, **body)
    assert (retry.status_code, retry.json) == (201, {"transfer": 2})
    assert is_replay(bank.post(path, **body))
    assert (len(bank.amounts()), len(set(payouts.sent))) == (2 + ("check" in path), 1)


def test_a_retry_that_comes_first_finishes_it_itself(bank, payouts):
    bank.post()
    payouts.is_down = False
    assert (bank.post().status_code, bank.count("tasks"), bank.amounts()) == (201, 0, [-5, 7])


def test_a_view_that_fails_after_its_task_has_nothing_unfinished(bank, payouts):
    payouts.is_down = False
    bank.post(headers=[("Fail", "yes")])
    bank.sql("UPDATE idempotency_records SET written_at = 0")
    assert (bank.cases(), bank.count("tasks"), payouts.state()[0]) == ([], 0, "completed")
    assert (expire_keys(bank.app), payouts.state()) == (1, None)


@pytest.mark.parametrize("first", ["worker", "retry"])
@pytest.mark.parametrize("lapses", [False, True])
def test_a_worker_and_a_retry_do_not_both_finish_it(bank, payouts, first, lapses):
    bank.post()
    payouts.is_down, payouts.gate = False, Gate()
    rivals = [lambda: run_tasks(bank.app), bank.post][:: 1 if first == "worker" else -1]
    with payouts.gate.holding(rivals[0]):
        if lapses:
            bank.lapse_reservations()
        second = rivals[1]()
        if not lapses:
            assert problem(second) == IN_PROGRESS if first == "worker" else second == 0
    run_tasks(bank.app)
    assert (bank.post().status_code, bank.amounts(), bank.count("tasks")) == (201, [-5, 7], 0)


def test_one_that_cannot_be_finished_becomes_a_case_and_can_be_tried_again(bank, payouts):
    bank.post()
    bank.sql("UPDATE idempotency_records SET written_at = 0")
    assert bank.cases() == []  # We are still going to try.
    assert [run_tasks(bank.app) for _ in range(2)] == [0, 0]
    (case,) = bank.cases()
    assert (case["kind"], case["route"], case["caller"]) == ("failed task", "POST /pay", ["ann"])
    assert (case["task"], case["arguments"], case["steps"]) == ("pay_out", [[5], {}], ["hold"])
    payouts.is_down = False
    bank.cli("resolve", case["id"], "--free")
    assert (bank.work(), bank.amounts(), bank.cases()) == ((1, 0), [-5, 7], [])


@pytest.mark.parametrize("how", ["forget", "erase"])
def test_it_is_not_started_afresh_once_its_steps_are_gone(bank, payouts, how):
    bank.post()
    payouts.is_down = False
    key = ["--key", KEY] if how == "forget" else []
    assert bank.cli(how, "--caller", "ann", *key, "--yes").exit_code == 0
    run_tasks(bank.app)
    assert (bank.amounts(), bank.count("tasks")) == ([-5], 0)


@pytest.mark.databases("memory")
def test_with_no_key_it_just_runs_and_commits(bank, payouts):
    payouts.is_down = False
    assert bank.post(key=None).json == {"transfer": 1}
    with bank.app.test_request_context():
        assert payouts.task(6) == {"transfer": 2}
    assert (bank.amounts(), bank.count("tasks"), bank.count("records")) == ([-5, 7, -6, 7], 0, 0)


def test_a_task_calls_another(bank):
    failures = [LookupError]

    @bank.task
    def hold():
        return attempt.step("hold", lambda: bank.add(1) and "held")

    @bank.task
    def check_out():
        held = hold()
        if failures:
            raise failures.pop()
        return [held, attempt.step("ship", lambda: bank.add(2) and "shipped")]

    bank.route()(check_out)
    with pytest.raises(LookupError):
        bank.post()
    assert (run_tasks(bank.app), bank.amounts()) == (1, [1, 2])
    assert (bank.post().json, bank.amounts()) == (["held", "shipped"], [1, 2])


@pytest.mark.databases("sqlite")
def test_a_second_task_is_finished_although_the_first_is_dismissed_late(bank, monkeypatch):
    down, queue = {"first", "second"}, lambda: bank.app.extensions["idempotency"].store.tasks

    def work(name, amount):
        attempt.step(name, lambda: bank.add(-amount) and None)
        if name in down:
            down.remove(name)
            abort(502)
        bank.add(amount)

    def retry_and_then_dismiss(*arguments, **options):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(bank.post).result().status_code == 502
        return queue().dismiss(*arguments, **options)

    first = bank.task(lambda: work("first", 1), name="first")
    second = bank.task(lambda: work("second", 2), name="second")
    bank.route()(lambda: [first(), second()])
    bank.post()
    monkeypatch.setattr(queue(), "dismiss", retry_and_then_dismiss)
    assert [run_tasks(bank.app) for _ in range(2)] == [1, 1]
    assert bank.amounts() == [-1, 1, -2, 2]


@pytest.mark.parametrize(
    ("then", "amounts"), [("nothing", [-5, 7]), ("refunds", [-5, 5]), ("refused", [-5])]
)
def test_a_view_answers_for_a_task_that_has_raised(bank, then, amounts):
    @bank.task
    def pay_out():
        attempt.step("hold", lambda: bank.add(-5) and None)
        if has_request_context():
            bank.add(9)
            raise Conflict if then == "refused" else TimeoutError
        bank.add(7)

    @bank.route(commit=True)
    def view():
        try:
            return [pay_out()]
        except TimeoutError:
            if then == "refunds":
                bank.add(5)
            return {"status": "pending"}, 202

    bank.post()
    run_tasks(bank.app)
    assert (bank.amounts(), bank.count("tasks")) == (amounts, 0)
    assert is_replay(bank.post()) == (then != "nothing")
