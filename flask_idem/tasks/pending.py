"""Reports a deferred task or an operator's decision that the app's session never commits.

Both are written in the app's transaction, and whoever asked for them has been told of no error. So
only a rollback may drop them quietly.
"""

import sys
from time import monotonic
from typing import NamedTuple

import sqlalchemy as sa
from flask import current_app, has_app_context
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.pool import PoolProxiedConnection

from ..commits.sessions import AWAITING_COMMIT, WRITTEN_DATABASES, innermost
from ..database.database import Database
from ..errors import UsageError
from ..signals import log

#: In a session's ``vars``, from just before a commit of tasks until it is real. It is the time at
#: which the first of them was deferred.
COMMITTED_SINCE = "flask_idem.tasks_committed_since"

_OTHER_BIND = (
    "Task {!r} is deferred in a transaction that writes only to another bind, so the two could not"
    " commit together. Defer it beside a write to the main database, or in a transaction of its"
    " own. Idempotency(db, metadata=...) makes another bind the main one."
)
_DROPPED_TASK = (
    "Task {!r} was deferred in a transaction that ended with no commit, or that a failed statement"
    " had aborted, so it will not run. Call db.session.commit() after defer(), or"
    " db.session.rollback() if dropping it is meant."
)
_DROPPED_DECISION = (
    "A resolve, forget or erase joined a transaction that ended with no commit, or that a failed"
    " statement had aborted, so it has not taken effect. Call db.session.commit() after it."
)


class _Pending(NamedTuple):
    """A write that is waiting for the session to commit."""

    #: The task's name, or ``None`` for an operator's decision.
    task: str | None
    #: The transaction or savepoint in which it was written.
    transaction: SessionTransaction | None
    database: Database
    pooled: PoolProxiedConnection
    written_at: float

    def is_aborted(self) -> bool:
        """Tell whether the database would answer a COMMIT with a rollback, and with no error."""
        driver = self.database.dialect.driver
        return self.pooled.is_valid and driver.has_failed(self.pooled.dbapi_connection)


def expect_commit(
    session: Session, database: Database, connection: sa.Connection, task: str | None = None
) -> None:
    """Note that ``connection`` has written a task's row, or with no ``task`` a decision."""
    pending = _Pending(task, innermost(session), database, connection.connection, monotonic())
    vars(session).setdefault(AWAITING_COMMIT, []).append(pending)


def check_commit(session: Session) -> None:
    """Raise if the coming commit would part a task from the write that it follows."""
    if not vars(session).get(AWAITING_COMMIT) or session.in_nested_transaction():
        return
    session.flush()
    pending: list[_Pending] = vars(session)[AWAITING_COMMIT]
    if pending[0].is_aborted():
        return  # They stay on the list, and are reported when the transaction ends.
    if first := next((each for each in pending if each.task is not None), None):
        written = vars(session).get(WRITTEN_DATABASES)
        if written and first.database.engine.dialect not in written:
            raise UsageError(_OTHER_BIND.format(first.task))
        vars(session).setdefault(COMMITTED_SINCE, first.written_at)
    del vars(session)[AWAITING_COMMIT]


def forget_rolled_back(session: Session) -> None:
    """Forget what was written in the innermost transaction or savepoint, which is rolling back."""
    pending = vars(session).get(AWAITING_COMMIT)
    while pending and _is_within(pending[-1].transaction, innermost(session)):
        pending.pop()


def _is_within(inner: SessionTransaction | None, outer: SessionTransaction | None) -> bool:
    while inner is not None and inner is not outer:
        inner = inner.parent
    return inner is outer


def report_dropped(session: Session) -> None:
    """Report what the session's transaction has left uncommitted, now that it has ended."""
    tasks = dict.fromkeys(each.task for each in vars(session).pop(AWAITING_COMMIT))
    messages = [_DROPPED_DECISION if task is None else _DROPPED_TASK.format(task) for task in tasks]
    for message in messages:
        log.error("%s", message)
    is_strict = has_app_context() and (current_app.testing or current_app.debug)
    # An exception that is on its way up may be the cause, and must not be hidden.
    if messages and is_strict and sys.exception() is None:
        raise UsageError(messages[0])
