"""What one request's statements wrote, and which of them ``atomic=True`` would break."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from ..commits.statements import WRITES, Kind, Statement, read_statement
from ..lifecycle.attempt import Attempt
from ..lifecycle.context import current_watch, running_attempt
from ..storage.dialects import dialect_of
from .aftermath import current_aftermath, is_in_view
from .stacks import frames_from, is_in

_UNLOCK = re.compile(r"\b(?:pg_advisory_unlock\w*|release_lock|release_all_locks)\s*\(", re.I)

_current: ContextVar["Writes | None"] = ContextVar("writes", default=None)


class _Write(NamedTuple):
    table: str
    #: The attempt whose view made it, which may yet take back its commit.
    attempt: Attempt | None


class Writes:
    """A write counts unless it is rolled back, since in a test's transaction none ever commits."""

    def __init__(self) -> None:
        self._committed: list[_Write] = []
        self._open: dict[sa.Connection, list[_Write]] = {}
        self._savepoints: dict[tuple[sa.Connection, str], int] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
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

    def before(self, connection: sa.Connection, _cursor: object, sql: str, *_: object) -> None:
        if aftermath := current_aftermath.get():
            aftermath.follow_this_thread()
            statement = read_statement(sql, dialect_of(connection.engine))
            if effect := _effect(connection, statement, has_committed=aftermath.has_committed):
                frames = frames_from(sys._getframe())
                outside = (f for f in frames if not is_in(f, "sqlalchemy", "flask_idem"))
                aftermath.note(effect, next(outside))

    def after(self, connection: sa.Connection, cursor: Any, sql: str, *_: object) -> None:
        dialect = dialect_of(connection.engine)
        statement, writes = read_statement(sql, dialect), self._open.setdefault(connection, [])
        if statement.kind is Kind.SAVEPOINT:
            self._savepoints[connection, statement.savepoint] = len(writes)
        elif statement.kind is Kind.ROLLBACK_TO:
            del writes[self._savepoints.get((connection, statement.savepoint), 0) :]
        # SQLite counts the rows of a RETURNING statement only as they are fetched.
        elif statement.kind in WRITES and (cursor.rowcount != 0 or cursor.description):
            attempt = running_attempt() if is_in_view() else None
            writes.append(_Write(statement.table, attempt))
            if dialect.commits_at_once(connection.connection.dbapi_connection, statement.verb):
                self.commit(connection)


def _effect(connection: sa.Connection, statement: Statement, *, has_committed: bool) -> str | None:
    watch = current_watch()
    if watch is None or not is_in_view():
        return None
    if has_committed and _UNLOCK.search(statement.sql):
        return "releases a lock"
    if connection is watch.session.connection:
        return None
    if statement.kind in WRITES:
        return "writes on another connection"
    if (
        has_committed
        and statement.kind is Kind.QUERY
        and connection.engine.url == watch.executor.database.engine.url
    ):
        return "reads on another connection"
    return None


@cache
def _listen() -> None:
    """For good, since a listener cannot safely be removed while other threads run statements."""

    def for_current(method: Callable[..., None]) -> Callable[..., None]:
        def listener(*arguments: object) -> None:
            if writes := _current.get():
                method(writes, *arguments)

        return listener

    sa.event.listen(sa.Engine, "before_cursor_execute", for_current(Writes.before))
    sa.event.listen(sa.Engine, "after_cursor_execute", for_current(Writes.after))
    sa.event.listen(sa.Engine, "commit", for_current(Writes.commit))
    sa.event.listen(sa.Engine, "rollback", for_current(Writes.roll_back))
