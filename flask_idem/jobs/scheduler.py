"""One scheduler for the whole process."""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from ..signals import log
from ..storage.database import first_line

#: A worker may be recycled before one whole interval has passed.
_LATEST_FIRST_RUN_SECONDS = 5
#: Each kind of job has threads of its own, so that a long sweep cannot hold up a renewal.
THREADS = {"renewal": 4, "outcome": 2, "sweep": 1, "task": 4, "poll": 1}


class Job:
    """Calls a method at an interval for as long as its object lives, without keeping it alive."""

    def __init__(self, method: Callable[[], object], seconds: float, kind: str) -> None:
        self._method = weakref.WeakMethod(method)
        self._kind = kind
        first_run = min(seconds, _LATEST_FIRST_RUN_SECONDS)
        self._job = later(first_run, self._run, kind, trigger="interval", seconds=seconds)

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
            log.warning("The %s job failed, and will run again: %r", self._kind, first_line(error))


def is_exiting() -> bool:
    """Python waits for our threads at its exit, and until then the main one counts as alive."""
    return getattr(threading, "_SHUTTING_DOWN", False)


def later(delay: float, function: Callable[[], object], kind: str, **trigger: Any) -> Any:
    return _scheduler(os.getpid()).add_job(
        function,
        next_run_time=datetime.now(UTC) + timedelta(seconds=delay),
        executor=f"flask_idem.{kind}",
        misfire_grace_time=None,
        **trigger,
    )


@cache
def _scheduler(pid: int) -> BackgroundScheduler:
    """By process id, because a scheduler's threads do not survive a fork."""
    # APScheduler logs each run, and warns of each one skipped because the last is still going.
    for name in ("apscheduler.executors.flask_idem", "flask_idem.scheduler"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # At the exit it would log a traceback for each job that it can no longer start.
    logging.getLogger("flask_idem.scheduler").addFilter(lambda _: not is_exiting())
    scheduler = BackgroundScheduler(
        timezone=UTC,
        logger=logging.getLogger("flask_idem.scheduler"),
        executors={f"flask_idem.{kind}": ThreadPoolExecutor(n) for kind, n in THREADS.items()},
    )
    scheduler.start()
    return scheduler
