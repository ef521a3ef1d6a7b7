"""The background jobs that renew leases and sweep, on one scheduler for the whole process."""

import logging
import os
import weakref
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from .signals import log

#: A worker may be recycled before one whole interval has passed.
_LATEST_FIRST_RUN_SECONDS = 5


class Job:
    """Calls a method at an interval for as long as its object lives, without keeping it alive."""

    def __init__(self, method: Callable[[], object], seconds: float, executor: str) -> None:
        self._method = weakref.WeakMethod(method)
        self._name = executor
        first_run = timedelta(seconds=min(seconds, _LATEST_FIRST_RUN_SECONDS))
        self._job = _scheduler(os.getpid()).add_job(
            self._run,
            "interval",
            seconds=seconds,
            next_run_time=datetime.now(UTC) + first_run,
            executor=f"flask_idem.{executor}",
            misfire_grace_time=None,
        )

    def cancel(self) -> None:
        self._job.remove()

    def _run(self) -> None:
        method = self._method()
        if method is None:
            self.cancel()
            return
        try:
            method()
        except Exception as error:
            log.warning("The %s job failed, and will run again: %r", self._name, error)


@cache
def _scheduler(pid: int) -> BackgroundScheduler:
    """By process id, because a scheduler's threads do not survive a fork."""
    # APScheduler logs each run, and warns of each one skipped because the last is still going.
    for name in ("apscheduler.executors.flask_idem", "flask_idem.scheduler"):
        logging.getLogger(name).setLevel(logging.ERROR)
    scheduler = BackgroundScheduler(
        timezone=UTC,
        logger=logging.getLogger("flask_idem.scheduler"),
        # Apart, so that a long sweep cannot hold up a renewal.
        executors={
            "flask_idem.renewal": ThreadPoolExecutor(4),
            "flask_idem.sweep": ThreadPoolExecutor(1),
        },
    )
    scheduler.start()
    return scheduler
