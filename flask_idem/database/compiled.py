"""Statements that SQLAlchemy builds, and that then go straight to the driver.

Going through ``Connection.execute`` would take about as long again as the round trip, and would
show them to the app's listeners.
"""

from collections import namedtuple
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeVar, cast

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection
from sqlalchemy.sql.compiler import SQLCompiler

from .drivers import Driver
from .senders import CursorSender, DriverStatement, Result, Sender, Values, new_statement_name

#: A named tuple.
Row = Any
Method = TypeVar("Method", bound=Callable[..., object])

#: True in the ``info`` of a connection of our own that has a session of the server's to itself.
OWN_SESSION = "flask_idem.own_session"


class CompileTarget(NamedTuple):
    """Where statements run, as far as that bears on how they are written and sent."""

    dialect: sa.Dialect
    driver: Driver
    #: As for ``schema_translate_map``.
    schemas: Mapping[str | None, str | None]
    #: A pooler gives each transaction whichever session is free, so none keeps what we prepare.
    is_behind_pooler: bool


def _dropping_connection_if_interrupted(method: Method) -> Method:
    """Drop a connection whose reply may be on its way still, as after a ``gevent.Timeout``."""

    def run(compiled: "Compiled", pooled: PoolProxiedConnection, *rest: Any) -> Any:
        try:
            return method(compiled, pooled, *rest)
        except BaseException as error:
            if not isinstance(error, compiled._target.dialect.loaded_dbapi.Error):
                pooled.invalidate(error)
            raise

    return cast(Method, run)


class Compiled:
    """One statement, compiled once. Its errors are the driver's own, except from ``execute``."""

    def __init__(self, clause: sa.ClauseElement, target: Callable[[], CompileTarget]) -> None:
        self._clause = clause
        self._find_target = target

    @_dropping_connection_if_interrupted
    def run(self, pooled: PoolProxiedConnection, values: Values) -> Result:
        """Run it out of sight of SQLAlchemy's events and of our watch."""
        sender: Sender = pooled.info.get(self) or self._add_sender(pooled)
        if not self._target.is_behind_pooler:
            return sender.run(values)
        with self._care_for(pooled):
            return sender.run(values)

    @_dropping_connection_if_interrupted
    def send(self, pooled: PoolProxiedConnection, values: Values) -> Callable[[], Result]:
        """Send it without waiting, and return a function that waits for its reply."""
        sender: Any = pooled.info.get(self) or self._add_sender(pooled)
        sender.send(values)
        return partial(self._receive, pooled, sender)

    @_dropping_connection_if_interrupted
    def _receive(self, pooled: PoolProxiedConnection, sender: Any) -> Result:
        return sender.receive()  # type: ignore[no-any-return]

    @_dropping_connection_if_interrupted
    def run_and_commit(self, pooled: PoolProxiedConnection, values: Values) -> None:
        """Run it and a COMMIT in one round trip. See ``Driver.can_share_a_trip``."""
        sender: Any = pooled.info.get(key := (self, "commit"))
        if sender is None:
            driver, raw = self._target.driver, pooled.dbapi_connection
            sender = pooled.info[key] = driver.own_sender(raw, self._statement, None)
        sender.run_and_commit(values)

    def fetch(self, values: Values, pooled: PoolProxiedConnection) -> tuple[int, list[Row]]:
        """Return the row count and the named rows. It leaves nothing behind, as suits a one-off."""
        with closing(self._target.driver.cursor(pooled.dbapi_connection)) as cursor:
            self._run_on(pooled, cursor, values)
            if not (columns := cursor.description):
                return cursor.rowcount, []
            row = _row_class(*(column[0] for column in columns))
            return cursor.rowcount, [row(*map(_plain, cells)) for cells in cursor.fetchall()]

    @_dropping_connection_if_interrupted
    def _run_on(self, pooled: PoolProxiedConnection, cursor: Any, values: Values) -> None:
        with self._care_for(pooled):
            cursor.execute(self._statement.sql, self._statement.arrange(values))

    def execute(self, connection: sa.Connection, values: Values) -> int:
        """Run it as the app would, for a statement that counts as one of the view's own."""
        statement = self._statement
        try:
            with self._care_for(connection.connection):
                return connection.exec_driver_sql(statement.sql, statement.arrange(values)).rowcount
        except sa.exc.DBAPIError as error:
            error.hide_parameters = True  # They hold a stored result, which is not for the log.
            raise

    def _add_sender(self, pooled: PoolProxiedConnection) -> Sender:
        driver, raw = self._target.driver, pooled.dbapi_connection
        if pooled.info.get(OWN_SESSION):
            sender = driver.own_sender(raw, self._statement, new_statement_name())
        else:
            sender = CursorSender(driver.cursor(raw), self._statement)
        pooled.info[self] = sender
        return sender

    def _care_for(self, pooled: PoolProxiedConnection) -> AbstractContextManager[None]:
        if self._target.is_behind_pooler:
            return self._target.driver.through_a_pooler(pooled.dbapi_connection)
        return nullcontext()

    @cached_property
    def _target(self) -> CompileTarget:
        return self._find_target()

    @cached_property
    def _statement(self) -> DriverStatement:
        schemas = self._target.schemas
        compiled = self._clause.compile(
            dialect=self._target.dialect,
            schema_translate_map=schemas or None,
            render_schema_translate=bool(schemas),
            compile_kwargs={"render_postcompile": True},
        )
        assert isinstance(compiled, SQLCompiler)
        types = {name: bind.type for name, bind in compiled.binds.items()}
        returns_rows = bool(getattr(self._clause, "exported_columns", None))
        return DriverStatement(
            compiled.string, compiled.params, compiled.positiontup, types, returns_rows
        )


@cache
def _row_class(*names: str) -> Callable[..., Row]:
    return namedtuple("Row", names, rename=True)


def _plain(value: object) -> object:
    return bytes(value) if isinstance(value, memoryview) else value  # As psycopg2 gives bytes.
