"""Workers that die, fail, freeze or dawdle. Each has one thread, so a retry lands on another."""

import signal
import time

import pytest

from tests.faults.ledger import IN_PROGRESS, LEASE, Payment, is_replay, on, problem
from tests.support.processes import send_signal
from tests.support.servers import wait_until

pytestmark = on("sqlite", "postgresql", "mariadb")


@pytest.fixture(scope="module")
def server(ledger):
    config = {"IDEMPOTENCY_LEASE_SECONDS": LEASE}
    with ledger.server(workers=4, preload=True, config=config) as server:
        yield server


@pytest.fixture
def payment(ledger, server):
    payment = Payment(ledger, server)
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


def test_worker_killed_after_its_commit_is_retried_after_the_lease(payment):
    assert payment.send({"At-Commit": "kill"}) is None
    assert payment.receipts == []

    payment.assert_paid_once(payment.retry())
    assert payment.runs == 2


def test_exception_after_the_commit_is_retried_at_once(payment):
    assert payment.send({"At-Commit": "raise"}).status_code == 500
    assert payment.receipts == []

    payment.assert_paid_once(payment.send())
    assert payment.runs == 2


def test_worker_frozen_after_its_commit_and_its_retry_pay_once(payment, backend):
    frozen = payment.begin({"At-Commit": "freeze"})
    payment.wait_for("freeze")

    retry = payment.ledger.background.submit(payment.retry)
    if backend == "sqlite":
        time.sleep(LEASE * 1.2)  # Its write lock keeps the retry out, so nothing marks the lapse.
    else:
        wait_until(lambda: payment.runs == 2)

    payment.assert_paid_once(resume(payment, frozen), retry.result())


def test_resumed_worker_does_not_overwrite_its_successors_outcome(payment):
    frozen = freeze_past_lease(payment)
    successor = payment.send()

    late = resume(payment, frozen)

    assert is_replay(late)
    assert payment.runs == 2
    payment.assert_paid_once(successor, late)


def test_resumed_worker_that_fails_does_not_free_its_successors_outcome(payment):
    frozen = freeze_past_lease(payment, then="raise")
    successor = payment.send()

    assert resume(payment, frozen).status_code == 500

    payment.assert_paid_once(successor)
    assert payment.runs == 2


def test_resumed_worker_that_fails_does_not_free_its_running_successors_key(payment):
    frozen = freeze_past_lease(payment, then="raise")
    successor = hold_successor(payment)

    assert resume(payment, frozen).status_code == 500

    assert problem(payment.send()) == IN_PROGRESS
    payment.release()
    payment.assert_paid_once(successor.result())


def test_resumed_worker_that_finishes_before_its_successor_pays_for_both(payment):
    frozen = freeze_past_lease(payment)
    successor = hold_successor(payment)

    late = resume(payment, frozen)
    payment.release()

    assert is_replay(successor.result())
    payment.assert_paid_once(late, successor.result())


@pytest.mark.parametrize("spot", ["At-Start", "At-Commit"], ids=["unwritten", "written"])
def test_view_that_outlasts_its_lease_is_not_overtaken(payment, spot):
    payment.assert_outlasts_its_lease(spot)
