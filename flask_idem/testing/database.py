"""Defines the test helpers that read and change the app's database, and what it shares."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import sqlalchemy as sa
from flask import Flask, current_app, g, has_app_context
from sqlalchemy.orm import Session

from ..commits.changes import has_uncommitted_changes, unflushed_changes
from ..jobs.worker import Ending
from ..lifecycle.runtime import EXTENSION, runtime_of
from ..tasks.outbox import outbox_of


def expire_keys(app: Flask) -> int:
    """Expire every key and lease now, and return how many records expired.

    What never expires stays: domain keys, recovery cases, and outcomes that are kept for ever. The
    test's session is committed first.

    :param app: The app whose keys are to expire.
    """
    commit_fixtures(app)  # The test's open transaction could hold SQLite's one lock.
    with _session_of(app):  # The store needs an app context to find the test's own transaction.
        return runtime_of(app).store.inventory.expire_all()


def run_tasks(app: Flask) -> int:
    """Run every waiting task now, in this thread, and return how many finished.

    This includes tasks that are waiting to be retried, and those that a view has left half done.
    The test's session is committed first.

    :param app: The app whose tasks are to run.
    """
    commit_fixtures(app)
    if (queue := runtime_of(app).store.tasks) is None:
        return 0
    with _session_of(app):
        queue.make_all_due()
        endings = outbox_of(app).worker().drain_all()
    return endings[Ending.DONE] + endings[Ending.DISMISSED]


def commit_fixtures(app: Flask) -> None:
    """Commit whatever the test has left uncommitted in the app's session."""
    with _session_of(app) as session:
        session.commit()


def is_in_test_transaction(app: Flask) -> bool:
    """Return whether the test runs inside a transaction that it will roll back."""
    with _session_of(app):
        return runtime_of(app).enclosing() is not None


def is_commit_replaced(app: Flask) -> bool:
    """Return whether the ``commit`` of this context's session is other than SQLAlchemy's own."""
    sessions, own = runtime_of(app).sessions, ("Session.commit", "scoped_session.commit")
    holders = (session, sessions.handle) if (session := sessions.existing()) else ()
    return any(getattr(each.commit, "__qualname__", None) not in own for each in holders)


def read_tables(app: Flask, ignored: Collection[str]) -> dict[str, Counter[str]]:
    """Read the rows that the test can see in the app's tables, but for ours and ``ignored`` ones.

    This shows what no statement of the request's does: the writes of threads, raw cursors and
    triggers. It uses the app's session, since no other can see into a test's own transaction.
    """
    runtime = runtime_of(app)
    ours = runtime.store.database.tables
    metadatas = {ours.records.metadata, *getattr(runtime.sessions.db, "metadatas", {}).values()}
    tables = {table for metadata in metadatas for table in metadata.tables.values()} - {*ours}
    contents = {table.name: Counter[str]() for table in tables if table.name not in ignored}
    with _session_of(app) as session:
        if has_uncommitted_changes(session):
            session.rollback()  # A request that shares the test's context has had no teardown.
        for table in (table for table in tables if table.name in contents):
            # With no tenant chosen, the table may be missing or its policy may raise.
            with suppress(sa.exc.DBAPIError), session.begin_nested():
                rows = session.execute(sa.select(table), bind_arguments={"clause": table})
                contents[table.name].update(repr(tuple(row)) for row in rows)
        session.commit()
    return contents


def stand_in_for_teardown(app: Flask) -> Callable[[], None]:
    """Return a function that drops what a request has left in a session shared with the test.

    Where a rollback might also take the test's own rows, it drops only the unflushed changes.
    """
    if not (_is_pushed(app) and EXTENSION in app.extensions):
        return lambda: None
    find_session = runtime_of(app).sessions.in_transaction
    has_fixtures = (session := find_session()) and has_uncommitted_changes(session)
    earlier = unflushed_changes(session) if session else {}

    def drop_changes() -> None:
        if (session := find_session()) is None:
            return
        has_savepoint = session.join_transaction_mode == "create_savepoint"
        is_enclosed = is_in_test_transaction(app) and not has_savepoint
        is_safe = not (has_fixtures or is_enclosed or is_commit_replaced(app))
        if not session.is_active or (is_safe and has_uncommitted_changes(session)):
            session.rollback()
        for each in (*session.new, *session.dirty, *session.deleted):
            if each in session and sa.inspect(each) not in earlier:
                session.add(each)  # This takes back a delete.
                (session.expunge if each in session.new else session.expire)(each)

    return drop_changes


def shared_globals(app: Flask) -> dict[str, Any]:
    """Return the live contents of the ``g`` that the test shares with its requests, if any."""
    return vars(g._get_current_object()) if _is_pushed(app) else {}


def _is_pushed(app: Flask) -> bool:
    """Return whether the test has pushed this app's context, as pytest-flask does for each test."""
    return has_app_context() and current_app.extensions is app.extensions


@contextmanager
def _session_of(app: Flask) -> Iterator[Session]:
    """Yield the app's session, in the test's app context or else in a temporary one."""
    with nullcontext() if _is_pushed(app) else app.app_context():
        yield runtime_of(app).sessions.current()
