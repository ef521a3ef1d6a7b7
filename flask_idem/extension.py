"""The extension object, which is shared by apps and keeps none of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar, Unpack

import sqlalchemy as sa
from flask import Blueprint, Flask, current_app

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


class SQLAlchemy(Protocol):
    """The extension object of Flask-SQLAlchemy or of Flask-SQLAlchemy-Lite."""

    @property
    def engine(self) -> sa.Engine: ...


class Idempotency:
    """Declares our tables on ``metadata``, so create it before ``create_all()``.

    That is ``db.metadata`` unless another is given. Flask-SQLAlchemy-Lite's ``db`` has none.
    ``scope`` returns the authenticated caller's stable id, or ``None`` if there is no caller.
    """

    def __init__(
        self,
        db: SQLAlchemy,
        *,
        scope: Callable[[], Scope | None],
        metadata: sa.MetaData | None = None,
        app: Flask | None = None,
    ) -> None:
        if not hasattr(type(db), "engines"):
            raise UsageError(
                "The first argument is the app's SQLAlchemy object, from Flask-SQLAlchemy or"
                " Flask-SQLAlchemy-Lite."
            )
        self._db = db
        self._defaults = check_options({"scope": scope})
        self._tables = declare_tables(_choose_metadata(db, metadata))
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
            _check_default_engine(self._db)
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


def _choose_metadata(db: SQLAlchemy, given: object) -> sa.MetaData:
    metadata = getattr(db, "metadata", None) if given is None else given
    if not isinstance(metadata, sa.MetaData):
        raise UsageError(
            "Pass the MetaData that holds the app's models, as in Idempotency(db,"
            " metadata=Model.metadata, ...), so that create_all() and Alembic see our tables."
        )
    if (bind := metadata.info.get("bind_key")) is not None:
        raise UsageError(
            f"This metadata belongs to the bind {bind!r}, and our tables must be in the default"
            " database. Pass the metadata of that database's models."
        )
    return metadata


def _check_default_engine(db: SQLAlchemy) -> None:
    try:
        _ = db.engine
    except KeyError:
        raise UsageError(
            "Our tables are in the app's default database, and need a synchronous engine. Set"
            ' SQLALCHEMY_DATABASE_URI, or SQLALCHEMY_ENGINES["default"] for Flask-SQLAlchemy-Lite.'
        ) from None


def _take_stock(app: Flask, added: hooks.Added | None = None) -> None:
    hooks.check_routes(app, added)
    document_apis(app)
