"""Describes SQLite."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite
from sqlalchemy.pool import PoolProxiedConnection, QueuePool

from .. import failures
from ..failures import Failure
from .base import Detector, Dialect, changes_in, clock

#: We wait in a loop of our own, which notices when a duplicate has taken the key.
_WAIT_BRIEFLY = "PRAGMA busy_timeout = 50"


class SQLite(Dialect):
    """Describes SQLite, which runs in the process and lets one connection write at a time."""

    now = clock("CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)")
    single_writer = savepoint_begins_transaction = failed_commit_stays_open = True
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

    @contextmanager
    def write_lock(self, raw: Any) -> Iterator[None]:
        """Hold the write lock for the block, and roll back what that does not commit."""
        self.begin(raw)
        try:
            yield
        finally:
            if raw.in_transaction:
                raw.execute("ROLLBACK")

    def is_locked(self, pooled: PoolProxiedConnection) -> bool:
        """Tell at once, on one of our own connections, whether another holds the write lock."""
        raw: Any = pooled.dbapi_connection
        raw.execute("PRAGMA busy_timeout = 0")
        try:
            return not (self.try_to_send(raw, "BEGIN IMMEDIATE") and raw.execute("ROLLBACK"))
        finally:
            raw.execute(_WAIT_BRIEFLY)

    def try_to_send(self, raw: Any, sql: str) -> bool:
        """Run a statement, and return false if another connection's lock is in its way."""
        try:
            return bool(raw.execute(sql))
        except Exception as error:
            if self.failure(error) is not Failure.CONTENTION:
                raise
            return False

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
