"""Defines the test helpers that read and change the app's database."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext

import sqlalchemy as sa
from flask import Flask
from sqlalchemy.orm import Session

from ..commits.changes import has_uncommitted_changes
from ..jobs.worker import Ending
from ..lifecycle.runtime import runtime_of
from ..tasks.outbox import outbox_of
from .send import is_app_context_pushed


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


def read_tables(app: Flask, ignored: Collection[str]) -> dict[str, Counter[str]]:
    """Read every row of the app's tables, apart from ours and the ``ignored`` ones.

    This uses the app's session, because no other connection can see into a test's own transaction.
    """
    runtime = runtime_of(app)
    ours = runtime.store.database.tables
    metadatas = {ours.records.metadata, *getattr(runtime.sessions.db, "metadatas", {}).values()}
    tables = {table for metadata in metadatas for table in metadata.tables.values()} - {*ours}
    contents: dict[str, Counter[str]] = {}
    with _session_of(app) as session:
        if has_uncommitted_changes(session) or not session.is_active:
            session.rollback()  # A request that shares the test's context has had no teardown.
        for table in tables:
            if table.name not in ignored:
                rows = session.execute(sa.select(table), bind_arguments={"clause": table})
                contents.setdefault(table.name, Counter()).update(repr(tuple(r)) for r in rows)
        session.commit()
    return contents


@contextmanager
def _session_of(app: Flask) -> Iterator[Session]:
    """Yield the app's session, in the test's app context or else in a temporary one."""
    with nullcontext() if is_app_context_pushed(app) else app.app_context():
        yield runtime_of(app).sessions.current()
