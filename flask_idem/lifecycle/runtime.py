"""Holds the extension's state for one app and its current main database."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa
from flask import Flask, current_app, has_app_context
from sqlalchemy.orm import Session

from ..commits.enclosure import Enclosure
from ..commits.pin import pin_of
from ..commits.sessions import Sessions
from ..config.settings import Settings
from ..errors import UsageError
from ..jobs.leases import Leases
from ..jobs.scheduler import Job, has_threads
from ..jobs.sweep import sweep
from ..signals import log
from ..storage.store import Store
from ..storage.tables import Tables

T = TypeVar("T")

#: The runtime's key in ``app.extensions``.
EXTENSION = "idempotency"
_POOL_CHECK_SECONDS = 5

#: By process id. A lock made before gevent patches a forked worker would block all its greenlets.
_start_locks: dict[int, threading.Lock] = {}


class Runtime:
    """Holds the store and the background jobs. It does not keep its app alive."""

    def __init__(self, app: Flask, db: Any, tables: Tables, settings: Settings) -> None:
        """Build the store and the leases. This needs the app's context."""
        self.db = db
        self.settings = settings
        self.sessions = Sessions(db)
        self._app = weakref.ref(app)
        self._bind_key = tables.records.metadata.info.get("bind_key")
        bound_table = tables.records if self._bind_key else None
        self.enclosing = Enclosure(app.config, self.sessions, bound_table).find
        self.store = Store(
            self.main_engine(),
            tables,
            settings,
            self.enclosing,
            partial(in_new_context, self._app),
        )
        self._database = self.store.database
        # In memory, no other thread may use the one connection, and no process outlives the data.
        self.leases = Leases(self.store, settings, are_renewed=not self._database.in_memory)
        self._pid: int | None = None
        self._jobs: list[Job] = []
        self._explained_routes: set[str] = set()

    def main_engine(self) -> sa.Engine:
        """Look up the engine that has our tables. A test may have put a connection in its place."""
        bind = self.db.engine if self._bind_key is None else self.db.engines[self._bind_key]
        return bind.engine  # type: ignore[no-any-return]

    def owns(self, engine: sa.Engine) -> bool:
        """Look up whether ``engine`` is one of ``db``'s, or a copy of one."""

        def look_up() -> bool:
            # Flask-SQLAlchemy-Lite has async engines too.
            owned = *self.db.engines.values(), *getattr(self.db, "async_engines", {}).values()
            return any(each.dialect is engine.dialect for each in owned)

        app = self._app()
        is_in_app = app and has_app_context() and current_app.extensions is app.extensions
        return look_up() if is_in_app else in_new_context(self._app, look_up)

    def main_connection(self) -> sa.Connection:
        """Return the current session's connection to the database that has our tables."""
        session = self.sessions.current()
        return session.connection({"bind": self.bound_connection(session) or self._database.engine})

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
            Job(self.leases.renew, self.leases.seconds / 4, "renewal"),
            Job(self._database.close_unused, _POOL_CHECK_SECONDS, "pool"),
        ]
        if self.settings.sweep_seconds:
            jobs.append(Job(self._sweep, self.settings.sweep_seconds, "sweep"))
        return jobs

    def close(self) -> None:
        """Stop the jobs and close our connections, until the next request."""
        if self._pid == os.getpid():
            for job in self._jobs:
                job.cancel()
        self._pid, self._jobs = None, []
        self.leases.give_up()
        self._database.close()

    def explain_stored_refusal(self, route: str) -> None:
        """Warn, once for each route, that a 4xx has been stored."""
        if route not in self._explained_routes:
            self._explained_routes.add(route)
            log.warning(
                "%s answered 4xx after leaving something behind, so that answer is stored and a"
                " retry gets it again. Pass on_refusal='keep' to let a retry run, or"
                " on_refusal='undo' to take back the view's commits. If storing it is meant, add"
                " the status to the policy's stored_refusals.",
                route,
            )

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


def runtime_of(app: Flask) -> Runtime:
    """Return the runtime that the app last used. This needs no app context."""
    try:
        runtime: Runtime = app.extensions[EXTENSION]
    except KeyError:
        raise UsageError(
            "flask_idem is not set up for this app. Call idem.init_app(app) after db.init_app(app)."
        ) from None
    return runtime


def current_runtime() -> Runtime:
    """Return the current app's runtime, or a new one if the app has replaced its main engine."""
    app: Flask = current_app._get_current_object()  # type: ignore[attr-defined]
    runtime = runtime_of(app)
    database = runtime.store.database
    if runtime.main_engine() is not database.engine:
        database.close()  # Its jobs go on for as long as a running attempt keeps it alive.
        runtime = Runtime(app, runtime.db, database.tables, runtime.settings)
        app.extensions[EXTENSION] = runtime
    return runtime
