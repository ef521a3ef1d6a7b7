"""One scheduler for the whole process. Jobs run on threads that cannot block its exit."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from time import monotonic
from typing import Any

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from ..signals import log
from ..storage.failures import first_line

#: A worker may be recycled before one whole interval has passed.
_LATEST_FIRST_RUN_SECONDS = 5
#: How long the exit waits for running tasks. It is within the 30 s that gunicorn gives a worker.
_EXIT_SECONDS = 20

exiting = threading.Event()
_awaited: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Job:
    """Calls a method at an interval for as long as its object lives, without keeping it alive."""

    def __init__(self, method: Callable[[], object], seconds: float, name: str) -> None:
        self._method = weakref.WeakMethod(method)
        self._name = name
        self._is_running = threading.Lock()
        first_run = min(seconds, _LATEST_FIRST_RUN_SECONDS)
        self._job = later(first_run, self._run, trigger="interval", seconds=seconds)

    def cancel(self) -> None:
        self._job.remove()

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
    """Run it now, in the background. The exit waits a while for one that ``is_awaited``."""
    if not (is_awaited and exiting.is_set()):  # The leases of those that run are still renewed.
        thread = threading.Thread(target=function, name="flask_idem.job", daemon=True)
        thread.start()
        if is_awaited:
            _awaited.add(thread)


def later(delay: float, function: Callable[[], object], **trigger: Any) -> Any:
    return _scheduler(os.getpid()).add_job(
        spawn,
        args=(function,),
        executor="flask_idem",
        next_run_time=datetime.now(UTC) + timedelta(seconds=delay),
        misfire_grace_time=None,
        **trigger,
    )


def has_threads() -> bool:
    """Tell whether jobs can run in this process."""
    return bool(_scheduler(os.getpid()).running)


@cache
def _scheduler(pid: int) -> BackgroundScheduler:
    """Start one scheduler for each process, since its thread does not survive a fork."""
    for name in ("apscheduler.executors.flask_idem", "flask_idem.scheduler"):
        logging.getLogger(name).setLevel(logging.ERROR)  # It would log each run.
    scheduler = BackgroundScheduler(
        timezone=UTC,
        logger=logging.getLogger("flask_idem.scheduler"),
        executors={"flask_idem": DebugExecutor()},  # It calls `spawn` on the scheduler's thread.
    )
    try:
        scheduler.start()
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
