"""Sees to it that a task, a domain key or an operator's decision commits with the app's session.

Each is written in the app's transaction, and whoever asked for it has been told of no error. So a
commit that would not carry it does not happen, and only a rollback may drop it quietly.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa
from flask import current_app, has_app_context
from sqlalchemy.orm import Session, SessionTransaction

from ..database.dialects import dialect_of
from ..errors import UsageError
from ..signals import log
from .changes import (
    AWAITING_COMMIT,
    FAILURES,
    WRITES,
    connections_with,
    count_of,
    has_unflushed_changes,
    innermost,
    is_within,
)

#: In a session's ``vars``, from the start of its commit. Listeners may still write and defer then.
_IS_COMMITTING = "flask_idem.is_committing"
#: In a session's ``vars``, the innermost savepoint at the last ``before_commit`` event.
_ANNOUNCED = "flask_idem.announced"

_OTHER_BIND = (
    "{} is deferred in a transaction that writes only to another bind or connection, so the two"
    " could not commit together. Defer it after a flushed write to the main database, or in a"
    " transaction of its own. The main database is the one that has flask_idem's tables."
)
_LOST = (
    "{} was lost when a statement failed and the database rolled the transaction back. Let database"
    " errors propagate, or run a statement that may fail under begin_nested()."
)
_DROPPED_TASK = (
    "{} was deferred in a transaction that ended with no commit, so it will not run. Commit the"
    " session after defer(), or roll it back if dropping the task is meant."
)
_DROPPED = (
    "{} joined a transaction that ended with no commit, so it has not taken effect. Commit the"
    " session afterwards, or roll it back if that is meant."
)


class _Pending(NamedTuple):
    """A write that is waiting for the session to commit."""

    what: str
    #: The transaction or savepoint in which it was written.
    transaction: SessionTransaction | None
    connection: sa.Connection
    failures: int
    #: A savepoint around it of which the session knows nothing.
    savepoint: sa.NestedTransaction | None
    #: For a task, tells whether its row is still there.
    find_task: Callable[[], object] | None

    @property
    def has_met_a_failure(self) -> bool:
        return (
            count_of(self.connection, FAILURES) != self.failures and not self.connection.invalidated
        )


def expect_commit(
    session: Session,
    connection: sa.Connection,
    what: str,
    find_task: Callable[[], object] | None = None,
) -> None:
    """Note that ``what`` has been written on one of the session's connections."""
    savepoint = None if session.in_nested_transaction() else connection.get_nested_transaction()
    failures = count_of(connection, FAILURES)
    pending = _Pending(what, innermost(session), connection, failures, savepoint, find_task)
    vars(session).setdefault(AWAITING_COMMIT, []).append(pending)
    check_commit(session, [pending])


def announce_commit(session: Session) -> None:
    """Check a commit that is starting, unless it only releases a savepoint."""
    savepoint, notes = session.get_nested_transaction(), vars(session)
    # A transaction that commits over an open savepoint is announced, and then the savepoint is.
    if savepoint is None or notes.get(_ANNOUNCED) is savepoint:
        notes[_IS_COMMITTING] = True
        if AWAITING_COMMIT in notes:
            check_commit(session)
    else:
        notes[_ANNOUNCED] = savepoint


def check_commit(session: Session, pending: list[_Pending] | None = None) -> None:
    """Once a committing session has flushed all, raise if the commit would lose or part a write.

    We do not flush for it, since the app's own listeners may want to see what is unflushed.
    """
    pending = pending or vars(session).get(AWAITING_COMMIT)
    if not (pending and _IS_COMMITTING in vars(session)):
        return
    written = connections_with(session, WRITES)
    parted = [each for each in pending if each.find_task and each.connection not in written]
    suspects = [each for each in pending if each.has_met_a_failure]
    if not ((written and parted) or suspects) or has_unflushed_changes(session):
        return
    if written and parted:
        raise UsageError(_OTHER_BIND.format(parted[0].what))
    if _is_lost(lost := next((each for each in suspects if each.find_task), suspects[0])):
        raise UsageError(_LOST.format(lost.what))


def is_aborted(connection: sa.Connection) -> bool:
    """Tell whether PostgreSQL would answer a COMMIT with a rollback, and with no error."""
    driver = dialect_of(connection.engine).driver
    return not connection.invalidated and driver.has_failed(connection.connection.dbapi_connection)


def _is_lost(pending: _Pending) -> bool:
    if is_aborted(pending.connection):
        return True
    is_explained = pending.savepoint is not None and not pending.savepoint.is_active
    return pending.find_task is not None and not (is_explained or pending.find_task())


def forget_committed(session: Session) -> None:
    if AWAITING_COMMIT in vars(session) and not session.in_nested_transaction():
        del vars(session)[AWAITING_COMMIT]


def take_pending(session: Session) -> list[_Pending]:
    """Forget a transaction that has ended, and return what it has left uncommitted."""
    notes = vars(session)
    notes.pop(_ANNOUNCED, None)
    pending: list[_Pending] = notes.pop(AWAITING_COMMIT, [])
    # A commit that has met a failure has raised already.
    if notes.pop(_IS_COMMITTING, False) and pending:
        return [each for each in pending if count_of(each.connection, FAILURES) == each.failures]
    return pending


def forget_rolled_back(session: Session) -> None:
    """Forget what was written in the innermost transaction or savepoint, which is rolling back."""
    pending = vars(session).get(AWAITING_COMMIT)
    while pending and is_within(pending[-1].transaction, innermost(session)):
        pending.pop()


def report_dropped(dropped: list[_Pending]) -> None:
    """Report what a transaction has left uncommitted."""
    texts = ((_DROPPED_TASK if each.find_task else _DROPPED).format(each.what) for each in dropped)
    messages = list(dict.fromkeys(texts))
    for message in messages:
        log.error("%s", message)
    is_strict = has_app_context() and (current_app.testing or current_app.debug)
    # An exception that is on its way up may be the cause, and must not be hidden.
    if is_strict and sys.exception() is None:
        raise UsageError(messages[0])
