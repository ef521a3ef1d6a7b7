"""How our statements reach the app's database, and what its errors mean."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import scoped_session
from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from .commits import ConnectionLost
from .compiled import Compiled, Prepared, as_sqlalchemy_error
from .dialects import dialect_of
from .tables import Tables
from .transaction import in_transaction

T = TypeVar("T")

#: How long we try again while other writers are in the way.
_PATIENCE_SECONDS = 5.0


class Database:
    def __init__(self, engine: sa.Engine, tables: Tables) -> None:
        self.engine = engine
        self.tables = tables
        self.dialect = dialect_of(engine)
        self.in_memory = self.dialect.is_in_memory(engine)
        self._writing_functions: dict[str, bool] = {}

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
        self,
        work: Callable[[PoolProxiedConnection], T],
        sessions: scoped_session[Any] | None = None,
    ) -> T:
        """Run ``work``, which must be safe to repeat, outside the session's transaction."""
        _ = self._schema  # Looked up first, since it takes a connection of its own.
        if self.dialect.single_writer and sessions is not None and in_transaction(sessions):
            pooled = sessions.connection(bind_arguments={"bind": self.engine}).connection
            # The session's locks would shut a second connection out, so we join its transaction.
            if self.dialect.in_transaction(pooled):
                return self._persist(lambda: work(pooled), patience=0)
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
        with self._own.begin() as connection:
            return read(connection.execute(statement))

    def _persist(self, action: Callable[[], T], patience: float = _PATIENCE_SECONDS) -> T:
        deadline = time.monotonic() + patience
        reconnected = False
        while True:
            try:
                return action()
            except sa.exc.DBAPIError as error:
                self.explain_missing_table(error)
                if error.connection_invalidated and not reconnected:
                    reconnected = True  # The pool may date from before a restart.
                elif self.is_contention(error) and time.monotonic() < deadline:
                    time.sleep(0.002)
                else:
                    raise

    def begin(self, connection: sa.Connection) -> None:
        try:
            self.dialect.begin(connection.connection)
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
                " then run db.create_all(), or `flask db migrate` and `flask db upgrade`."
            ) from error

    def function_may_write(self, name: str) -> bool:
        query = self.dialect.function_may_write
        if query is not None and name not in self._writing_functions:
            self._writing_functions[name] = bool(self.rows(query.bindparams(name=name)))
        return self._writing_functions.get(name, False)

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
        return str(self.rows(query.bindparams(name=records.name))[0][0])

    def close(self, *, inherited: bool = False) -> None:
        """Drop our pool. After a fork its connections are the parent's, and are left alone."""
        own = vars(self).pop("_own", self.engine)
        if own is not self.engine:
            own.dispose(close=not inherited)
