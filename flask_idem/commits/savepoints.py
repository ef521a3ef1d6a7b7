"""Sets a savepoint in the app's session, even if that holds a row which cannot be flushed yet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction, WriteOnlyCollection
from sqlalchemy.orm.collections import collection_adapter

from ..storage.tables import MainDatabase
from .main_connection import main_connection


def begin_savepoint(session: Session, database: MainDatabase) -> SessionTransaction:
    """Flush the session and set a savepoint. What cannot be flushed is left to after the savepoint.

    A hook may have added a row that the view has yet to complete, and only the database knows.
    """
    if session.new:
        database.begin(main_connection(session, database))
        changes = _changes_of(session)
        if not _can_flush(session, lambda: None):
            for change in [each for each in changes if not _can_flush(session, each)]:
                with session.no_autoflush:
                    change()
            return _savepoint_without_flush(session)
    return session.begin_nested()


def _can_flush(session: Session, change: Callable[[], object]) -> bool:
    """Make a change and flush. If the data is at fault, undo all that was unflushed."""
    try:
        with first_error(), _savepoint_without_flush(session):
            change()
            session.flush()
    except sa.exc.OperationalError:
        raise  # A deadlock, say, has undone more than the savepoint.
    except Exception:  # If the view does not mend it, its own flush will raise the same.
        return False
    return True


@contextmanager
def first_error() -> Iterator[None]:
    """Raise the error that took a savepoint with it, and not the failure to roll back to that."""
    try:
        yield
    except sa.exc.DBAPIError as error:
        cause: BaseException | None = error
        while cause and "ROLLBACK TO" in (getattr(cause, "statement", None) or "ROLLBACK TO"):
            cause = cause.__context__
        if cause is None or cause is error:
            raise
        raise cause from getattr(cause, "orig", None)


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
    return [*changes, *deletions, *(partial(session.add, instance) for instance in session.new)]


def _change(instance: object, name: str, value: object, history: Any) -> None:
    if isinstance(value, WriteOnlyCollection):
        add, remove = value.add, value.remove
    elif hasattr(value, "_sa_adapter"):
        collection = collection_adapter(getattr(instance, name))
        add, remove = collection.append_with_event, collection.remove_with_event
    else:
        setattr(instance, name, value)
        return
    for item in history.deleted:
        remove(item)
    for item in history.added:
        add(item)
