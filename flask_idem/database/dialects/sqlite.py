"""Describes SQLite."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite
from sqlalchemy.pool import QueuePool

from .. import failures
from ..failures import Failure
from .base import Detector, Dialect, changes_in, clock

#: We wait in a loop of our own, which notices when a duplicate has taken the key.
_WAIT_BRIEFLY = "PRAGMA busy_timeout = 50"


@contextmanager
def without_waiting(raw: Any) -> Iterator[None]:
    """Have one of our own connections fail at once where it would wait for a lock."""
    raw.execute("PRAGMA busy_timeout = 0")
    try:
        yield
    finally:
        raw.execute(_WAIT_BRIEFLY)


class SQLite(Dialect):
    """Describes SQLite, which runs in the process and lets one connection write at a time."""

    now = clock("CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)")
    single_writer = True
    is_remote = False
    _oldest_versions: ClassVar = {"SQLite": (3, 24)}  # For ON CONFLICT.
    _BEGIN_BY_THEMSELVES = frozenset({"INSERT", "UPDATE", "DELETE", "REPLACE"})

    def _name_and_version(self, connected: sa.Dialect) -> tuple[str, tuple[Any, ...] | None]:
        return "SQLite", connected.loaded_dbapi.sqlite_version_info  # This needs no connection.

    def tune(self, raw: sqlite3.Connection, lock_seconds: float) -> bool:
        self._skip_flushes(raw)
        raw.execute(_WAIT_BRIEFLY)
        return True

    @contextmanager
    def flushing(self, raw: Any) -> Iterator[None]:
        raw.execute("PRAGMA synchronous = FULL")
        try:
            yield
        finally:
            self._skip_flushes(raw)

    def _skip_flushes(self, raw: sqlite3.Connection) -> None:
        # Only in WAL mode can a commit skip the flush with no risk to the file.
        if raw.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
            raw.execute("PRAGMA synchronous = NORMAL")

    def is_in_memory(self, engine: sa.Engine) -> bool:
        return not isinstance(engine.pool, QueuePool | sa.NullPool)

    def begin(self, raw: Any) -> None:
        # Outside a transaction, releasing a savepoint would really commit.
        if not raw.in_transaction:
            raw.execute("BEGIN IMMEDIATE")

    def commits_at_once(self, raw: Any, verb: str) -> bool:
        if raw.in_transaction or verb == "SELECT":
            return False
        return self.driver.autocommits(raw) or verb not in self._BEGIN_BY_THEMSELVES

    def detector(self, raw: Any, has_other_writes: bool) -> Detector:
        return changes_in(lambda: [[raw.total_changes]])

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return sqlite.insert(table).on_conflict_do_nothing()

    def proves_rollback(self, error: BaseException) -> bool:
        return isinstance(error, sqlite3.IntegrityError) or super().proves_rollback(error)

    def failure(self, error: BaseException) -> Failure | None:
        code = self.driver.code(error) or ""
        words = str(error) if code == "SQLITE_ERROR" else code
        return next((f for start, f in failures.SQLITE.items() if words.startswith(start)), None)
