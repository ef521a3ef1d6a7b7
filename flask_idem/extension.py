"""The extension object, which is shared by apps and keeps none of them."""

from collections.abc import Callable
from typing import Any, TypeVar, Unpack
from weakref import WeakSet

from flask import Blueprint, Flask, current_app
from flask_sqlalchemy import SQLAlchemy

from . import hooks
from .attempts import follow_sessions
from .cli import commands
from .domain_keys import Once, run_once
from .errors import UsageError
from .identity import Scope
from .openapi import document_apis
from .options import Options, check_options
from .routes import Protection
from .runtime import EXTENSION, Runtime, runtime_of
from .settings import load_settings
from .storage.interception import pin_sessions
from .storage.tables import declare_tables

Target = TypeVar("Target", Flask, Blueprint)

_adapted: WeakSet[type] = WeakSet()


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
        session_class = db.session.session_factory.class_
        # A factory may make an extension for each app, all on one db.
        if session_class not in _adapted:
            _adapted.add(session_class)
            pin_sessions(session_class)
            follow_sessions(session_class)
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Check the app's settings and attach to it. Nothing connects or starts yet."""
        if app.extensions.get("sqlalchemy") is not self._db:
            raise UsageError("Call db.init_app(app) before idem.init_app(app), with the same db.")
        if EXTENSION in app.extensions:
            raise UsageError("idem.init_app(app) has already been called for this app.")
        settings = load_settings(app.config)
        with app.app_context():
            if None not in self._db.engines:
                raise UsageError("Set SQLALCHEMY_DATABASE_URI: our tables are in that database.")
            app.extensions[EXTENSION] = Runtime(self._db, self._tables, self._defaults, settings)
        hooks.install_hooks(app)
        document_apis(app)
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
