"""Records which tables one request's statements write to."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from ..commits.authors import Author
from ..commits.statements import WRITES, Kind, calls_a_function, read_statement
from ..database.dialects import dialect_of
from ..lifecycle.attempt import Attempt
from ..lifecycle.context import current_watch, running_attempt

_ROWS_WRITTEN = "SELECT relname, n_tup_ins + n_tup_upd + n_tup_del FROM pg_stat_xact_user_tables"

_current: ContextVar["WriteLog | None"] = ContextVar("writes", default=None)


class _Write(NamedTuple):
    """One write to a table."""

    table: str
    #: The attempt, if its view made the write. The attempt may still undo a held commit.
    attempt: Attempt | None


class WriteLog:
    """Collects the writes that SQLAlchemy runs inside ``watching()``, whatever hides their rows.

    It does not see raw cursors or other threads, and sees into a function only on PostgreSQL.
    """

    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored = set(ignored)
        self._committed: list[_Write] = []
        self._last_commit_at = 0
        self._open: dict[sa.Connection, list[_Write]] = {}
        self._savepoints: dict[tuple[sa.Connection, str], int] = {}
        self._counts_before: set[tuple[str, int]] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        _listen()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def tables(self, *, only_committed: bool = False) -> set[str]:
        """Name the tables whose writes were not rolled back. In a test, nothing may ever commit."""
        writes = sum([] if only_committed else self._open.values(), self._committed)
        kept = {w.table for w in writes if not (w.attempt and w.attempt.state.is_undone)}
        return {t for t in kept if self._ignored.isdisjoint({t, t.rpartition(".")[2]})}

    # These are named after SQLAlchemy's events.

    def commit(self, connection: sa.Connection) -> None:
        self._last_commit_at = len(self._committed)
        self._committed += self._open.pop(connection, ())

    def handle_error(self, context: sa.engine.ExceptionContext) -> None:
        """Take back a commit that has failed, since its event comes before it is tried."""
        if context.statement is None:
            del self._committed[self._last_commit_at :]

    def rollback(self, connection: sa.Connection) -> None:
        self._open.pop(connection, None)

    def before_cursor_execute(
        self, connection: sa.Connection, _cursor: object, sql: str, *_: object
    ) -> None:
        self._last_commit_at = len(self._committed)
        self._counts_before = _count_hidden_writes(connection, sql)

    def after_cursor_execute(
        self, connection: sa.Connection, cursor: Any, sql: str, *_: object
    ) -> None:
        """Note a statement that has just run: a write, a savepoint or a rollback to one."""
        dialect = dialect_of(connection.engine)
        statement, writes = read_statement(sql, dialect), self._open.setdefault(connection, [])
        tables = [table for table, _ in _count_hidden_writes(connection, sql) - self._counts_before]
        if statement.kind is Kind.SAVEPOINT:
            self._savepoints[connection, statement.savepoint] = len(writes)
        elif statement.kind is Kind.ROLLBACK_TO:
            del writes[self._savepoints.get((connection, statement.savepoint), 0) :]
        # SQLite counts the rows of a RETURNING statement only as they are fetched.
        elif tables or (statement.kind in WRITES and (cursor.rowcount != 0 or cursor.description)):
            watch = current_watch()
            is_in_view = watch and watch.authors.of_statement() is Author.VIEW
            attempt = running_attempt() if is_in_view else None
            writes += (_Write(table, attempt) for table in tables or [statement.table])
            if dialect.commits_at_once(connection.connection.dbapi_connection, statement.verb):
                self.commit(connection)


def _count_hidden_writes(connection: sa.Connection, sql: str) -> set[tuple[str, int]]:
    """Ask PostgreSQL for each table's written rows, if ``sql`` may write to one unnamed."""
    dialect, raw = dialect_of(connection.engine), connection.connection.dbapi_connection
    if connection.engine.name != "postgresql" or dialect.commits_at_once(raw, "SELECT"):
        return set()
    statement = read_statement(sql, dialect)
    is_call = statement.kind is Kind.QUERY and calls_a_function(sql)
    may_hide = is_call or statement.table in ("(CALL)", "(DO)", "(WITH)")
    if not may_hide or dialect.driver.has_failed(raw):
        return set()
    return {(table, count) for table, count in dialect.send(raw, _ROWS_WRITTEN) if count}


@cache
def _listen() -> None:
    """Add the engine listeners once and for good. Removing one is not safe among threads."""

    def tell(event: str, *arguments: object) -> None:
        if writes := _current.get():
            getattr(writes, event)(*arguments)

    statements = "before_cursor_execute", "after_cursor_execute"
    for event in (*statements, "commit", "rollback", "handle_error"):
        sa.event.listen(sa.Engine, event, partial(tell, event))
