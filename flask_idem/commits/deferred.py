"""Keeps track of the tasks that a session has deferred and has yet to commit."""

from time import monotonic
from typing import NamedTuple

from sqlalchemy.orm import Session, SessionTransaction

from .sessions import DEFERRED_TASKS, WRITTEN_DATABASES, has_unflushed_changes, innermost


class Deferred(NamedTuple):
    name: str
    #: The transaction or savepoint in which its row was written.
    transaction: SessionTransaction | None
    at: float


def note_deferred(session: Session, name: str) -> None:
    deferred = Deferred(name, innermost(session), monotonic())
    session.info.setdefault(DEFERRED_TASKS, []).append(deferred)


def forget_rolled_back(session: Session) -> None:
    """Forget the tasks of the innermost transaction or savepoint, which is being rolled back."""
    undone, deferred = innermost(session), session.info.get(DEFERRED_TASKS, [])
    while deferred and _is_within(deferred[-1].transaction, undone):
        deferred.pop()


def _is_within(inner: SessionTransaction | None, outer: SessionTransaction | None) -> bool:
    while inner is not None and inner is not outer:
        inner = inner.parent
    return inner is outer


def commit_lone_tasks(session: Session | None) -> None:
    """Commit the session if tasks are all that it has uncommitted."""
    if session is None or not session.info.get(DEFERRED_TASKS):
        return
    has_other_writes = session.info.get(WRITTEN_DATABASES) or has_unflushed_changes(session)
    if session.is_active and not (has_other_writes or session.in_nested_transaction()):
        session.commit()
