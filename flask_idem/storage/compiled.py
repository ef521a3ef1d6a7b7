"""Statements that SQLAlchemy builds, and that then go straight to the driver.

Going through ``Connection.execute`` would take about as long again as the round trip, and would
show them to the app's listeners.
"""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cache, cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection
from sqlalchemy.sql.compiler import SQLCompiler

from .drivers import Driver

Values = Mapping[str, Any]
#: A named tuple.
Row = Any

_NO_CARE = nullcontext()


class Setting(NamedTuple):
    """Where statements run, as far as that bears on how they are written and sent."""

    dialect: sa.Dialect
    driver: Driver
    #: As for ``schema_translate_map``.
    schemas: Mapping[str | None, str | None]
    #: A pooler gives each transaction whichever session is free, so none keeps what we prepare.
    is_behind_pooler: bool


class _Form(NamedTuple):
    sql: str
    constants: Values
    #: The order of the parameters, for a driver that does not take them by name.
    positions: Sequence[str] | None


class Compiled:
    """Errors are the driver's own, except from ``execute``."""

    def __init__(self, statement: sa.ClauseElement, setting: Callable[[], Setting]) -> None:
        self._statement = statement
        self._find_setting = setting

    def run(self, pooled: PoolProxiedConnection, values: Values) -> Any:
        """Return the driver's cursor. Neither SQLAlchemy's events nor our watch see this."""
        # A cursor that repeats its statement keeps psycopg's adapters, which are slow to find.
        cursor = pooled.info.get(self)
        if cursor is None:
            cursor = pooled.info[self] = self._setting.driver.cursor(pooled.dbapi_connection)
        self._send(pooled, cursor, values)
        return cursor

    def fetch(self, values: Values, pooled: PoolProxiedConnection) -> tuple[int, list[Row]]:
        """The row count and the rows. It leaves no cursor behind, so it suits a one-off."""
        with closing(self._setting.driver.cursor(pooled.dbapi_connection)) as cursor:
            self._send(pooled, cursor, values)
            if not (columns := cursor.description):
                return cursor.rowcount, []
            row = _row_class(*(column[0] for column in columns))
            return cursor.rowcount, [row(*map(_plain, cells)) for cells in cursor.fetchall()]

    def execute(self, connection: sa.Connection, values: Values) -> int:
        """Run it as the app would, for a statement that counts as one of the view's own."""
        try:
            with self._care_for(connection.connection):
                return connection.exec_driver_sql(self._form.sql, self._arrange(values)).rowcount
        except sa.exc.DBAPIError as error:
            error.hide_parameters = True  # They hold a stored result, which is not for the log.
            raise

    def _send(self, pooled: PoolProxiedConnection, cursor: Any, values: Values) -> None:
        try:
            with self._care_for(pooled):
                cursor.execute(self._form.sql, self._arrange(values))
        except self._setting.dialect.loaded_dbapi.Error:
            raise
        except BaseException as error:
            pooled.invalidate(error)  # Interrupted, as by gevent.Timeout, with a reply on its way.
            raise

    def _care_for(self, pooled: PoolProxiedConnection) -> AbstractContextManager[None]:
        if self._setting.is_behind_pooler:
            return self._setting.driver.through_a_pooler(pooled.dbapi_connection)
        return _NO_CARE

    def _arrange(self, values: Values) -> Any:
        _, constants, positions = self._form
        named = {**constants, **values}
        return named if positions is None else tuple(map(named.__getitem__, positions))

    @cached_property
    def _setting(self) -> Setting:
        return self._find_setting()

    @cached_property
    def _form(self) -> _Form:
        schemas = self._setting.schemas
        compiled = self._statement.compile(
            dialect=self._setting.dialect,
            schema_translate_map=schemas or None,
            render_schema_translate=bool(schemas),
            compile_kwargs={"render_postcompile": True},
        )
        assert isinstance(compiled, SQLCompiler)
        return _Form(compiled.string, compiled.params, compiled.positiontup)


@cache
def _row_class(*names: str) -> Callable[..., Row]:
    return namedtuple("Row", names, rename=True)


def _plain(value: object) -> object:
    return bytes(value) if isinstance(value, memoryview) else value  # As psycopg2 gives bytes.
