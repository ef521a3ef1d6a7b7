"""Supports tests that run inside one transaction and roll it back, so that no commit is real.

There our statements go on the test's connection, and the session's commit stands for a real one.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from flask import Config, has_app_context
from sqlalchemy.orm import Session
from sqlalchemy.pool import PoolProxiedConnection

from .connection import TrackedConnection, merged
from .fatal import FatalError
from .hold import Hold, RealCommit
from .pin import DeferredListeners
from .sessions import RequestSession, Sessions


class Enclosure:
    """Finds the connection of a test's enclosing transaction.

    ``table`` is one of our tables if they are on a named bind, and selects that bind.
    """

    def __init__(self, config: Config, sessions: Sessions, table: sa.Table | None) -> None:
        self._config = config
        self._sessions = sessions
        self._bind_arguments: dict[str, Any] = {} if table is None else {"clause": table}
        self._is_likely = True

    def find(self) -> sa.Connection | None:
        """Return the session's bind if it is a connection whose transaction someone else began."""
        # Looking creates a session, so without TESTING we stop once we have found nothing.
        if not has_app_context() or not (self._is_likely or self._config["TESTING"]):
            return None
        bind: Any = None
        with suppress(Exception):  # A session that routes may be unable to choose without a query.
            bind = self._sessions.existing_or_spare().get_bind(**self._bind_arguments)
        if isinstance(bind, sa.Engine) and "connect" in vars(bind):
            bind = bind.connect()  # Flask-SQLAlchemy-Lite has it hand out the test's connection.
        self._is_likely = isinstance(bind, sa.Connection) and bind.in_transaction()
        return bind if self._is_likely else None


class EnclosedHold(Hold):
    """Holds commits inside a test's transaction, where one savepoint is enough to undo them."""

    def __init__(
        self,
        session: RequestSession,
        fatal: FatalError,
        on_commit: Callable[[Session], None],
        connection: sa.Connection,
    ) -> None:
        super().__init__(session, fatal, on_commit, is_strict=False)
        self._connection = connection
        self._first_session = session.get()
        self._first_session.commit()  # Releasing its savepoint later would release ours too.
        self._open()

    def _open(self) -> None:
        self._has_commits, self._written = False, {}
        self._savepoint = self._connection.begin_nested()
        self._listeners = DeferredListeners(self._first_session, self._on_commit)

    @property
    def is_holding(self) -> bool:
        return self._has_commits

    def takes_commit(self, connection: TrackedConnection, pooled: PoolProxiedConnection) -> bool:
        if pooled is not self._connection.connection:
            return False
        if connection.has_writes:
            self._has_commits = True
            self._written = merged(self._written, connection.transaction.written)
        connection.forget_writes()
        return True

    def takes_rollback(self, connection: TrackedConnection, pooled: PoolProxiedConnection) -> bool:
        return False

    def commit(self, main: TrackedConnection, real_commit: RealCommit) -> None:
        self._first_session.rollback()
        real_commit(self._written, lambda: None)
        self.close()
        self._open()

    def undo(self) -> None:
        self._first_session.rollback()
        self._first_session.expire_all()
        self._savepoint.rollback()
        self._listeners.restore(is_committed=False)
        self._open()

    def close(self) -> None:
        self._listeners.restore(is_committed=True)
        # With the session's own savepoint open inside it, it is left to the test's rollback.
        if self._connection.get_nested_transaction() is self._savepoint:
            self._savepoint.commit()
