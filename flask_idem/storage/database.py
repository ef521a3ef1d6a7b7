"""How our statements reach the app's database, and what its errors mean."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ..errors import UsageError
from .dialects import dialect_of
from .tables import Tables
from .transaction import ConnectionLost

T = TypeVar("T")

#: How long we try again while other writers are in the way.
_PATIENCE_SECONDS = 5.0


class Database:
    def __init__(self, engine: sa.Engine, tables: Tables) -> None:
        self.engine = engine
        self.tables = tables
        self.dialect = dialect_of(engine)
        self._own = self.dialect.own_engine(engine)
        self.in_memory = self._own is engine

    def run(self, work: Callable[[sa.Connection], T], session: Session | None = None) -> T:
        """Run ``work``, which must be safe to repeat, outside the transaction of ``session``."""
        try:
            if self.dialect.single_writer and session is not None and session.in_transaction():
                return self._run_beside(session, work)
            return self._run_patiently(work)
        except sa.exc.DBAPIError as error:
            self.explain_missing_table(error)
            raise

    def execute(self, statement: sa.Executable, parameters: dict[str, Any] | None = None) -> int:
        """Run one write, and return the number of rows that it touched."""
        return self.run(lambda connection: connection.execute(statement, parameters).rowcount)

    def rows(self, statement: sa.Executable) -> list[sa.Row[Any]]:
        return self.run(lambda connection: list(connection.execute(statement)))

    def _run_beside(self, session: Session, work: Callable[[sa.Connection], T]) -> T:
        connection = session.connection(bind_arguments={"bind": self.engine})
        # The session's locks would shut a second connection out, so we join its transaction.
        if self.dialect.in_transaction(connection.connection):
            return work(connection)
        return self._run_patiently(work)

    def _run_patiently(self, work: Callable[[sa.Connection], T]) -> T:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        reconnected = False
        while True:
            try:
                with self._own.connect() as connection:
                    result = work(connection)
                    if self.in_memory:
                        connection.commit()
                    return result
            except sa.exc.DBAPIError as error:
                if error.connection_invalidated and not reconnected:
                    reconnected = True  # The pool may date from before a restart.
                elif self.is_contention(error) and time.monotonic() < deadline:
                    time.sleep(0.002)
                else:
                    raise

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

    @cached_property
    def payload_limit(self) -> int | None:
        query = self.dialect.payload_limit
        return None if query is None else int(self.rows(query)[0][0])

    @cached_property
    def schema(self) -> str | None:
        """Where our pool finds the tables. A request's search_path may point elsewhere."""
        query = self.dialect.schema_of
        if query is None or self.tables.records.schema:
            return None
        translations = self.engine.get_execution_options().get("schema_translate_map") or {}
        schema = translations.get(None)
        return str(schema or self.rows(query.bindparams(name=self.tables.records.name))[0][0])

    def renew_pool(self) -> None:
        """Start afresh after a fork, and leave the parent's connections alone."""
        if not self.in_memory:
            self._own.dispose(close=False)

    def close(self) -> None:
        if not self.in_memory:
            self._own.dispose()
