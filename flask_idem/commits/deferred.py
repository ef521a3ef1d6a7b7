"""Commits the tasks that a session has deferred, if it has nothing else to commit."""

from sqlalchemy.orm import Session

from .sessions import AWAITING_COMMIT, WRITTEN_DATABASES, has_unflushed_changes


def commit_lone_tasks(session: Session | None) -> None:
    """Commit the session if tasks are all that it has uncommitted."""
    if session is None or not vars(session).get(AWAITING_COMMIT):
        return
    has_other_writes = vars(session).get(WRITTEN_DATABASES) or has_unflushed_changes(session)
    if session.is_active and not (has_other_writes or session.in_nested_transaction()):
        session.commit()
