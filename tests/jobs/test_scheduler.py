"""Jobs follow the monotonic clock, whatever happens to the wall clock."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from flask_idem.jobs import scheduler
from tests.support.bank import Bank, Gate
from tests.support.processes import wait_until
from tests.support.servers import PROJECT

DAY = 24 * 3600


@pytest.fixture
def run_with_own_clock(tmp_path):
    """Runs a function of this module in a process that can call `move_wall_clock`."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("moving one process's clock needs Linux and gcc")
    library, source = tmp_path / "wall_clock.so", Path(__file__).with_name("wall_clock.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)

    def run(function, *arguments):
        code = f"from {__name__} import *; {function.__name__}(*{arguments!r})"
        environment = os.environ | {"LD_PRELOAD": str(library)}
        command = [sys.executable, "-c", code]
        subprocess.run(command, cwd=PROJECT, env=environment, check=True, timeout=120)

    return run


def move_wall_clock(seconds):
    before = datetime.now(UTC)
    ctypes.c_long.in_dll(ctypes.CDLL(None), "wall_clock_offset").value += seconds
    assert abs(datetime.now(UTC) - before - timedelta(seconds=seconds)) < timedelta(hours=1)


def renew_while_the_clock_moves(url):
    bank, gate = Bank(url, IDEMPOTENCY_LEASE_SECONDS=1), Gate()
    bank.route()(lambda: gate.wait() or bank.pay())

    def lease_end():
        return bank.sql("SELECT expires_at FROM idempotency_reservations")[0][0]

    def wait_for_a_renewal():
        before = lease_end()
        wait_until(lambda: lease_end() > before)

    with gate.holding(bank.post) as held:
        for seconds in (-DAY, 2 * DAY, -DAY):
            move_wall_clock(seconds)
            wait_for_a_renewal()
            wait_for_a_renewal()  # The first may have been under way.
    assert held.result().status_code == 201


@pytest.mark.databases("postgresql")
def test_leases_are_renewed_when_the_clock_is_set_back(run_with_own_clock, database_url):
    run_with_own_clock(renew_while_the_clock_moves, database_url)


def delay_while_the_clock_moves():
    distant = threading.Event()
    scheduler.later(3600, distant.set)
    for seconds in (DAY, -2 * DAY, -int(datetime.now(UTC).timestamp()) + 2 * DAY):
        soon = threading.Event()
        scheduler.later(0.1, soon.set)
        move_wall_clock(seconds)
        assert soon.wait(20)
        assert not distant.is_set()


def test_a_delayed_job_is_neither_hurried_nor_held_up_by_the_clock(run_with_own_clock):
    run_with_own_clock(delay_while_the_clock_moves)


def test_a_periodic_job_outlives_a_thread_that_cannot_start(monkeypatch):
    ran, spawn = threading.Event(), scheduler.spawn
    failures = [RuntimeError("can't start new thread")]

    def spawn_or_fail(function, **options):
        if failures and getattr(function, "__self__", None) is job:
            raise failures.pop()
        spawn(function, **options)

    job = None
    monkeypatch.setattr(scheduler, "spawn", spawn_or_fail)
    job = scheduler.Job(ran.set, 0.05, "test", may_wait=True)
    wait_until(lambda: not failures)
    ran.clear()
    assert ran.wait(20)
    job.cancel()
