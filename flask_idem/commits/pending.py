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
IS_COMMITTING = "flask_idem.is_committing"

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
    check_commit(session)


def check_commit(session: Session) -> None:
    """Once a committing session has flushed all, raise if the commit would lose or part a write.

    We do not flush for it, since the app's own listeners may want to see what is unflushed.
    """
    pending: list[_Pending] = vars(session).get(AWAITING_COMMIT, [])
    if not (pending and IS_COMMITTING in vars(session)) or has_unflushed_changes(session):
        return
    written = connections_with(session, WRITES)
    for each in pending:
        if each.find_task and written and each.connection not in written:
            raise UsageError(_OTHER_BIND.format(each.what))
    suspects = [each for each in pending if each.has_met_a_failure]
    if suspects and _is_lost(lost := next((s for s in suspects if s.find_task), suspects[0])):
        raise UsageError(_LOST.format(lost.what))


def _is_lost(pending: _Pending) -> bool:
    connection = pending.connection
    # PostgreSQL would answer the COMMIT with a rollback, and with no error.
    if dialect_of(connection.engine).driver.has_failed(connection.connection.dbapi_connection):
        return True
    is_explained = pending.savepoint is not None and not pending.savepoint.is_active
    return pending.find_task is not None and not (is_explained or pending.find_task())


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
