"""Erasing reaches a caller's tasks and a domain key's result, and frees no key."""

import json
from datetime import timedelta

import pytest
from cryptography.fernet import Fernet

from flask_idem import GiveUp, attempt
from flask_idem.testing import expire_keys, run_tasks
from tests.support.bank import EVERYWHERE, THREE
from tests.tasks.test_keys import in_context, reason_of

pytestmark = pytest.mark.databases(*THREE)

EMAIL = "ann@example.com"


@pytest.mark.databases(*EVERYWHERE)
def test_erase_reaches_failed_tasks_and_results_and_leaves_waiting_ones(bank):
    def refuse(email):
        attempt.step("look up", lambda: email)
        raise GiveUp(email)

    sent = []
    failing, echo = bank.task(refuse), bank.task(lambda email: email, name="echo")
    later = bank.task(lambda text: sent.append(text), name="later").using(delay=timedelta(hours=1))

    @bank.route(commit=True)
    def view():
        failing.defer(EMAIL), failing.using(key=1).defer(EMAIL), later.defer("hello")
        return {}

    bank.post()
    in_context(bank, echo.using(key=1, caller="ann"), EMAIL)
    in_context(bank, echo.using(key=2, caller="bob"), "bob's")
    in_context(bank, failing.using(caller="bob").defer, "bob's")
    bank.work()

    erased = in_context(bank, bank.idem.erase, "ann")
    assert (erased, erased.waiting) == ((4, 2), 1)
    payloads = b"".join(row[0] for row in bank.sql("SELECT payload FROM idempotency_tasks"))
    assert EMAIL.encode() not in payloads + bank.stored_bytes()
    assert [case["caller"] for case in bank.cases()] == [["bob"]]
    for task in (echo, failing):
        assert reason_of(bank, task.using(key=1), EMAIL) == "not_stored"
    assert in_context(bank, echo.using(key=2), "bob's") == "bob's"
    again = json.loads(bank.cli("erase", "--caller", "ann", "--yes", "--json").stdout)
    assert again == {"records": 0, "unfinished": 0, "waiting_tasks_left": 1}
    assert (run_tasks(bank.app), sent) == (1, ["hello"])


def test_a_task_that_cannot_be_read_does_not_stop_the_rest(make_bank):
    other = make_bank(IDEMPOTENCY_ENCRYPTION_KEYS=[Fernet.generate_key().decode()], TESTING=False)
    half_done = other.task(lambda: attempt.step("one", dict) or 1 / 0, name="half_done")
    other.route()(half_done)
    other.post(key="half done")
    in_context(other, half_done.using(caller="bob").defer)
    bank = make_bank()
    bank.task(lambda: None, name="half_done"), bank.route()(bank.pay), bank.post()
    erased = in_context(bank, bank.idem.erase, "ann")
    assert (erased, erased.unreadable, bank.count("tasks")) == ((2, 1), 1, 1)
    again = bank.cli("erase", "--caller", "ann", "--yes")
    assert (again.exit_code, "1 tasks cannot be read" in again.output) == (1, True)


def test_a_pointer_is_shown_as_one(bank):
    in_context(bank, bank.task(lambda: None, name="nothing").using(key=1, caller="ann"))
    ((pointer,),) = bank.sql("SELECT id FROM idempotency_records WHERE state = 'pointer'")
    assert "pointer" in bank.cli("show", "--id", bytes(pointer).hex()).output


def test_the_way_to_a_result_expires_with_it(bank):
    echo = bank.task(lambda email: email, name="echo")
    in_context(bank, echo.using(key=1, caller="ann", retention=timedelta(days=1)), EMAIL)
    expire_keys(bank.app), bank.cli("sweep")
    assert bank.count("records") == 0


def test_a_domain_keys_result_is_looked_up_and_erased(bank):
    def once():
        return bank.idem.once("bonus", ("ann", 7), lambda: EMAIL, payload={"to": EMAIL})

    assert in_context(bank, bank.idem.lookup_once, "bonus", ("ann", 7)) is None
    assert bank.cli("erase-once", "bonus", "ann", "7", "--yes").exit_code == 1
    in_context(bank, once)
    assert in_context(bank, bank.idem.lookup_once, "bonus", ("ann", 7)).value == EMAIL
    assert EMAIL in bank.cli("show-once", "bonus", "ann", "7").output
    assert bank.cli("erase-once", "bonus", "ann", "7", "--yes", "--by", "bob").exit_code == 0
    assert EMAIL.encode() not in bank.stored_bytes()
    assert in_context(bank, once) == (None, False)
    (entry,) = in_context(bank, bank.idem.history)
    assert (entry.action, entry.route, entry.by) == ("erase", "bonus", "bob")


@pytest.mark.parametrize("has_run", [False, True])
def test_erase_leaves_a_key_that_has_expired_and_is_now_anothers(bank, has_run):
    echo = bank.task(lambda text: bank.add() and text, name="echo")
    in_context(bank, echo.using(key=1, caller="ann"), EMAIL)
    bank.sql("UPDATE idempotency_records SET written_at = written_at - 10")
    bank.sql("UPDATE idempotency_records SET expires_at = 0 WHERE state = 'done'")
    bobs = echo.using(key=1, caller="bob")
    in_context(bank, bobs if has_run else bobs.defer, "bob's")
    in_context(bank, bank.idem.erase, "ann")
    assert (in_context(bank, bobs, "bob's"), bank.amounts()) == ("bob's", [5, 5])
