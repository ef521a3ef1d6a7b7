"""What differs between PostgreSQL, MySQL and SQLite."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.pool import QueuePool

from . import failures
from .drivers import DRIVERS, Driver
from .failures import Failure

#: Tells whether a connection has written since the detector was made.
Detector = Callable[[], bool]


def _changes_in(read: Callable[[], object]) -> Detector:
    before = read()
    return lambda: read() != before


class Dialect:
    """By itself, stands for a database that we do not know, on one of the app's other binds.

    ``error`` is always the driver's own exception, and ``raw`` the driver's connection.
    """

    #: Milliseconds since 1970.
    now: sa.ColumnElement[int]
    #: Evaluated in a statement, lets that statement commit without waiting for the disk.
    skip_flush: sa.ColumnElement[str] | None = None
    #: The largest payload that one statement can carry.
    payload_limit: sa.TextClause | None = None
    #: Lists the tables that ignore a rollback.
    tables_without_transactions: str | None = None
    #: Whether any statement beyond plain queries and DML may commit by itself.
    commits_implicitly = True
    #: Whether making a detector takes a round trip.
    detection_is_costly = False
    #: Whether one writer locks out all the others.
    single_writer = False
    #: Whether a row that has just blocked our insert can be missing from a plain read.
    stale_reads = False
    is_remote = True
    _failures: ClassVar[Mapping[Any, Failure]] = {}

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.runs_scripts = driver.runs_scripts

    def send(self, raw: Any, sql: str) -> Any:
        """Run a statement beneath SQLAlchemy, which may be in the middle of one of its own."""
        with closing(raw.cursor()) as cursor, self.driver.unprepared(raw):
            cursor.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def tune(self, raw: Any, lock_seconds: float) -> None:
        """Set up one of our own connections.

        A server does not notice that a statement which waits for a lock has lost its client. So it
        is told to give up after ``lock_seconds``, or those that we abandon would pile up in it.
        """

    def survey(self, raw: Any, table: str) -> tuple[str | None, bool]:
        """The schema in which ``raw`` finds ``table``, and whether it goes through a pooler."""
        return None, False

    def is_in_memory(self, engine: sa.Engine) -> bool:
        return False

    def begin(self, raw: Any) -> None:
        """Open a transaction, where the driver would not."""

    @contextmanager
    def flushing(self, raw: Any) -> Iterator[None]:
        """Make one of our own connections wait for the disk, if it does not as a rule."""
        yield

    def commits_at_once(self, raw: Any, verb: str) -> bool:
        """Whether a statement that starts with ``verb`` would run outside any transaction."""
        return self.driver.autocommits(raw) and not self.driver.in_transaction(raw)

    def detector(self, raw: Any, *, has_earlier_writes: bool) -> Detector:
        return lambda: True

    def rollback_left_writes(self, raw: Any) -> bool:
        return False

    def among(self, column: sa.Column[bytes], ids: Sequence[bytes]) -> sa.ColumnElement[bool]:
        return column.in_(ids)

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        raise NotImplementedError

    def replace(
        self, table: sa.Table, row: dict[str, Any], as_seen: sa.ColumnElement[bool]
    ) -> sa.Update | sa.Insert:
        """Overwrite the row with this id, if ``as_seen`` holds of it."""
        return sa.update(table).where(as_seen).values({n: v for n, v in row.items() if n != "id"})

    def aborts_transaction(self, error: BaseException) -> bool:
        """Whether, after this error, work is lost unless a savepoint proves otherwise."""
        return False

    def failure(self, error: BaseException) -> Failure | None:
        if (code := self.driver.code(error)) is None and self.driver.is_unreachable(error):
            return Failure.OUTAGE
        return self._failures.get(code)


class PostgreSQL(Dialect):
    # now() stands still in a transaction, and clock_timestamp() cannot use an index.
    now = sa.literal_column("(date_part('epoch', statement_timestamp()) * 1000)::bigint")
    # Local to the statement: behind PgBouncer, a plain SET would reach other people's commits.
    skip_flush = sa.literal_column("set_config('synchronous_commit', 'off', true)")
    _failures = failures.POSTGRESQL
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
            return _changes_in(lambda: self.send(raw, self._LAST_WRITER))
        if has_earlier_writes:
            return _changes_in(lambda: self.send(raw, self._ROWS_WRITTEN))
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

    def aborts_transaction(self, error: BaseException) -> bool:
        return bool(self.driver.code(error))


class MySQL(Dialect):
    # UNIX_TIMESTAMP(NOW()) is ambiguous for the hour in which the clocks go back.
    now = sa.literal_column("(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)")
    # Escaping can double a payload on its way to the server.
    payload_limit = sa.text("SELECT @@max_allowed_packet DIV 2 - 4096")
    _failures = failures.MYSQL
    tables_without_transactions = (
        "SELECT table_name FROM information_schema.tables"
        " JOIN information_schema.engines USING (engine)"
        " WHERE table_schema = DATABASE() AND transactions = 'NO'"
    )
    detection_is_costly = stale_reads = True
    _ROWS_WRITTEN = (
        "SHOW SESSION STATUS"
        " WHERE Variable_name IN ('Handler_write', 'Handler_update', 'Handler_delete')"
    )
    _INCOMPLETE_ROLLBACK = 1196
    # Contention, short of a NOWAIT, and the loss of a savepoint that follows from it.
    _ABORTS = frozenset({1020, 1205, 1213, 3101, 1305})

    def tune(self, raw: Any, lock_seconds: float) -> None:
        # At REPEATABLE READ, gap locks make even different keys deadlock, and we have to try again.
        # But that is the only level at which InnoDB can write to a binary log of statements.
        logs = dict(self.send(raw, "SHOW VARIABLES LIKE 'binlog_format'"))
        level = "REPEATABLE READ" if "STATEMENT" in logs.values() else "READ COMMITTED"
        self.send(raw, f"SET SESSION TRANSACTION ISOLATION LEVEL {level}")
        wait = max(int(lock_seconds), 1)
        self.send(raw, f"SET SESSION lock_wait_timeout = {wait}, innodb_lock_wait_timeout = {wait}")

    def survey(self, raw: Any, table: str) -> tuple[str | None, bool]:
        return self.send(raw, "SELECT DATABASE()")[0][0], False

    def detector(self, raw: Any, *, has_earlier_writes: bool) -> Detector:
        return _changes_in(lambda: self.send(raw, self._ROWS_WRITTEN))

    def rollback_left_writes(self, raw: Any) -> bool:
        return any(
            code == self._INCOMPLETE_ROLLBACK for _, code, _ in self.send(raw, "SHOW WARNINGS")
        )

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return sa.insert(table).prefix_with("IGNORE")

    def aborts_transaction(self, error: BaseException) -> bool:
        return self.driver.code(error) in self._ABORTS


class SQLite(Dialect):
    now = sa.literal_column("CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)")
    commits_implicitly = False
    single_writer = True
    is_remote = False
    _BEGIN_BY_THEMSELVES = frozenset({"INSERT", "UPDATE", "DELETE", "REPLACE"})

    def tune(self, raw: sqlite3.Connection, lock_seconds: float) -> None:
        self._skip_flushes(raw)
        # We wait in a loop of our own, which notices when a duplicate has taken the key.
        raw.execute("PRAGMA busy_timeout = 50")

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

    def detector(self, raw: Any, *, has_earlier_writes: bool) -> Detector:
        return _changes_in(lambda: raw.total_changes)

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return sqlite.insert(table).on_conflict_do_nothing()

    def failure(self, error: BaseException) -> Failure | None:
        code = self.driver.code(error) or ""
        words = str(error) if code == "SQLITE_ERROR" else code
        return next((f for start, f in failures.SQLITE.items() if words.startswith(start)), None)


class AsyncSQLite(Dialect):
    """It may have our file open. After its first write, its lock would keep the record out."""

    commits_implicitly = False

    def commits_at_once(self, raw: Any, verb: str) -> bool:
        return verb != "SELECT"


_DIALECTS: dict[str, type[Dialect]] = {
    "postgresql": PostgreSQL,
    "mysql": MySQL,
    "mariadb": MySQL,
    "sqlite": SQLite,
}


def dialect_of(engine: sa.Engine) -> Dialect:
    if engine.dialect.is_async:
        # Its connections answer only inside their event loop, so we ask them nothing.
        return (AsyncSQLite if engine.name == "sqlite" else Dialect)(Driver())
    if engine.name in _DIALECTS and engine.driver in DRIVERS:
        return _DIALECTS[engine.name](DRIVERS[engine.driver])
    return Dialect(Driver())
