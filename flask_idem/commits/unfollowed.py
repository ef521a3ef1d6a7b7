"""Watches a connection to which we send nothing. Each of its writes goes ahead."""

from collections.abc import Callable

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.pool import PoolProxiedConnection

from ..database.dialects import Dialect
from ..storage.records import Written
from .authors import Author
from .connection import in_database
from .statements import USE_OF_THE_DRIVER, Kind, calls_a_function, may_write, read_statement
from .writes import Writes


class Unfollowed:
    """Judges a connection's statements by their text alone.

    The connection belongs to an engine that ``db`` does not own, to an async engine, to a driver
    that we do not know, or to another thread. ``engine`` is ``None`` if it came straight from a
    pool. On an engine that ``db`` does own, a query that calls a function goes ahead too, unless it
    is rolled back before the view answers.
    """

    #: Whether a write of the open transaction has gone ahead.
    _has_gone_ahead = False

    def __init__(
        self, writes: Writes, engine: sa.Engine | None, dialect: Dialect, *, is_owned: bool
    ) -> None:
        self.writes = writes
        self.driver = dialect.driver
        self._engine = engine
        self._dialect = dialect
        self._is_owned = is_owned
        # SQLite has no stored functions.
        self._may_call_the_apps_functions = is_owned and not (engine and engine.name == "sqlite")

    def before_statement(
        self,
        pooled: PoolProxiedConnection,
        sql: str | None,
        context: DefaultExecutionContext | None,
    ) -> bool:
        writes = self.writes
        if (author := writes.authors.of_statement()) is Author.APP:
            return False
        if sql is None:
            self._record_ahead(author, {USE_OF_THE_DRIVER.table: []})
        elif may_write(sql):
            if self._is_owned and self._engine:
                writes.refuse_if_decorator(author)
                if writes.hold and author is Author.VIEW:
                    writes.hold.before_write_elsewhere()
            self._record_ahead(author, {read_statement(sql, self._dialect).table: []})
        elif self._may_call_the_apps_functions and calls_a_function(sql):
            writes.open_doubts[self] = in_database({}, self._engine)
            if self.driver.autocommits(pooled.dbapi_connection):
                self._before_commit()
        elif self in writes.open_doubts and read_statement(sql, self._dialect).kind is Kind.COMMIT:
            self._before_commit()
        return False

    def commit(self, pooled: PoolProxiedConnection, commit: Callable[[], None]) -> None:
        self._before_commit()
        commit()

    def rollback(self, pooled: PoolProxiedConnection, rollback: Callable[[], None]) -> None:
        self._end_transaction()
        rollback()

    def _before_commit(self) -> None:
        if self in self.writes.open_doubts:
            self._record_ahead(self.writes.authors.of_statement(), {})
        self._end_transaction()

    def _end_transaction(self) -> None:
        self.writes.open_doubts.pop(self, None)
        self._has_gone_ahead = False

    def statement_failed(self, error: BaseException) -> None:
        self.writes.statement_failed()

    def _record_ahead(self, author: Author, written: Written) -> None:
        # After its first write it may hold SQLite's lock, which would block an update of the case.
        may_rewrite = not self._has_gone_ahead
        self.writes.record_ahead(
            author, in_database(written, self._engine), may_rewrite=may_rewrite
        )
        self._has_gone_ahead = True
