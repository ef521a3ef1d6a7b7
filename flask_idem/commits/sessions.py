"""Finds the app's sessions, and tells what they have yet to commit."""

from copy import deepcopy
from typing import Any

import sqlalchemy as sa
from flask import g, has_app_context
from sqlalchemy.orm import Session, SessionTransaction, scoped_session
from sqlalchemy.pool import PoolProxiedConnection

# What we know of a session is kept in its ``vars``, since its ``info`` is the app's.
#: The set of databases, each by its dialect, to which a session's transaction has sent a write.
#: It is in the session's ``vars``, and in that of each connection that the transaction takes.
WRITTEN_DATABASES = "flask_idem.written_databases"
#: In a session's ``vars``, the tasks and the operator's decisions that it has yet to commit.
AWAITING_COMMIT = "flask_idem.deferred_tasks"

Changes = dict[object, object]


def current_context_id() -> int:
    """Return an id for the app context, or 0 if there is none. Each has a session of its own."""
    return id(g._get_current_object()) if has_app_context() else 0


class Sessions:
    """Finds the current context's session, on a ``db`` whose ``session`` a test may replace."""

    def __init__(self, db: Any) -> None:
        self._db = db

    def current(self) -> Session:
        session = self._db.session
        return session if isinstance(session, Session) else session()

    def existing(self) -> Session | None:
        """Return the session if it exists. A replay needs none, so none is created."""
        session = self._db.session
        if isinstance(session, scoped_session) and not session.registry.has():
            return None
        return session if isinstance(session, Session) else session()

    def existing_or_spare(self) -> Session:
        """Return the session, or else one like it. The app may yet make its own, with options."""
        return self.existing() or self._db.session.session_factory()

    def in_transaction(self) -> Session | None:
        """Return the session if it exists and has begun a transaction."""
        session = self.existing()
        return session if session is not None and session.in_transaction() else None


class RequestSession:
    """Finds the session of the context in which this was made, even after ``remove()``.

    Its connection to the main database is the request's *main connection*.
    """

    connection: sa.Connection | None = None
    pooled: PoolProxiedConnection | None = None
    _known: Session | None = None

    def __init__(self, sessions: Sessions) -> None:
        self.context_id = current_context_id()
        self.sessions = sessions
        self.get = sessions.current

    def is_this(self, session: Session) -> bool:
        """Tell whether ``session`` is the request's session."""
        if session is not self._known:
            if self.context_id != current_context_id() or session is not self.sessions.existing():
                return False
            self._known = session
        return True


def innermost(session: Session) -> SessionTransaction | None:
    """Return the session's innermost savepoint, or else its transaction."""
    return session.get_nested_transaction() or session.get_transaction()


def unflushed_changes(session: Session) -> Changes:
    """List what the session has yet to flush, in a form that later changes do not alter."""
    changes: Changes = {}
    if session.in_transaction():
        for instance in (*session.new, *session.dirty):
            state = sa.inspect(instance)
            histories = ((attribute.key, attribute.history) for attribute in state.attrs)
            edits = {
                name: ([*map(_Value, history.added)], len(history.deleted))
                for name, history in histories
                if history.has_changes()
            }
            if state.pending or edits:
                changes[state] = edits
        changes.update((sa.inspect(instance), None) for instance in session.deleted)
    return changes


class _Value:
    """A pending value. If it cannot be copied and compared, it counts as changed."""

    def __init__(self, value: object) -> None:
        # A related object or a SQL expression is kept as it is. Anything else may change in place.
        self._is_copy = sa.inspect(value, raiseerr=False) is None
        try:
            self._value = deepcopy(value) if self._is_copy else value
        except Exception:
            self._value = object()

    def __eq__(self, other: Any) -> bool:
        if not (self._is_copy and other._is_copy):
            return self._value is other._value
        try:
            return bool(self._value == other._value)
        except Exception:
            return False


def has_unflushed_changes(session: Session) -> bool:
    return session.in_transaction() and bool(
        session.new or session.deleted or any(map(session.is_modified, session.dirty))
    )


def has_uncommitted_changes(session: Session) -> bool:
    """Tell whether the session is known to have changes, without a watch or a round trip."""
    info = vars(session)
    has_sent = info.get(WRITTEN_DATABASES) or info.get(AWAITING_COMMIT)
    return bool(has_sent) or has_unflushed_changes(session)


def commit_lone_tasks(session: Session | None) -> None:
    """Commit the session if tasks are all that it has uncommitted."""
    if session is None or not vars(session).get(AWAITING_COMMIT):
        return
    has_other_writes = vars(session).get(WRITTEN_DATABASES) or has_unflushed_changes(session)
    if session.is_active and not (has_other_writes or session.in_nested_transaction()):
        session.commit()
