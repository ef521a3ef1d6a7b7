"""Records which tables one request's statements write to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from ..commits.authors import Author
from ..commits.statements import WRITES, Kind, read_statement
from ..database.dialects import dialect_of
from ..lifecycle.attempt import Attempt
from ..lifecycle.context import current_watch, running_attempt

_current: ContextVar["WriteLog | None"] = ContextVar("writes", default=None)


class _Write(NamedTuple):
    """One write to a table."""

    table: str
    #: The attempt, if its view made the write. The attempt may still undo a held commit.
    attempt: Attempt | None


class WriteLog:
    """Collects the writes that SQLAlchemy runs inside ``watching()``.

    A write counts unless it is rolled back. Waiting for a commit would not work, because nothing
    commits inside a test's own transaction.
    """

    def __init__(self) -> None:
        self._committed: list[_Write] = []
        self._open: dict[sa.Connection, list[_Write]] = {}
        self._savepoints: dict[tuple[sa.Connection, str], int] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        _listen()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            for connection in list(self._open):
                self.commit(connection)
            self._savepoints.clear()

    @property
    def tables(self) -> list[str]:
        kept = (w for w in self._committed if not (w.attempt and w.attempt.state.is_undone))
        return sorted({write.table for write in kept})

    def commit(self, connection: sa.Connection) -> None:
        self._committed += self._open.pop(connection, ())

    def roll_back(self, connection: sa.Connection) -> None:
        self._open.pop(connection, None)

    def after(self, connection: sa.Connection, cursor: Any, sql: str, *_: object) -> None:
        """Note a statement that has just run: a write, a savepoint or a rollback to one."""
        dialect = dialect_of(connection.engine)
        statement, writes = read_statement(sql, dialect), self._open.setdefault(connection, [])
        if statement.kind is Kind.SAVEPOINT:
            self._savepoints[connection, statement.savepoint] = len(writes)
        elif statement.kind is Kind.ROLLBACK_TO:
            del writes[self._savepoints.get((connection, statement.savepoint), 0) :]
        # SQLite counts the rows of a RETURNING statement only as they are fetched.
        elif statement.kind in WRITES and (cursor.rowcount != 0 or cursor.description):
            attempt = running_attempt() if _is_in_view() else None
            writes.append(_Write(statement.table, attempt))
            if dialect.commits_at_once(connection.connection.dbapi_connection, statement.verb):
                self.commit(connection)


def _is_in_view() -> bool:
    watch = current_watch()
    return watch is not None and watch.authors.of_statement() is Author.VIEW


@cache
def _listen() -> None:
    """Add the engine listeners once and for good. Removing one is not safe among threads."""

    def for_current(method: Callable[..., None]) -> Callable[..., None]:
        def listener(*arguments: object) -> None:
            if writes := _current.get():
                method(writes, *arguments)

        return listener

    sa.event.listen(sa.Engine, "after_cursor_execute", for_current(WriteLog.after))
    sa.event.listen(sa.Engine, "commit", for_current(WriteLog.commit))
    sa.event.listen(sa.Engine, "rollback", for_current(WriteLog.roll_back))
