"""Holds the extension's state for one app and its current main database."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from time import monotonic
from typing import TypeVar

import sqlalchemy as sa
from flask import Flask, current_app, has_app_context
from sqlalchemy.orm import Session

from ..commits.enclosure import Enclosure
from ..commits.main_connection import main_connection
from ..commits.pin import pin_of
from ..commits.sessions import Sessions
from ..config.settings import Settings
from ..database.pool import Isolated
from ..errors import UsageError
from ..jobs.leases import Leases
from ..jobs.scheduler import Job, has_threads
from ..jobs.sweep import sweep
from ..signals import log
from ..storage.store import Store
from ..storage.tables import Tables

T = TypeVar("T")

#: The keys in ``app.extensions`` of the runtime, and of a function that builds one.
EXTENSION, BUILDER = "idempotency", "idempotency.builder"
_POOL_CHECK_SECONDS = 5

#: By process id. A lock made before gevent patches a forked worker would block all its greenlets.
_start_locks: dict[int, threading.Lock] = {}


class Runtime:
    """Holds the store and the background jobs. It does not keep its app alive."""

    def __init__(self, app: Flask, sessions: Sessions, tables: Tables, settings: Settings) -> None:
        """Build the store and the leases. This needs the app's context."""
        self.settings = settings
        self.sessions = sessions
        self._app = weakref.ref(app)
        self.enclosing = Enclosure(
            app.config, sessions, tables.records if sessions.bind_key else None
        ).find
        isolated: Isolated = partial(in_new_context, self._app)
        self.store = Store(sessions.main_engine(), tables, settings, self.enclosing, isolated)
        self._database = self.store.database
        # In memory, no other thread may use the one connection, and no process outlives the data.
        self.leases = Leases(self.store, settings, are_renewed=not self._database.in_memory)
        self._pid: int | None = None
        self._jobs: list[Job] = []
        self._warnings: set[str] = set()

    def owns(self, engine: sa.Engine) -> bool:
        """Look up whether ``engine`` is one that the app has given us, or a copy of one."""

        def look_up() -> bool:
            return any(each.dialect is engine.dialect for each in self.sessions.engines())

        app = self._app()
        is_in_app = app and has_app_context() and current_app.extensions is app.extensions
        return look_up() if is_in_app else in_new_context(self._app, look_up)

    def main_connection(self, session: Session) -> sa.Connection:
        return main_connection(session, self._database)

    def bound_connection(self, session: Session) -> sa.Connection | None:
        """Return the connection that outlasts the session's commits: a hold's, or a test's."""
        pin = pin_of(session)
        return pin.connection if pin else self.enclosing()

    def start(self) -> None:
        """Start the jobs, if this is the process's first protected request.

        If they started sooner, they would run in gunicorn's master and for every ``flask`` command.
        Inside a test's transaction they could see nothing, and do not start.
        """
        if self._pid == os.getpid() or self.enclosing():
            return
        with _start_locks.setdefault(os.getpid(), threading.Lock()):
            if self._pid != os.getpid():
                self.leases.renew_in_background(self.may_run_jobs)
                self._jobs = self._start_jobs() if self.may_run_jobs else []
                self._pid = os.getpid()

    @property
    def may_run_jobs(self) -> bool:
        return not (self._database.in_memory or self.enclosing()) and has_threads()

    def _start_jobs(self) -> list[Job]:
        jobs = [
            Job(self.leases.renew, self.leases.seconds / 4, "renewal", may_wait=False),
            Job(self._database.close_unused, _POOL_CHECK_SECONDS, "pool", may_wait=False),
        ]
        if self.settings.sweep_seconds:
            jobs.append(Job(self._sweep, self.settings.sweep_seconds, "sweep", may_wait=True))
        return jobs

    def close(self) -> None:
        """Stop the jobs and close our connections, until the next request."""
        if self._pid == os.getpid():
            for job in self._jobs:
                job.cancel()
        self._pid, self._jobs = None, []
        self.leases.give_up()
        self._database.close()

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

    def _sweep(self) -> None:
        with suppress(UsageError):  # The tables are gone, as they are between an app's tests.
            sweep(self.store.expiry, self.settings.sweep_seconds)


def in_new_context(reference: weakref.ref[Flask], function: Callable[[], T]) -> T:
    """Call ``function`` in a new app context, with no request, attempt or context variable.

    The context is dropped and not popped, so that the app's teardown functions do not run.
    """

    def call() -> T:
        if app := reference():
            app.app_context().push()
        return function()

    return Context().run(call)


def check_set_up(app: Flask) -> None:
    if BUILDER not in app.extensions:
        raise UsageError("flask_idem is not set up for this app. Call idem.init_app(app).")


def runtime_of(app: Flask) -> Runtime:
    """Return the runtime that the app last used, or build its first. This needs no app context."""
    if EXTENSION not in app.extensions:
        check_set_up(app)
        app.extensions.setdefault(
            EXTENSION, in_new_context(weakref.ref(app), app.extensions[BUILDER])
        )
    return app.extensions[EXTENSION]  # type: ignore[no-any-return]


def current_runtime() -> Runtime:
    """Return the current app's runtime, or a new one if the app has replaced its main engine."""
    app: Flask = current_app._get_current_object()  # type: ignore[attr-defined]
    runtime = runtime_of(app)
    database = runtime.store.database
    database.used_at = monotonic()
    if runtime.sessions.main_engine() is not database.engine:
        database.close()  # Its jobs go on for as long as a running attempt keeps it alive.
        runtime = app.extensions[EXTENSION] = app.extensions[BUILDER]()
    return runtime
