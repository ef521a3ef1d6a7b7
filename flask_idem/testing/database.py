"""The app's database, as a test sees it."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext

import sqlalchemy as sa
from flask import Flask
from sqlalchemy.orm import Session

from ..commits.sessions import has_uncommitted_changes
from ..jobs.worker import Ending
from ..lifecycle.runtime import runtime_of
from ..tasks.outbox import outbox_of
from .send import has_own_context


def expire_keys(app: Flask) -> int:
    """End every retention and lease now, and return how many records expired.

    What never expires stays: domain keys, recovery cases, and outcomes that are kept for ever.
    """
    commit_fixtures(app)  # The test's open transaction could hold SQLite's one lock.
    with _session_of(app):  # In a context, the store can find a transaction that encloses the test.
        return runtime_of(app).store.inventory.expire_all()


def run_tasks(app: Flask) -> int:
    """Run every waiting task now, in this thread, and return how many finished.

    That takes in tasks that are backing off, and those that a view has left half done.
    """
    commit_fixtures(app)
    if (queue := runtime_of(app).store.tasks) is None:
        return 0
    with _session_of(app):
        queue.make_all_due()
        endings = outbox_of(app).worker().drain_all()
    return endings[Ending.DONE] + endings[Ending.DISMISSED]


def commit_fixtures(app: Flask) -> None:
    with _session_of(app) as session:
        session.commit()


def is_enclosed(app: Flask) -> bool:
    """Whether the test runs inside a transaction that it will roll back."""
    with _session_of(app):
        return runtime_of(app).enclosing() is not None


def read_tables(app: Flask, ignored: Collection[str]) -> dict[str, Counter[str]]:
    """Through the app's session, which alone sees into a transaction that wraps the test."""
    runtime = runtime_of(app)
    ours = runtime.store.database.tables
    metadatas = {ours.records.metadata, *getattr(runtime.db, "metadatas", {}).values()}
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
    with nullcontext() if has_own_context(app) else app.app_context():
        yield runtime_of(app).sessions.current()
