"""Holds one app's tasks, and decides when this process looks for work."""

import os
import weakref
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TypeVar

from flask import Flask, current_app, has_app_context, request_started
from sqlalchemy.orm import Session

from ..database.compiled import Row
from ..errors import UsageError
from ..jobs.scheduler import Job
from ..jobs.worker import BackgroundWorker, TryResult, Worker
from ..lifecycle.runtime import Runtime, check_set_up, current_runtime
from .deferral import DEFERRED_AT
from .registry import AppTasks, Registry
from .tries import Try, postpone

W = TypeVar("W", bound=Worker)

OUTBOX = "idempotency.outbox"
_REPORT_SECONDS = 60


class Outbox:
    """Holds an app's tasks and its background worker. It does not keep the app alive."""

    #: The id of the process, once it has served a request.
    _served_in: int | None = None

    def __init__(self, app: Flask, registry: Registry) -> None:
        self.tasks = AppTasks(registry)
        self._app = weakref.ref(app)
        #: By process id, since threads do not survive a fork.
        self._background: dict[int, tuple[BackgroundWorker, list[Job]]] = {}
        _outboxes.add(self)
        self.await_first_request()

    def worker(self, threads: int = 1, names: Collection[str] | None = None) -> Worker:
        """Return a worker on which ``threads`` threads will drain the tasks of these names."""
        return self._new_worker(Worker, threads, self.tasks.names if names is None else names)

    def _new_worker(self, kind: type[W], threads: int, names: Collection[str]) -> W:
        runtime = current_runtime()
        if not self.tasks.names:
            raise UsageError("This app has no tasks. Import the module that declares them.")
        return kind(
            runtime.store.task_queue(),
            names,
            partial(self._try, runtime),
            lease_ms=runtime.leases.milliseconds,
            threads=threads,
            # A batch needs a timer, to give back what waits behind a slow task.
            may_batch=runtime.may_run_jobs,
        )

    def _try(self, runtime: Runtime, row: Row) -> TryResult:
        app, task = self._app(), self.tasks.get(row.name)
        if app and task:
            return Try(app, runtime, task, row)()
        return postpone(runtime, row)  # MySQL may compare names without regard to case.

    def await_first_request(self) -> None:
        """Start the background worker at the app's next request, if it has tasks by then."""
        if app := self._app():
            request_started.connect(self._start_once, app)

    def _start_once(self, _app: Flask, **_: object) -> None:
        self._served_in = os.getpid()
        with suppress(UsageError):  # The app has yet to bind its sessions, so try the next request.
            self.start()
            request_started.disconnect(self._start_once)

    def start(self) -> BackgroundWorker | None:
        """Start and return this process's background worker, unless tasks are left to others.

        A process that has served no request gets none. It may be a script that is about to exit.
        """
        if self._served_in != os.getpid():
            return None
        runtime, pid = current_runtime(), os.getpid()
        if pid in self._background and self._background[pid][0].queue is not runtime.store.tasks:
            self.close()  # The app has replaced its engine.
        if pid not in self._background:
            seconds, names = runtime.settings.poll_seconds, self.tasks.names
            if not (names and seconds and runtime.may_run_jobs):
                return None
            worker = self._new_worker(BackgroundWorker, BackgroundWorker.THREADS, names)
            started = worker, list[Job]()
            if self._background.setdefault(pid, started) is started:
                runtime.start()
                started[1].append(Job(worker.poll, seconds, "poll", may_wait=False))
                started[1].append(Job(self._report, _REPORT_SECONDS, "poll", may_wait=True))
        return self._background[pid][0]

    def _report(self) -> None:
        with suppress(KeyError, UsageError):  # Closed, or the tables are gone, as between tests.
            self._background[os.getpid()][0].report_unknown_names(self.tasks.names)

    def close(self) -> None:
        if background := self._background.pop(os.getpid(), None):
            background[0].stop()
            for job in background[1]:
                job.cancel()
            self.await_first_request()


_outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()


def await_first_requests() -> None:
    """Have each app start its worker at its next request, as a new task or a fork calls for."""
    for outbox in list(_outboxes):
        outbox.await_first_request()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=await_first_requests)


def outbox_of(app: Flask) -> Outbox:
    check_set_up(app)
    outbox: Outbox = app.extensions[OUTBOX]
    return outbox


def wake_worker(session: Session) -> None:
    """Wake the background worker after a commit of tasks, so that they need not await a poll."""
    since = vars(session).pop(DEFERRED_AT)
    outbox = current_app.extensions.get(OUTBOX) if has_app_context() else None
    if outbox and (worker := outbox.start()):
        worker.wake(due_since_seconds=monotonic() - since)
