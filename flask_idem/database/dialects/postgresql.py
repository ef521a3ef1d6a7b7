"""Describes PostgreSQL."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from .. import failures
from .base import Detector, Dialect, changes_in, clock

_TRIAL = "SAVEPOINT flask_idem_trial"


class PostgreSQL(Dialect):
    """Describes PostgreSQL, where transaction ids, locks and row counters reveal a write."""

    # now() stands still in a transaction, and clock_timestamp() cannot use an index.
    now = clock("(date_part('epoch', statement_timestamp()) * 1000)::bigint")
    # Local to the statement: behind PgBouncer, a plain SET would reach other people's commits.
    skip_flush = sa.literal_column("set_config('synchronous_commit', 'off', true)")
    _failures = failures.POSTGRESQL
    _oldest_versions: ClassVar = {"PostgreSQL": (10,)}  # For txid_current_if_assigned().
    try_lock = sa.select(
        sa.func.pg_try_advisory_xact_lock(sa.bindparam("lock", None, sa.BigInteger))
    )
    # A write takes a transaction id. So does a row lock, which locks no table for writing.
    # A write to a foreign table takes none here, and shows only by its lock on that table.
    _LOCKS = (
        "FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'"
        " AND mode <> 'AccessShareLock'"
    )
    _HAS_FOREIGN_WRITES = (
        "CASE WHEN EXISTS (SELECT FROM pg_foreign_table) THEN EXISTS (SELECT"
        f" {_LOCKS} AND mode <> 'RowShareLock'"
        " AND relation IN (SELECT ftrelid FROM pg_foreign_table)) ELSE false END"
    )
    _HAS_WRITTEN = (
        f"SELECT CASE WHEN txid_current_if_assigned() IS NULL THEN {_HAS_FOREIGN_WRITES}"
        " ELSE {} END"
    )
    _IS_MORE_THAN_A_ROW_LOCK = (
        f"(SELECT max(mode) IS DISTINCT FROM 'RowShareLock' OR min(mode) <> max(mode) {_LOCKS})"
    )
    _ROWS_WRITTEN = (
        "SELECT CASE WHEN current_setting('track_counts')::bool"
        " THEN sum(n_tup_ins + n_tup_upd + n_tup_del) ELSE random() END"
        f", {_HAS_FOREIGN_WRITES} FROM pg_stat_xact_all_tables"
    )
    # With no transaction to ask, all that shows is whether anybody at all has written.
    _LAST_WRITER = (
        "SELECT CASE WHEN current_setting('transaction_read_only')::bool THEN 0"
        " ELSE txid_snapshot_xmax(txid_current_snapshot()) END"
    )

    def tune(self, raw: Any, lock_seconds: float) -> bool:
        setting = f"set_config('lock_timeout', '{lock_seconds * 1000:.0f}', false)"
        # Behind a pooler the session is not ours to change.
        is_ours = f"pg_backend_pid() = {self.driver.session_id(raw)}"
        return bool(self.send(raw, f"SELECT {setting} WHERE {is_ours}"))

    def survey(self, raw: Any, table: str) -> tuple[str | None, bool]:
        schema = (
            "SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace"
            f" WHERE pg_class.oid = to_regclass('{table}')"
        )
        ((name, session_id),) = self.send(raw, f"SELECT ({schema}), pg_backend_pid()")
        return name, session_id != self.driver.session_id(raw)

    def detector(self, raw: Any, has_other_writes: bool) -> Detector:
        if self.commits_at_once(raw, "SELECT"):
            return changes_in(lambda: self.send(raw, self._LAST_WRITER))
        if has_other_writes:
            before = self._ask(raw, self._ROWS_WRITTEN)
            is_clear = before[0] is not None and before[1] is False
            return lambda _: not is_clear or self._ask(raw, self._ROWS_WRITTEN) != before
        return partial(self._has_written, raw)

    def _has_written(self, raw: Any, only_read_rows: bool) -> bool:
        # A function can write with no lock on a table, so beside one a row lock explains nothing.
        query = self._HAS_WRITTEN.format(
            self._IS_MORE_THAN_A_ROW_LOCK if only_read_rows else "true"
        )
        return self.driver.in_transaction(raw) and self._ask(raw, query)[0] is not False

    def _ask(self, raw: Any, query: str) -> tuple[Any, ...]:
        """Run a query so that its failure does not abort the app's transaction.

        A role may be unable to read these catalogs, and a server that only speaks the protocol may
        lack them. A trial under a savepoint shows that, and shares the query's round trip.
        """
        trial = f"{_TRIAL}; {query} LIMIT 0; RELEASE {_TRIAL}"
        try:
            return tuple(self.send(raw, f"{trial}; {query}")[0])
        except Exception:
            if self.driver.has_failed(raw):
                self.send(raw, f"ROLLBACK TO {_TRIAL}; RELEASE {_TRIAL}")
            raise

    def among(self, column: sa.Column[bytes], ids: Sequence[bytes]) -> sa.ColumnElement[bool]:
        # One constant. Hundreds of parameters take longer to send than their rows take to delete,
        # and a text parameter would be cast anew for each row, under a plan that may be stale.
        array = "{" + ",".join(rf"\\x{id_.hex()}" for id_ in ids) + "}"
        constant = sa.literal(array, literal_execute=True)
        return column == sa.any_(sa.cast(constant, postgresql.ARRAY(sa.LargeBinary)))

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return postgresql.insert(table).on_conflict_do_nothing()

    def replace(
        self, table: sa.Table, row: dict[str, Any], as_seen: sa.ColumnElement[bool]
    ) -> sa.Update | sa.Insert:
        # At SERIALIZABLE an UPDATE counts as reading what it scans, so other keys would conflict.
        insert = postgresql.insert(table).values(row).inline()
        changes = {name: insert.excluded[name] for name in row if name != "id"}
        return insert.on_conflict_do_update(index_elements=["id"], set_=changes, where=as_seen)

    def replace_present(
        self, table: sa.Table, row: dict[str, Any], as_seen: sa.ColumnElement[bool]
    ) -> sa.Update | sa.Insert:
        # The status is set by the insert alone, and so shows which of the two has happened.
        insert = postgresql.insert(table).values(row | {"status": sa.literal_column("1")}).inline()
        changes = {name: insert.excluded[name] for name in row if name not in ("id", "status")}
        upsert = insert.on_conflict_do_update(index_elements=["id"], set_=changes, where=as_seen)
        return upsert.returning(table.c.status)

    def aborts_transaction(self, error: BaseException) -> bool:
        return bool(self.driver.code(error))

    def proves_rollback(self, error: BaseException) -> bool:
        # A deferred constraint or trigger raises a data, integrity, access or PL/pgSQL error.
        is_rejected = str(self.driver.code(error)).startswith(("22", "23", "42", "P0"))
        return is_rejected or super().proves_rollback(error)
