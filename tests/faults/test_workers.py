"""Workers that die, fail, freeze or dawdle. Each has one thread, so a retry lands on another."""

import json
import signal
import time

import pytest

from tests.faults.ledger import IN_PROGRESS, LEASE, Payment, in_both_modes, is_replay, on, problem
from tests.support.processes import send_signal
from tests.support.servers import wait_until

pytestmark = on("sqlite", "postgresql", "mariadb")
with_real_commits = pytest.mark.parametrize("mode", ["default"])
with_held_commits = pytest.mark.parametrize("mode", ["atomic"])


@pytest.fixture(scope="module")
def server(ledger):
    config = {"IDEMPOTENCY_LEASE_SECONDS": LEASE}
    with ledger.server(workers=4, preload=True, config=config) as server:
        yield server


@pytest.fixture
def view():
    return "plain"


@pytest.fixture
def payment(ledger, server, view, mode):
    payment = Payment(ledger, server, view, mode)
    yield payment
    payment.release()
    for pid in payment.notes("freeze"):
        send_signal(int(pid), signal.SIGCONT)


def resume(payment, frozen):
    """Return the frozen attempt's answer."""
    pid = payment.wait_for("freeze")
    # The worker leaves its note before it stops, so one signal could come too early.
    wait_until(lambda: send_signal(pid, signal.SIGCONT) or frozen.done())
    return frozen.result()


def freeze_past_lease(payment, then=""):
    frozen = payment.begin({"At-Start": f"freeze {then}".strip()})
    payment.wait_for("freeze")
    payment.ledger.lapse_reservations()
    return frozen


def hold_successor(payment):
    successor = payment.begin({"At-Start": "hold"})
    payment.wait_for("hold")
    return successor


@with_held_commits
def test_worker_killed_after_a_held_commit_is_retried_after_the_lease(payment):
    assert payment.send({"At-Commit": "kill"}) is None
    assert payment.receipts == []

    payment.assert_paid_once(payment.retry())
    assert payment.runs == 2


@with_held_commits
def test_exception_after_a_held_commit_is_retried_at_once(payment):
    assert payment.send({"At-Commit": "raise"}).status_code == 500
    assert payment.receipts == []

    payment.assert_paid_once(payment.send())
    assert payment.runs == 2


@with_real_commits
@pytest.mark.parametrize("mishap", ["kill", "raise"])
def test_failure_after_a_real_commit_is_a_case_until_it_is_resolved(payment, mishap):
    assert not payment.send({"At-Commit": mishap})
    (receipt,) = payment.receipts

    case = payment.assert_is_a_case(payment.retry())
    assert case["commits"] == [{"account": [], "entry": [receipt]}]

    body = json.dumps({"receipts": [receipt]})
    payment.ledger.command("resolve", case["id"], "--status=201", f"--body={body}")
    payment.assert_paid_once()
    assert payment.runs == 1


@with_real_commits
def test_late_finisher_closes_its_own_case(payment):
    frozen = payment.begin({"At-Commit": "freeze"})
    payment.wait_for("freeze")
    payment.ledger.lapse_reservations()
    payment.assert_is_a_case(payment.retry())
    time.sleep(0.5)  # A lease cannot really lapse sooner, and a quicker attempt counts on that.

    late = resume(payment, frozen)

    assert not is_replay(late)
    payment.assert_paid_once(late)
    assert payment.runs == 1


@in_both_modes
@pytest.mark.parametrize("view", ["refund_on_failure"])
def test_overtaken_attempt_is_stopped_without_running_its_handler(payment):
    frozen = freeze_past_lease(payment)
    successor = payment.send()

    late = resume(payment, frozen)

    first_charge, second_charge = payment.notes("charge")
    assert first_charge == second_charge
    assert payment.notes("refund") == []
    payment.assert_paid_once(successor, late)


@with_real_commits
def test_overtaken_attempt_does_not_get_past_its_real_commit(payment):
    frozen = payment.begin({"At-Start": "freeze", "At-Commit": "pass"})
    payment.wait_for("freeze")
    payment.ledger.lapse_reservations()
    successor = payment.send({"At-Commit": "pass"})

    payment.assert_paid_once(successor, resume(payment, frozen))

    assert (payment.runs, len(payment.notes("pass"))) == (2, 1)


@with_real_commits
def test_resumed_worker_does_not_write_over_its_successors_case(payment):
    frozen = freeze_past_lease(payment)
    assert payment.send({"At-Commit": "raise"}).status_code == 500
    (receipt,) = payment.receipts

    case = payment.assert_is_a_case(resume(payment, frozen))

    assert payment.receipts == case["commits"][0]["entry"] == [receipt]


@with_held_commits
def test_worker_frozen_after_a_held_commit_and_its_retry_pay_once(payment, backend):
    frozen = payment.begin({"At-Commit": "freeze"})
    payment.wait_for("freeze")

    retry = payment.ledger.background.submit(payment.retry)
    if backend == "sqlite":
        time.sleep(LEASE * 1.2)  # Its write lock keeps the retry out, so nothing marks the lapse.
    else:
        wait_until(lambda: payment.runs == 2)

    payment.assert_paid_once(resume(payment, frozen), retry.result())


@in_both_modes
def test_resumed_worker_does_not_overwrite_its_successors_outcome(payment):
    frozen = freeze_past_lease(payment)
    successor = payment.send()

    late = resume(payment, frozen)

    assert is_replay(late)
    assert payment.runs == 2
    payment.assert_paid_once(successor, late)


@in_both_modes
def test_resumed_worker_that_fails_does_not_free_its_successors_outcome(payment):
    frozen = freeze_past_lease(payment, then="raise")
    successor = payment.send()

    assert resume(payment, frozen).status_code == 500

    payment.assert_paid_once(successor)
    assert payment.runs == 2


@in_both_modes
def test_resumed_worker_that_fails_does_not_free_its_running_successors_key(payment):
    frozen = freeze_past_lease(payment, then="raise")
    successor = hold_successor(payment)

    assert resume(payment, frozen).status_code == 500

    assert problem(payment.send()) == IN_PROGRESS
    payment.release()
    payment.assert_paid_once(successor.result())


@in_both_modes
def test_resumed_worker_that_finishes_before_its_successor_pays_for_both(payment):
    frozen = freeze_past_lease(payment)
    successor = hold_successor(payment)

    late = resume(payment, frozen)
    payment.release()

    assert is_replay(successor.result())
    payment.assert_paid_once(late, successor.result())


@pytest.mark.parametrize(
    ("mode", "spot"), [("default", "At-Start"), ("default", "At-Commit"), ("atomic", "At-Commit")]
)
def test_view_that_outlasts_its_lease_is_not_overtaken(payment, spot):
    payment.assert_outlasts_its_lease(spot)
