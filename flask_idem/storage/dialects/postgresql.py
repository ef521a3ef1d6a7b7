"""PostgreSQL."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from .. import failures
from .base import Detector, Dialect, changes_in, clock


class PostgreSQL(Dialect):
    # now() stands still in a transaction, and clock_timestamp() cannot use an index.
    now = clock("(date_part('epoch', statement_timestamp()) * 1000)::bigint")
    # Local to the statement: behind PgBouncer, a plain SET would reach other people's commits.
    skip_flush = sa.literal_column("set_config('synchronous_commit', 'off', true)")
    _failures = failures.POSTGRESQL
    try_lock = sa.select(
        sa.func.pg_try_advisory_xact_lock(sa.bindparam("lock", None, sa.BigInteger))
    )
    commits_implicitly = False
    # A write takes a transaction id. So does a row lock, which locks no table for writing.
    _HAS_WRITTEN = (
        "SELECT CASE WHEN txid_current_if_assigned() IS NULL THEN false ELSE ("
        "SELECT max(mode) IS DISTINCT FROM 'RowShareLock' OR min(mode) <> max(mode) FROM pg_locks"
        " WHERE pid = pg_backend_pid() AND locktype = 'relation' AND mode <> 'AccessShareLock') END"
    )
    _ROWS_WRITTEN = (
        "SELECT CASE WHEN current_setting('track_counts')::bool"
        " THEN sum(n_tup_ins + n_tup_upd + n_tup_del) ELSE random() END"
        " FROM pg_stat_xact_all_tables"
    )
    # With no transaction to ask, all that shows is whether anybody at all has written.
    _LAST_WRITER = "SELECT txid_snapshot_xmax(txid_current_snapshot())"

    def tune(self, raw: Any, lock_seconds: float) -> None:
        setting = f"set_config('lock_timeout', '{lock_seconds * 1000:.0f}', false)"
        # Behind a pooler the session is not ours to change.
        self.send(raw, f"SELECT {setting} WHERE pg_backend_pid() = {self.driver.session_id(raw)}")

    def survey(self, raw: Any, table: str) -> tuple[str | None, bool]:
        schema = (
            "SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace"
            f" WHERE pg_class.oid = to_regclass('{table}')"
        )
        ((name, session_id),) = self.send(raw, f"SELECT ({schema}), pg_backend_pid()")
        return name, session_id != self.driver.session_id(raw)

    def detector(self, raw: Any, *, has_earlier_writes: bool) -> Detector:
        if self.commits_at_once(raw, "SELECT"):
            return changes_in(lambda: self.send(raw, self._LAST_WRITER))
        if has_earlier_writes:
            return changes_in(lambda: self.send(raw, self._ROWS_WRITTEN))
        return lambda: self.driver.in_transaction(raw) and self.send(raw, self._HAS_WRITTEN)[0][0]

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
        # What a deferred constraint or trigger raises: of data, integrity, access and PL/pgSQL.
        is_objection = str(self.driver.code(error)).startswith(("22", "23", "42", "P0"))
        return is_objection or super().proves_rollback(error)
