"""Runs delayed and periodic jobs, on threads that cannot block the process's exit.

There is one APScheduler for the whole process. It follows the wall clock, so setting that back
would stop renewals until the clock had caught up. We therefore give it run times from the monotonic
clock, and use that clock to decide which jobs are due and how long it sleeps. Its interval trigger
cannot work with such times, so a periodic job schedules its own next run.
"""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable
from contextvars import Context
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from time import monotonic
from typing import Any

from apscheduler.executors.debug import DebugExecutor
from apscheduler.jobstores.memory import MemoryJobStore
from apscheduler.schedulers.background import BackgroundScheduler

from ..database.failures import first_line
from ..signals import log
from ..threads import start_thread

#: A worker may be recycled before one whole interval has passed.
_LATEST_FIRST_RUN_SECONDS = 5
#: How long the exit waits for running tasks. It is within the 30 s that gunicorn gives a worker.
_EXIT_SECONDS = 20
#: APScheduler runs a due job only if its time has passed by the wall clock too. All of ours have.
_MONOTONIC_EPOCH = datetime(1900, 1, 1, tzinfo=UTC)

exiting = threading.Event()
_awaited: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Job:
    """Calls a method at an interval for as long as its object lives, without keeping it alive.

    One that ``may_wait`` for the database gets a thread. Any other runs on the scheduler's.
    """

    def __init__(
        self, method: Callable[[], object], seconds: float, name: str, *, may_wait: bool
    ) -> None:
        self._may_wait = may_wait
        self._method = weakref.WeakMethod(method)
        self._seconds = seconds
        self._name = name
        self._is_running = threading.Lock()
        self._is_cancelled = False
        _schedule(min(seconds, _LATEST_FIRST_RUN_SECONDS), self._tick)

    def cancel(self) -> None:
        self._is_cancelled = True

    def _tick(self) -> None:
        if not self._is_cancelled:
            _schedule(self._seconds, self._tick)  # First, since starting a thread can fail.
            if self._may_wait:
                spawn(self._run)
            else:
                self._run()

    def _run(self) -> None:
        if not self._is_running.acquire(blocking=False):
            return
        if (method := self._method()) is None:
            self.cancel()
            return
        try:
            method()
        except Exception as error:
            log.warning("The %s job failed, and will run again: %r", self._name, first_line(error))
        finally:
            self._is_running.release()


def spawn(function: Callable[[], object], *, is_awaited: bool = False) -> None:
    """Call ``function`` now, on a new thread.

    If it ``is_awaited``, the process's exit waits a while for it, and it does not start once the
    exit has begun. Others still start then, so that the leases of running tasks are renewed.
    """
    if not (is_awaited and exiting.is_set()):
        thread = start_thread(function, "job")
        if is_awaited:
            _awaited.add(thread)


def later(delay: float, function: Callable[[], object]) -> None:
    """Call ``function`` on a new thread after ``delay`` seconds."""
    _schedule(delay, partial(spawn, function))


def _schedule(delay: float, function: Callable[[], object]) -> None:
    """Call ``function`` once, on the scheduler's own thread, which it must not hold up."""
    _scheduler(os.getpid()).add_job(
        function,
        executor="flask_idem",
        next_run_time=_monotonic_now() + timedelta(seconds=delay),
        misfire_grace_time=None,
    )


def _monotonic_now() -> datetime:
    return _MONOTONIC_EPOCH + timedelta(seconds=monotonic())


class _MonotonicJobStore(MemoryJobStore):  # type: ignore[misc]
    """Judges which jobs are due by the monotonic clock."""

    def get_due_jobs(self, now: datetime) -> Any:
        return super().get_due_jobs(_monotonic_now())


class _MonotonicScheduler(BackgroundScheduler):  # type: ignore[misc]
    """Sleeps until its next job by the monotonic clock."""

    def _process_jobs(self) -> float | None:
        """Start the jobs that are due, and return how long to sleep."""
        super()._process_jobs()
        if not (jobs := self.get_jobs()):
            return None
        next_run_time: datetime = jobs[0].next_run_time
        return min((next_run_time - _monotonic_now()).total_seconds(), threading.TIMEOUT_MAX)


def has_threads() -> bool:
    """Tell whether jobs can run in this process."""
    return bool(_scheduler(os.getpid()).running)


@cache
def _scheduler(pid: int) -> BackgroundScheduler:
    """Start one scheduler for each process, since its thread does not survive a fork."""
    for name in ("apscheduler.executors.flask_idem", "flask_idem.scheduler"):
        logging.getLogger(name).setLevel(logging.ERROR)  # It would log each run.
    scheduler = _MonotonicScheduler(
        timezone=UTC,
        logger=logging.getLogger("flask_idem.scheduler"),
        jobstores={"default": _MonotonicJobStore()},
        executors={"flask_idem": DebugExecutor()},  # It calls a job on the scheduler's thread.
    )
    try:
        Context().run(scheduler.start)  # As in start_thread().
    except RuntimeError:
        log.warning(
            "This server runs no threads between requests (on uWSGI, add --enable-threads). So a"
            " killed worker keeps its key for IDEMPOTENCY_MAX_ATTEMPT_SECONDS, a response that"
            " cannot be stored at once is not stored later, and nothing is swept or run in the"
            " background: use `flask idem sweep` and `flask idem work`."
        )
    return scheduler


@atexit.register
def _let_tasks_finish() -> None:
    exiting.set()
    deadline = monotonic() + _EXIT_SECONDS
    for thread in list(_awaited):
        thread.join(max(deadline - monotonic(), 0))
