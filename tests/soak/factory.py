"""Builds a soak's Flask app, for a server or for the soak's own process."""

import gc
import sys
from contextlib import contextmanager

import sqlalchemy as sa
from flask import Flask

from tests.soak.timeouts import add_watchdog


class AppFactory:
    """Makes apps that take their settings from the environment. `set_up` adds their views."""

    def __init__(self, db, idem, set_up):
        self._db = db
        self._idem = idem
        self._set_up = set_up

    def for_server(self):
        """Return the app for a process that will meet faults."""
        app = self._create()
        with app.app_context():
            _equip(self._db.engine, app.config["WATCHDOG_SECONDS"])
        gc.freeze()  # or each new worker's collector would copy the master's memory, page by page
        return app

    @contextmanager
    def local(self, url):
        """Run the block inside the context of an app in this process."""
        app = self._create(SQLALCHEMY_DATABASE_URI=url, IDEMPOTENCY_SWEEP_SECONDS=0)
        with app.app_context():
            yield app
            self._db.session.close()
            self._db.engine.dispose()
        self._idem.close(app)

    def _create(self, **config):
        app = Flask(self._set_up.__module__)
        app.config.from_prefixed_env()
        app.config.update(config)
        self._db.init_app(app)
        self._idem.init_app(app)
        self._set_up(app)
        return app


def _equip(engine, watchdog_seconds):
    """Add what any app needs for its own connections' sake, with or without the guard."""
    if watchdog_seconds:
        add_watchdog(engine, watchdog_seconds)
    sa.event.listen(engine, "handle_error", _leave_a_demoted_server)
    if engine.driver == "psycopg2" and "gevent" in sys.modules:
        from psycopg2 import extensions, extras

        extensions.set_wait_callback(extras.wait_select)


def _leave_a_demoted_server(context):
    if type(context.original_exception).__name__ == "ReadOnlySqlTransaction":
        context.is_disconnect = True
