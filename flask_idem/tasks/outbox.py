"""One app's tasks, and when this process looks for work."""

import os
import weakref
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache, partial

import click
import sqlalchemy as sa
from flask import Flask, current_app, has_app_context, request_started
from sqlalchemy.orm import Session

from ..commits.sessions import DEFERRED_TASKS, WRITTEN_DATABASES
from ..errors import UsageError
from ..jobs.scheduler import Job
from ..jobs.worker import Ending, Worker
from ..lifecycle.runtime import Runtime, current_runtime, runtime_of
from ..storage.compiled import Row
from ..storage.task_queue import TaskQueue
from .definition import Definition
from .runs import Run

OUTBOX = "idempotency.outbox"
_REPORT_SECONDS = 60
_APART = (
    "Task {!r} is deferred in a transaction that writes only to another bind, so the two could not"
    " commit together. Defer it beside a write to the main database, or in a transaction of its"
    " own. Idempotency(db, metadata=...) makes another bind the main one."
)


class Outbox:
    """Like the runtime, it does not keep its app alive."""

    def __init__(self, app: Flask, tasks: Mapping[str, Definition]) -> None:
        self._app = weakref.ref(app)
        self._tasks = tasks
        #: By process id, since threads do not survive a fork.
        self._background: dict[int, tuple[Worker, list[Job]]] = {}
        self.await_first_request()

    @property
    def _runtime(self) -> Runtime:
        app = self._app()
        assert app is not None
        return runtime_of(app)

    @property
    def names(self) -> Collection[str]:
        return self._tasks.keys()

    def worker(self) -> Worker:
        if (queue := self._runtime.store.tasks) is None or not self._tasks:
            raise UsageError("This app has no tasks. Import the module that declares them.")
        lease_ms = int(self._runtime.leases.seconds * 1000)
        return Worker(queue, self.names, partial(self._run, queue), lease_ms)

    def _run(self, queue: TaskQueue, row: Row) -> Ending:
        # MySQL may compare names without regard to case.
        app, task = self._app(), self._tasks.get(row.name)
        return Run(app, queue, task, row)() if app and task else Ending.POSTPONED

    def await_first_request(self) -> None:
        """An app with no tasks pays nothing, and one that has some pays for one request."""
        if self._tasks and (app := self._app()):
            _listen_for_commits()
            request_started.connect(self._start_once, app)

    def _start_once(self, _app: Flask, **_: object) -> None:
        request_started.disconnect(self._start_once)
        self.start()

    def start(self) -> Worker | None:
        """Run tasks in the background from now on, unless that is left to others."""
        runtime, pid = current_runtime(), os.getpid()
        if pid in self._background and self._background[pid][0].queue is not runtime.store.tasks:
            self.close()  # The app has replaced its engine.
        if pid not in self._background:
            seconds = runtime.settings.poll_seconds
            if not (self._tasks and seconds) or runtime.enclosing() or not runtime.may_run_jobs:
                return None
            worker, jobs = started = self.worker(), list[Job]()
            if self._background.setdefault(pid, started) is started:
                runtime.start()
                jobs += (
                    Job(worker.wake, seconds, "poll"),
                    Job(self._report, _REPORT_SECONDS, "poll"),
                )
        return self._background[pid][0]

    def _report(self) -> None:
        with suppress(KeyError, UsageError):  # Closed, or the tables are gone, as between tests.
            self._background[os.getpid()][0].report_unknown_names()

    def close(self) -> None:
        if background := self._background.pop(os.getpid(), None):
            background[0].stop()
            for job in background[1]:
                job.cancel()
            self.await_first_request()


def outbox_of(app: Flask) -> Outbox:
    runtime_of(app)  # Says how to set the app up.
    outbox: Outbox = app.extensions[OUTBOX]
    return outbox


@cache
def _listen_for_commits() -> None:
    @sa.event.listens_for(Session, "before_commit")
    def check(session: Session) -> None:
        if DEFERRED_TASKS in session.info and not session.in_nested_transaction():
            session.flush()
            databases = session.info.get(WRITTEN_DATABASES)
            if databases and current_runtime().store.database.engine.dialect not in databases:
                raise UsageError(_APART.format(session.info[DEFERRED_TASKS][0]))

    @sa.event.listens_for(Session, "after_commit")
    def wake(session: Session) -> None:
        if DEFERRED_TASKS not in session.info or session.in_nested_transaction():
            return
        # A command would exit in the middle of the task, or wait for it.
        is_command = click.get_current_context(silent=True) is not None
        if has_app_context() and not is_command and (worker := outbox_of(current_app).start()):
            worker.wake()
