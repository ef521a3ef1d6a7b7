"""The extension object, which is shared by apps and keeps none of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack

from flask import Blueprint, Flask, current_app
from flask_sqlalchemy import SQLAlchemy

from .cli import commands
from .config.options import Options, Scope, check_options
from .config.settings import load_settings
from .contrib.smorest import document_apis
from .errors import UsageError
from .lifecycle.domain_keys import Once, run_once
from .lifecycle.runtime import EXTENSION, Runtime, runtime_of
from .routing import hooks
from .routing.gate import enter_placed_gate
from .routing.routes import ROUTES, Protection, Routes
from .storage.tables import declare_tables
from .wire.forms import idempotency_field

Target = TypeVar("Target", Flask, Blueprint)


class Idempotency:
    """Declares our tables on ``db.metadata``, so create it before ``db.create_all()``.

    ``scope`` returns the authenticated caller's stable id, or ``None`` if there is no caller.
    """

    def __init__(
        self, db: SQLAlchemy, *, scope: Callable[[], Scope | None], app: Flask | None = None
    ) -> None:
        if not isinstance(db, SQLAlchemy):
            raise UsageError("The first argument is the app's flask_sqlalchemy.SQLAlchemy object.")
        self._db = db
        self._defaults = check_options({"scope": scope})
        self._tables = declare_tables(db.metadata)
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Check the app's settings and routes, and attach to it. Nothing connects or starts yet."""
        if app.extensions.get("sqlalchemy") is not self._db:
            raise UsageError("Call db.init_app(app) before idem.init_app(app), with the same db.")
        if EXTENSION in app.extensions:
            raise UsageError("idem.init_app(app) has already been called for this app.")
        settings = load_settings(app.config)
        with app.app_context():
            if None not in self._db.engines:
                raise UsageError("Set SQLALCHEMY_DATABASE_URI: our tables are in that database.")
            app.extensions[EXTENSION] = Runtime(self._db, self._tables, settings)
        app.extensions[ROUTES] = Routes(self._defaults, settings, enter_placed_gate)
        hooks.install_hooks(app)
        hooks.after_each_route(app, partial(_take_stock, app))
        _take_stock(app)
        app.add_template_global(idempotency_field)
        app.cli.add_command(commands)

    def protect(self, target: Target, **options: Unpack[Options]) -> Target:
        """Guard every POST, PUT, PATCH and DELETE of an app or a blueprint."""
        if not isinstance(target, Flask | Blueprint):
            raise UsageError("protect() takes an app or a blueprint. For a view, use @idempotent.")
        hooks.protect(target, Protection(self._defaults, check_options(options)))
        return target

    def once(self, name: str, key: Scope, function: Callable[[], Any], /) -> Once:
        """Run ``function`` once per ``name`` and ``key``, for ever, in the caller's transaction."""
        return run_once(runtime_of(current_app), name, key, function)

    def close(self, app: Flask) -> None:
        """Stop the app's background jobs and close our connections, until its next request."""
        runtime_of(app).close()


def _take_stock(app: Flask, endpoint: str | None = None) -> None:
    hooks.check_routes(app, endpoint)
    document_apis(app)
