"""Tells what a session has yet to commit, with no watch and in any code of the process.

Each connection counts its writes. A session notes the count when it takes the connection, and has
written if the count has changed since. So two sessions on one connection see each other's writes,
and a connection that outlives a commit, as in a test, misleads neither.

All this is kept in the ``vars`` of sessions and connections, since their ``info`` is the app's.
"""

from copy import deepcopy
from itertools import count
from typing import Any
from weakref import ref

import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction

from .threads import owning_thread

#: A connection's counts: of its writes, its queries that call a function and its failed statements.
WRITES, CALLS, FAILURES = "flask_idem.writes", "flask_idem.calls", "flask_idem.failures"
#: The counts of each connection that a session's transaction has taken, as they stood then.
_TAKEN = "flask_idem.connections"
#: The tasks, domain keys and operator's decisions that a session has yet to commit.
AWAITING_COMMIT = "flask_idem.awaiting_commit"

Changes = dict[object, object]

#: Gives the order in which transactions began and callbacks were added.
serial_numbers = count()
#: The thread and the serial number of each session's open transaction.
#: The weak containers of the standard library would cost every request several times as much.
_open_sessions: dict[ref[Session], tuple[object, int]] = {}


def note_transaction(session: Session) -> None:
    _open_sessions[ref(session, _open_sessions.pop)] = owning_thread(), next(serial_numbers)


def note_connection(session: Session, connection: sa.Connection) -> None:
    count = vars(connection).get
    counts = {WRITES: count(WRITES, 0), CALLS: count(CALLS, 0)}
    vars(session).setdefault(_TAKEN, {}).setdefault(connection, counts)


def forget_transaction(session: Session) -> None:
    vars(session).pop(_TAKEN, None)
    _open_sessions.pop(ref(session), None)


def count_of(connection: sa.Connection, kind: str) -> int:
    return vars(connection).get(kind, 0)  # type: ignore[no-any-return]


def add_one(connection: sa.Connection, kind: str) -> None:
    counts = vars(connection)
    counts[kind] = counts.get(kind, 0) + 1


def connections_of(session: Session) -> dict[sa.Connection, dict[str, int]]:
    return vars(session).get(_TAKEN) or {}


def connections_with(session: Session, kind: str) -> list[sa.Connection]:
    """List the session's connections whose count of this kind has grown since it took them."""
    taken = connections_of(session).items()
    return [each for each, counts in taken if count_of(each, kind) != counts[kind]]


def other_open_sessions(own: Session | None, since: int = -1) -> list[Session]:
    """List this thread's other sessions with a transaction that began after number ``since``."""
    thread = owning_thread()
    return [
        session
        for held, (its_thread, number) in _open_sessions.copy().items()
        if its_thread == thread and number > since
        if (session := held()) is not None and session is not own
    ]


def innermost(session: Session) -> SessionTransaction | None:
    """Return the session's innermost savepoint, or else its transaction."""
    return session.get_nested_transaction() or session.get_transaction()


def is_within(inner: SessionTransaction | None, outer: SessionTransaction | None) -> bool:
    while inner is not None and inner is not outer:
        inner = inner.parent
    return inner is outer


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
    if session._is_clean():  # Its public sets are each built anew.
        return False
    return session.in_transaction() and bool(
        session.new or session.deleted or any(map(session.is_modified, session.dirty))
    )


def awaits_commit(session: Session) -> bool:
    """Tell whether the session has a task, a domain key or a decision of ours to commit."""
    return bool(vars(session).get(AWAITING_COMMIT))


def has_uncommitted_changes(session: Session) -> bool:
    """Tell whether the session is known to have changes, without a round trip."""
    has_sent = connections_with(session, WRITES) or awaits_commit(session)
    return bool(has_sent) or has_unflushed_changes(session)


def commit_lone_tasks(session: Session | None) -> None:
    """Commit the session if tasks are all that it has uncommitted."""
    if session is None or not awaits_commit(session):
        return
    has_other_writes = connections_with(session, WRITES) or has_unflushed_changes(session)
    if session.is_active and not (has_other_writes or session.in_nested_transaction()):
        session.commit()
