"""Statements that SQLAlchemy builds once, and that then go straight to the driver.

Going through ``Connection.execute`` would take about as long again as the round trip.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any
from zlib import crc32

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection
from sqlalchemy.sql.compiler import SQLCompiler

from .drivers import DRIVERS

Values = Mapping[str, Any]

_UNIQUE_VIOLATION = "23505"


class Compiled:
    def __init__(
        self, statement: sa.ClauseElement, engine: sa.Engine, schema: Callable[[], str | None]
    ) -> None:
        self._statement = statement
        self._dialect = engine.dialect
        self._schema = schema

    def run(self, pooled: PoolProxiedConnection, values: Values) -> Any:
        """Return the driver's cursor. Neither SQLAlchemy's events nor our watch see this."""
        return self._send(pooled, self._form[0], self._arrange(values))

    def _send(self, pooled: PoolProxiedConnection, sql: str, parameters: Any) -> Any:
        try:
            # A cursor that repeats its statement keeps psycopg's adapters, which are slow to find.
            cursor = pooled.info.get(sql)
            if cursor is None:
                cursor = pooled.info[sql] = pooled.driver_connection.cursor()  # type: ignore[union-attr]
            cursor.execute(sql, parameters)
        except self._dialect.loaded_dbapi.Error as error:
            raise as_sqlalchemy_error(error, self._dialect, pooled) from error
        except BaseException as error:
            pooled.invalidate(error)  # Interrupted, as by gevent.Timeout, with a reply on its way.
            raise
        return cursor

    def execute(self, connection: sa.Connection, values: Values) -> sa.CursorResult[Any]:
        """Run it as the app would, for a statement that counts as one of the view's own."""
        try:
            return connection.exec_driver_sql(self._form[0], self._arrange(values))
        except sa.exc.DBAPIError as error:
            error.hide_parameters = True  # They hold a stored result, which is not for the log.
            raise

    def _arrange(self, values: Values) -> Any:
        _, constants, positions = self._form
        named = {**constants, **values} if constants else values
        return tuple(map(named.__getitem__, positions)) if positions else named

    @cached_property
    def _form(self) -> tuple[str, Values, Sequence[str] | None]:
        schema = self._schema()
        compiled = self._statement.compile(
            dialect=self._dialect,
            schema_translate_map={None: schema} if schema else None,
            render_schema_translate=bool(schema),
        )
        assert isinstance(compiled, SQLCompiler)
        constants = {name: value for name, value in compiled.params.items() if value is not None}
        return compiled.string, constants, compiled.positiontup


class Prepared(Compiled):
    """Planning takes most of a statement's time, and only psycopg 3 saves plans by itself."""

    _supported = True

    def run(self, pooled: PoolProxiedConnection, values: Values) -> Any:
        if self._supported:
            prepare, execute = self._commands
            try:
                if self not in pooled.info:
                    pooled.info[self] = self._send(pooled, prepare, None)
                return self._send(pooled, execute, values)
            except sa.exc.DBAPIError as error:
                # Missing, or there already: a pooler is moving us from one session to another.
                if getattr(error.orig, "pgcode", None) not in ("26000", "42P05"):
                    raise
                self._supported = False
        return super().run(pooled, values)

    @cached_property
    def _commands(self) -> tuple[str, str]:
        sql = self._form[0]
        binds = self._statement.compile(dialect=self._dialect).binds  # type: ignore[attr-defined]
        types = {name: bind.type.compile(self._dialect) for name, bind in binds.items()}
        name = f"flask_idem_{crc32(sql.encode())}"
        numbered = sql % {name: f"${number}" for number, name in enumerate(types, 1)}
        return (
            f"PREPARE {name} ({', '.join(types.values())}) AS {numbered}",
            f"EXECUTE {name} ({', '.join(f'%({name})s' for name in types)})",
        )


def as_sqlalchemy_error(
    error: Any, dialect: sa.Dialect, pooled: PoolProxiedConnection | None = None
) -> Exception:
    """Do what SQLAlchemy does with a driver's error."""
    lost = pooled is not None and dialect.is_disconnect(error, pooled, None)
    if lost and pooled is not None:
        # The pool's other connections will have gone the same way.
        pooled._pool._invalidate(pooled, error)
    driver = DRIVERS.get(dialect.driver)
    if driver and driver.code(error) == _UNIQUE_VIOLATION:
        # The fence depends on this class, which pg8000.dbapi's connections never raise.
        return sa.exc.IntegrityError(None, None, error)
    wrapped: Exception = sa.exc.DBAPIError.instance(
        None, None, error, dialect.loaded_dbapi.Error, connection_invalidated=lost, dialect=dialect
    )
    return wrapped
