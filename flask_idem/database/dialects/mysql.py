"""Describes MySQL and MariaDB."""

from typing import Any, ClassVar

import sqlalchemy as sa

from .. import failures
from .base import Detector, Dialect, changes_in, clock


class MySQL(Dialect):
    """Describes MySQL and MariaDB, where DDL commits and detecting a write takes round trips."""

    # UNIX_TIMESTAMP(NOW()) is ambiguous for the hour in which the clocks go back.
    now = clock("(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)")
    # Escaping can double a payload on its way to the server.
    payload_limit = sa.text("SELECT @@max_allowed_packet DIV 2 - 4096")
    _failures = failures.MYSQL
    _oldest_versions: ClassVar = {"MySQL": (8, 0, 1), "MariaDB": (10, 6)}  # For SKIP LOCKED.
    _TABLES_WITHOUT_TRANSACTIONS = (
        "SELECT table_name FROM information_schema.tables"
        " JOIN information_schema.engines USING (engine)"
        " WHERE table_schema = DATABASE() AND transactions = 'NO'"
    )
    _tables_without_transactions: frozenset[str] | None = None
    commits_implicitly = detection_is_costly = stale_reads = True
    _ROWS_WRITTEN = (
        "SHOW SESSION STATUS"
        " WHERE Variable_name IN ('Handler_write', 'Handler_update', 'Handler_delete')"
    )
    _INCOMPLETE_ROLLBACK = 1196
    # These are the errors of contention, except NOWAIT's, and that of a savepoint lost to it.
    _ABORTS = frozenset({1020, 1205, 1213, 3101, 1305})

    def _name_and_version(self, connected: Any) -> tuple[str, tuple[Any, ...] | None]:
        return "MariaDB" if connected.is_mariadb else "MySQL", connected.server_version_info

    def tune(self, raw: Any, lock_seconds: float) -> bool:
        # At REPEATABLE READ, gap locks make even different keys deadlock, and we have to try again.
        # But that is the only level at which InnoDB can write to a binary log of statements.
        logs = dict(self.send(raw, "SHOW VARIABLES LIKE 'binlog_format'"))
        level = "REPEATABLE READ" if "STATEMENT" in logs.values() else "READ COMMITTED"
        self.send(raw, f"SET SESSION TRANSACTION ISOLATION LEVEL {level}")
        wait = max(int(lock_seconds), 1)
        self.send(raw, f"SET SESSION lock_wait_timeout = {wait}, innodb_lock_wait_timeout = {wait}")
        # A pooler makes up the id that it sends on connecting.
        return bool(self.send(raw, f"SELECT 1 FROM DUAL WHERE CONNECTION_ID() = {raw.thread_id()}"))

    def survey(self, raw: Any, table: str) -> tuple[str | None, bool]:
        return self.send(raw, "SELECT DATABASE()")[0][0], False

    def detector(self, raw: Any, has_other_writes: bool) -> Detector:
        return changes_in(lambda: self.send(raw, self._ROWS_WRITTEN), rows=3)

    def tables_without_transactions(self, raw: Any) -> frozenset[str]:
        if self._tables_without_transactions is None:
            rows = self.send(raw, self._TABLES_WITHOUT_TRANSACTIONS)
            self._tables_without_transactions = frozenset(row[0] for row in rows)
        return self._tables_without_transactions

    def rollback_left_writes(self, raw: Any) -> bool:
        return any(
            code == self._INCOMPLETE_ROLLBACK for _, code, _ in self.send(raw, "SHOW WARNINGS")
        )

    def constant_id(self, id_: bytes) -> sa.ColumnElement[bytes]:
        # mysqlclient sends bytes as text, which MySQL garbles in a subquery's condition.
        return sa.literal_column(f"x'{id_.hex()}'", sa.LargeBinary)

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return sa.insert(table).prefix_with("IGNORE")

    def aborts_transaction(self, error: BaseException) -> bool:
        return self.driver.code(error) in self._ABORTS
