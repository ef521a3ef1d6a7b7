"""Statements that SQLAlchemy builds once, and that then go straight to the driver.

Going through ``Connection.execute`` would take about as long again as the round trip.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection
from sqlalchemy.sql.compiler import SQLCompiler

Values = Mapping[str, Any]


class Compiled:
    def __init__(
        self, statement: sa.ClauseElement, engine: sa.Engine, schema: Callable[[], str | None]
    ) -> None:
        self._statement = statement
        self._dialect = engine.dialect
        self._schema = schema

    def run(self, pooled: PoolProxiedConnection, values: Values) -> Any:
        """Return the driver's cursor. Neither SQLAlchemy's events nor our watch see this."""
        sql = self._form[0]
        try:
            # A cursor that repeats its statement keeps psycopg's adapters, which are slow to find.
            cursor = pooled.info.get(sql)
            if cursor is None:
                cursor = pooled.info[sql] = pooled.driver_connection.cursor()  # type: ignore[union-attr]
            cursor.execute(sql, self._arrange(values))
        except self._dialect.loaded_dbapi.Error as error:
            raise as_sqlalchemy_error(error, self._dialect, pooled) from error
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


def as_sqlalchemy_error(
    error: Any, dialect: sa.Dialect, pooled: PoolProxiedConnection | None = None
) -> Exception:
    """Do what SQLAlchemy does with a driver's error."""
    lost = pooled is not None and dialect.is_disconnect(error, pooled, None)
    if lost and pooled is not None:
        # The pool's other connections will have gone the same way.
        pooled._pool._invalidate(pooled, error)
    wrapped: Exception = sa.exc.DBAPIError.instance(
        None, None, error, dialect.loaded_dbapi.Error, connection_invalidated=lost, dialect=dialect
    )
    return wrapped
