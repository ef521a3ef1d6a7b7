"""How our statements reach the app's database, and what its errors mean."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from .compiled import Compiled, Prepared, as_sqlalchemy_error
from .dialects import Dialect, dialect_of
from .drivers import DRIVERS
from .tables import Tables

T = TypeVar("T")

#: How long we try again while other writers are in the way.
_PATIENCE_SECONDS = 5.0

#: Our pool has the app's listeners, the watch's among them, and this tells it to look away.
is_own_work = ContextVar("is_own_work", default=False)


class ConnectionLost(Exception):
    """The view carried on after its connection, and so its held commits, were lost."""


class Database:
    def __init__(self, engine: sa.Engine, tables: Tables) -> None:
        if type(dialect_of(engine)) is Dialect:
            raise UsageError(
                f"flask_idem does not support {engine.name}+{engine.driver}. Use PostgreSQL, MySQL,"
                f" MariaDB or SQLite, with one of these drivers: {', '.join(DRIVERS)}."
            )
        self.engine = engine
        self.tables = tables
        #: Finds the connection of a test's transaction, which must see and undo what we do.
        self.enclosing: Callable[[], sa.Connection | None] = lambda: None
        self.dialect = dialect_of(engine)
        self.in_memory = self.dialect.is_in_memory(engine)

    @cached_property
    def _own(self) -> sa.Engine:
        """Made at first use, so that it has the pool listeners that the app adds after set-up."""
        # In memory, a second connection would be a second database.
        return self.engine if self.in_memory else self.dialect.own_engine(self.engine)

    def compile(self, statement: sa.ClauseElement, *, prepare: bool = False) -> Compiled:
        """``prepare`` is only for a statement that runs on our own pool."""
        kind = Prepared if prepare and self.engine.driver == "psycopg2" else Compiled
        return kind(statement, self.engine, lambda: self._schema)

    def run(
        self, work: Callable[[PoolProxiedConnection], T], via: PoolProxiedConnection | None = None
    ) -> T:
        """Run ``work``, which must be safe to repeat, on our own pool or on ``via``."""
        if via is None and (enclosing := self.enclosing()):
            via = enclosing.connection
        if via is not None:
            return self._persist(lambda: work(via), patience=0)
        _ = self._schema  # Looked up first, since it takes a connection of its own.
        return self._persist(lambda: self._on_own_connection(work))

    def execute(self, statement: sa.Executable) -> int:
        """Run a write that is not on the path of a request, and count the rows it touched."""
        return self._persist(lambda: self._through_sqlalchemy(statement, lambda r: r.rowcount))

    def rows(self, statement: sa.Executable) -> list[sa.Row[Any]]:
        return self._persist(lambda: self._through_sqlalchemy(statement, list))

    def _on_own_connection(self, work: Callable[[PoolProxiedConnection], T]) -> T:
        try:
            pooled = self._own.pool.connect()
        except self.engine.dialect.loaded_dbapi.Error as error:
            raise as_sqlalchemy_error(error, self.engine.dialect) from error
        try:
            result = work(pooled)
            if self.in_memory:
                pooled.commit()
            return result
        finally:
            pooled.close()

    def _through_sqlalchemy(
        self, statement: sa.Executable, read: Callable[[sa.CursorResult[Any]], T]
    ) -> T:
        if enclosing := self.enclosing():
            return read(enclosing.execute(statement))
        with self._own.begin() as connection:
            return read(connection.execute(statement))

    def _persist(self, action: Callable[[], T], patience: float = _PATIENCE_SECONDS) -> T:
        deadline = time.monotonic() + patience
        may_reconnect = bool(patience)
        while True:
            token = is_own_work.set(True)
            try:
                return action()
            except sa.exc.DBAPIError as error:
                self.explain_missing_table(error)
                if error.connection_invalidated and may_reconnect:
                    may_reconnect = False  # The pool may date from before a restart.
                elif self.is_contention(error) and time.monotonic() < deadline:
                    time.sleep(0.002)
                else:
                    raise
            finally:
                is_own_work.reset(token)

    def begin(self, connection: sa.Connection) -> None:
        try:
            self.dialect.begin(connection.connection.dbapi_connection)
        except self.engine.dialect.loaded_dbapi.Error as error:
            raise as_sqlalchemy_error(error, self.engine.dialect) from error

    def is_contention(self, error: sa.exc.DBAPIError) -> bool:
        return error.orig is not None and self.dialect.is_contention(error.orig)

    def is_transient(self, error: BaseException) -> bool:
        """Whether the same request may well succeed in a moment."""
        if not isinstance(error, sa.exc.DBAPIError) or error.orig is None:
            return isinstance(error, sa.exc.TimeoutError | ConnectionLost)
        # InnoDB drops its savepoints in a deadlock, and the failed rollback then hides the cause.
        hidden = error.orig.__context__
        return (
            error.connection_invalidated
            or self.dialect.is_contention(error.orig)
            or self.dialect.is_outage(error.orig)
            or (isinstance(hidden, sa.exc.DBAPIError) and self.is_transient(hidden))
        )

    def explain_missing_table(self, error: sa.exc.DBAPIError) -> None:
        if error.orig is not None and self.dialect.is_missing_table(error.orig):
            raise UsageError(
                "flask_idem's tables are missing or incomplete. Create Idempotency(db, ...) first,"
                " then run db.create_all() or its metadata's create_all(), or make a migration and"
                " apply it: `flask db migrate` and `flask db upgrade`."
            ) from error

    @cached_property
    def payload_limit(self) -> int | None:
        query = self.dialect.payload_limit
        return None if query is None else int(self.rows(query)[0][0])

    @cached_property
    def _schema(self) -> str | None:
        """Where our pool finds the tables. A request's search_path may point elsewhere."""
        translations = self.engine.get_execution_options().get("schema_translate_map") or {}
        query, records = self.dialect.schema_of, self.tables.records
        if None in translations or query is None or records.schema:
            return translations.get(None)
        return str(self.rows(query.params(name=records.name))[0][0])

    def close(self, *, inherited: bool = False) -> None:
        """Drop our pool. After a fork its connections are the parent's, and are left alone."""
        own = vars(self).pop("_own", self.engine)
        if own is not self.engine:
            own.dispose(close=not inherited)


def first_line(error: BaseException) -> str:
    """For the log. SQLAlchemy's own text would add the statement's parameters."""
    return str(getattr(error, "orig", error)).partition("\n")[0]
