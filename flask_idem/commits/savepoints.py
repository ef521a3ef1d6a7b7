"""Sets a savepoint in the app's session, even if that holds a row which cannot be flushed yet."""

from collections.abc import Callable
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.orm.collections import collection_adapter

from ..storage.tables import MainDatabase
from .main_connection import main_connection


def begin_savepoint(session: Session, database: MainDatabase) -> SessionTransaction:
    """Flush the session and set a savepoint. If the flush fails, leave that to after the savepoint.

    A hook may have added a row that the view has yet to complete, and only the database knows.
    """
    if session.new:
        database.begin(main_connection(session, database))
        repeat_changes = _changes_of(session)
        try:
            with _savepoint_without_flush(session):
                session.flush()
        except Exception:  # If the view does not mend it, its own flush will raise the same.
            with session.no_autoflush:
                for repeat in repeat_changes:
                    repeat()
    return _savepoint_without_flush(session) if session.new else session.begin_nested()


def _savepoint_without_flush(session: Session) -> SessionTransaction:
    session._flushing = True
    try:
        return session.begin_nested()
    finally:
        session._flushing = False


def _changes_of(session: Session) -> list[Callable[[], object]]:
    """Return functions that make the session's unflushed changes again, after a rollback."""
    changes: list[Callable[[], object]] = []
    for instance in session.dirty:
        for attribute in sa.inspect(instance).attrs:
            if (history := attribute.history).has_changes():
                changes.append(partial(_change, instance, attribute.key, attribute.value, history))
    deletions = (partial(session.delete, instance) for instance in session.deleted)
    return [*changes, *deletions, partial(session.add_all, list(session.new))]


def _change(instance: object, name: str, value: object, history: Any) -> None:
    if not hasattr(value, "_sa_adapter"):
        setattr(instance, name, value)
        return
    collection = collection_adapter(getattr(instance, name))
    for item in history.deleted:
        collection.remove_with_event(item)
    for item in history.added:
        collection.append_with_event(item)
