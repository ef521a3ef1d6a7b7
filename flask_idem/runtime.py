"""One app's share of the extension, kept in ``app.extensions``."""

import os
import threading
import time
from itertools import chain

from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from .errors import UsageError
from .jobs import Job
from .leases import Leases
from .options import Options
from .routes import Routes
from .settings import Settings
from .storage.database import Database
from .storage.effects import Classifier
from .storage.expiry import Expiry
from .storage.interception import watch_statements
from .storage.inventory import Inventory
from .storage.payloads import Payloads
from .storage.records import Records
from .storage.reservations import Reservations
from .storage.tables import Tables
from .storage.transaction import Site, ViewTransaction

EXTENSION = "idempotency"
#: The background sweep rests this many times as long as it works, to leave room for requests.
_SWEEP_REST = 4

#: By process id. A lock made before gevent patches a forked worker would block all its greenlets.
_start_locks: dict[int, threading.Lock] = {}


class Runtime:
    """Must be made in the app's context, and holds no reference to the app."""

    def __init__(self, db: SQLAlchemy, tables: Tables, defaults: Options, settings: Settings):
        self.db = db
        self.settings = settings
        self.routes = Routes(defaults, settings)
        self.database = Database(db.engine, tables)
        self.payloads = Payloads(settings.encryption_keys)
        self.records = Records(self.database, self.payloads)
        self.expiry = Expiry(self.database)
        self.inventory = Inventory(self.database, self.expiry)
        self.reservations = Reservations(self.database)
        # In memory, no other thread may use the one connection, and no process outlives the data.
        self.leases = Leases(self.reservations, settings, renewable=not self.database.in_memory)
        dialect = self.database.dialect
        self._site = Site(
            engine=db.engine,
            dialect=dialect,
            watched=frozenset(engine.dialect for engine in db.engines.values()),
            classify=Classifier(dialect, self.database.function_may_write).classify,
        )
        for engine in db.engines.values():
            watch_statements(engine)
        self._pid: int | None = None
        self._jobs: list[Job] = []

    def transaction(self, *, deferred: bool) -> ViewTransaction:
        return ViewTransaction(self.db.session, self._site, deferred=deferred)

    def start(self) -> None:
        """Start the jobs, if this is the process's first protected request.

        Any sooner, and they would run in gunicorn's master and for every ``flask`` command.
        """
        if self._pid == os.getpid():
            return
        with _start_locks.setdefault(os.getpid(), threading.Lock()):
            if self._pid != os.getpid() and not self.database.in_memory:
                self.database.close(inherited=True)
                self._jobs = [Job(self.leases.renew, self.leases.seconds / 4, "renewal")]
                if self.settings.sweep_seconds:
                    self._jobs.append(Job(self._sweep, self.settings.sweep_seconds, "sweep"))
            self._pid = os.getpid()

    def close(self) -> None:
        if self._pid == os.getpid():
            for job in self._jobs:
                job.cancel()
        self._pid, self._jobs = None, []
        self.database.close()

    def _sweep(self) -> None:
        started = time.monotonic()
        # A long backlog of records waits for the next run, so that reservations get their turn.
        deadline = started + 0.9 * self.settings.sweep_seconds
        for deleted in chain(self.expiry.sweep_reservations(), self.expiry.sweep_records()):
            now = time.monotonic()
            # With nothing deleted, another process is at the same rows and can carry on alone.
            if not deleted or now > deadline or not threading.main_thread().is_alive():
                return
            time.sleep(min(_SWEEP_REST * (now - started), deadline - now))
            started = time.monotonic()


def runtime_of(app: Flask) -> Runtime:
    try:
        runtime: Runtime = app.extensions[EXTENSION]
    except KeyError:
        raise UsageError(
            "flask_idem is not set up for this app. Call idem.init_app(app) after db.init_app(app)."
        ) from None
    return runtime
