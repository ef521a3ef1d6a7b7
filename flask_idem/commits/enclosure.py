"""Tests that run inside one transaction and roll it back, so that no commit is ever real.

There our statements go on the test's connection, and the session's commit stands for a real one.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from flask import current_app, has_app_context
from sqlalchemy.orm import Session
from sqlalchemy.pool import PoolProxiedConnection

from ..storage.records import Written
from .connection import WatchedConnection
from .held import Hold
from .pin import DeferredListeners
from .real import commit_with_record
from .sessions import Sessions
from .watch import Watch
from .written import merged


class Enclosure:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._is_likely = True

    def find(self) -> sa.Connection | None:
        """Looking takes a session, so an app that is not under test is asked only until a no."""
        if not has_app_context() or not (self._is_likely or current_app.testing):
            return None
        connection = _enclosing_connection(self._sessions.current())
        self._is_likely = connection is not None
        return connection


def _enclosing_connection(session: Session) -> sa.Connection | None:
    """The connection that the session is bound to, if someone else has begun its transaction."""
    bind: Any = None
    with suppress(Exception):  # A session that routes may be unable to choose without a query.
        bind = session.get_bind()
    if isinstance(bind, sa.Engine) and "connect" in vars(bind):
        bind = bind.connect()  # Flask-SQLAlchemy-Lite has it hand out the test's one connection.
    return bind if isinstance(bind, sa.Connection) and bind.in_transaction() else None


def new_hold(watch: Watch, on_commit: Callable[[Session], None], *, is_strict: bool) -> Hold:
    if connection := watch.enclosing():
        return _SavepointHold(watch, on_commit, connection)
    return Hold(watch, on_commit, is_strict=is_strict)


class _SavepointHold(Hold):
    """The test already holds every commit, so one savepoint is enough to undo them."""

    def __init__(
        self, watch: Watch, on_commit: Callable[[Session], None], connection: sa.Connection
    ) -> None:
        super().__init__(watch, on_commit, is_strict=False)
        self._connection = connection
        self._session = watch.sessions.current()
        self._session.commit()  # A savepoint of its own would take ours along when released.
        self._open()

    def _open(self) -> None:
        self._held: Written | None = None
        self._savepoint = self._connection.begin_nested()
        self._listeners = DeferredListeners(self._session, self._hear_commit)

    def _hear_commit(self, session: Session) -> None:
        self._watch.session_committed(session)
        self._on_commit(session)

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def takes_commit(self, connection: WatchedConnection, pooled: PoolProxiedConnection) -> bool:
        if pooled is not self._connection.connection:
            return False
        if connection.has_written():
            self._held = merged(self._held, connection.evidence.written)
        connection.begin_afresh()
        return True

    def takes_rollback(self, connection: WatchedConnection, pooled: PoolProxiedConnection) -> bool:
        return False

    def commit(self) -> None:
        self._session.rollback()
        pooled = self._connection.connection
        watched = self._watch.connection(self._watch.site, pooled)
        commit_with_record(watched, pooled, merged(self._held), lambda: None)
        self.close()
        self._open()

    def undo(self) -> None:
        self._session.rollback()
        self._session.expire_all()
        self._savepoint.rollback()
        self._listeners.restore(is_committed=False)
        self._open()

    def close(self) -> None:
        self._listeners.restore(is_committed=True)
        # With the session's own savepoint open inside it, it is left to the test's rollback.
        if self._connection.get_nested_transaction() is self._savepoint:
            self._savepoint.commit()
