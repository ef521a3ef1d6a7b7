"""One app's share of the extension, kept in ``app.extensions``."""

import os
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import sqlalchemy as sa
from flask import Flask, has_app_context

from ..commits.enclosure import Enclosure
from ..commits.events import watch_engine
from ..commits.pin import pin_of
from ..commits.sessions import Sessions
from ..commits.watch import Watch
from ..config.settings import Settings
from ..errors import UsageError
from ..jobs.leases import Leases
from ..jobs.scheduler import Job, has_threads
from ..jobs.sweep import sweep
from ..signals import log
from ..storage.store import Store
from ..storage.tables import Tables
from .callbacks import follow_sessions

EXTENSION = "idempotency"

#: By process id. A lock made before gevent patches a forked worker would block all its greenlets.
_start_locks: dict[int, threading.Lock] = {}


class Runtime:
    """Must be made in the app's context, and does not keep the app alive."""

    def __init__(self, app: Flask, db: Any, tables: Tables, settings: Settings) -> None:
        self.db = db
        self.settings = settings
        self.sessions = Sessions(db)
        self.store = Store(db.engine, tables, settings)
        self._database = self.store.database
        self._database.enclosing = self.enclosing = Enclosure(self.sessions).find
        self._database.surroundings = partial(_context_of, weakref.ref(app))
        self.leases = Leases(self.store.reservations, settings)
        # In memory, no other thread may use the one connection, and no process outlives the data.
        self.leases.are_renewed = not self._database.in_memory
        self._site = {engine: watch_engine(engine) for engine in {*db.engines.values()}}[db.engine]
        for engine in getattr(db, "async_engines", {}).values():  # Flask-SQLAlchemy-Lite's.
            watch_engine(engine.sync_engine)
        follow_sessions()
        self._pid: int | None = None
        self._jobs: list[Job] = []
        self._explained_routes: set[str] = set()

    def new_watch(self) -> Watch:
        return Watch(self._site, self._database, self.sessions)

    def main_connection(self) -> sa.Connection:
        """The current session's connection to the database that has our tables."""
        session = self.sessions.current()
        pinned = pin.connection if (pin := pin_of(session)) else None
        return session.connection({"bind": pinned or self.enclosing() or self._database.engine})

    def start(self) -> None:
        """Start the jobs, if this is the process's first protected request.

        Any sooner, and they would run in gunicorn's master and for every ``flask`` command.
        """
        if self._pid == os.getpid():
            return
        with _start_locks.setdefault(os.getpid(), threading.Lock()):
            if self._pid != os.getpid():
                self.leases.are_renewed = self.may_run_jobs
                self._jobs = self._start_jobs() if self.may_run_jobs else []
                self._pid = os.getpid()

    @property
    def may_run_jobs(self) -> bool:
        return not self._database.in_memory and has_threads()

    def _start_jobs(self) -> list[Job]:
        jobs = [Job(self.leases.renew, self.leases.seconds / 4, "renewal")]
        if self.settings.sweep_seconds:
            jobs.append(Job(self._sweep, self.settings.sweep_seconds, "sweep"))
        return jobs

    def close(self) -> None:
        if self._pid == os.getpid():
            for job in self._jobs:
                job.cancel()
        self._pid, self._jobs = None, []
        self.leases.give_up()
        self._database.close()

    def explain_stored_refusal(self, route: str) -> None:
        if route not in self._explained_routes:
            self._explained_routes.add(route)
            log.warning(
                "%s answered 4xx after leaving something behind, so that answer is stored and a"
                " retry gets it again. Pass on_refusal='keep' to let a retry run, or"
                " on_refusal='undo' to take back the view's commits.",
                route,
            )

    def _sweep(self) -> None:
        with suppress(UsageError):  # The tables are gone, as they are between an app's tests.
            sweep(self.store.expiry, self.settings.sweep_seconds)


def _context_of(reference: weakref.ref[Flask]) -> AbstractContextManager[object]:
    app = reference()
    return app.app_context() if app and not has_app_context() else nullcontext()


def runtime_of(app: Flask) -> Runtime:
    try:
        runtime: Runtime = app.extensions[EXTENSION]
    except KeyError:
        raise UsageError(
            "flask_idem is not set up for this app. Call idem.init_app(app) after db.init_app(app)."
        ) from None
    return runtime
