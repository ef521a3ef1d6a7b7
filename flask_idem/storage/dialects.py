"""Everything that differs between PostgreSQL, MySQL and SQLite."""

import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.pool import QueuePool
from sqlalchemy.pool.base import ResetStyle

from ..errors import UsageError


class Dialect(ABC):
    """``error`` is always the driver's own exception, and ``raw`` the driver's connection."""

    #: Milliseconds since 1970.
    now: sa.ColumnElement[int]
    #: Evaluated in a statement, lets that statement commit without waiting for the disk.
    skip_flush: sa.ColumnElement[str] | None = None
    #: Whether the open transaction has written, even from inside a function.
    has_written: sa.TextClause | None = None
    #: Whether ``:name``, in capitals, is a function of the app's that is allowed to write.
    function_may_write: sa.TextClause | None = None
    #: The largest payload that one statement can carry.
    payload_limit: sa.TextClause | None = None
    #: The schema in which a connection finds the table ``:name``.
    schema_of: sa.TextClause | None = None
    #: Statements that really commit the open transaction.
    commits = re.compile(r"(COMMIT|END|ROLLBACK|ABORT|PREPARE\s+TRANSACTION)\b")
    #: Statements that run code which can end the open transaction.
    procedure_verbs: frozenset[str] = frozenset()
    #: Whether the driver takes several statements in one.
    runs_scripts = False
    #: Whether one writer locks out all the others.
    single_writer = False
    #: Whether a row that has just blocked our insert can be missing from a plain read.
    stale_reads = False

    def own_engine(self, engine: sa.Engine) -> sa.Engine:
        """An engine that connects as the app's does. Sharing its pool would deadlock when full.

        It autocommits, so a frozen worker is never holding one of its locks.
        """
        pool = engine.pool.recreate()
        pool._reset_on_return = ResetStyle.reset_none  # There is never anything to roll back.
        translations = engine.get_execution_options().get("schema_translate_map")
        return sa.create_engine(
            engine.url,
            pool=pool,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            execution_options={"schema_translate_map": translations},
        )

    def is_in_memory(self, engine: sa.Engine) -> bool:
        return False

    def autocommits(self, connection: sa.Connection) -> bool:
        return connection.dialect.detect_autocommit_setting(connection.connection)

    def begin(self, raw: Any) -> None:  # noqa: B027
        """Open a transaction, where the driver would not."""

    def in_transaction(self, raw: Any) -> bool:
        return True

    def among(self, column: sa.Column[bytes], ids: Sequence[bytes]) -> sa.ColumnElement[bool]:
        return column.in_(ids)

    @abstractmethod
    def insert_if_absent(self, table: sa.Table) -> sa.Insert: ...

    @abstractmethod
    def aborts_transaction(self, error: BaseException) -> bool:
        """Whether, after this error, work is lost unless a savepoint proves otherwise."""

    @abstractmethod
    def is_contention(self, error: BaseException) -> bool: ...

    @abstractmethod
    def is_outage(self, error: BaseException) -> bool: ...

    @abstractmethod
    def is_missing_table(self, error: BaseException) -> bool: ...


class PostgreSQL(Dialect):
    # now() stands still in a transaction, and clock_timestamp() cannot use an index.
    now = sa.literal_column("(date_part('epoch', statement_timestamp()) * 1000)::bigint")
    # Local to the statement: behind PgBouncer, a plain SET would reach other people's commits.
    skip_flush = sa.literal_column("set_config('synchronous_commit', 'off', true)")
    has_written = sa.text(
        "SELECT EXISTS (SELECT FROM pg_locks JOIN pg_class ON pg_class.oid = relation"
        " WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock' AND relkind <> 'S')"
    )
    function_may_write = sa.text(
        "SELECT 1 FROM pg_proc WHERE upper(proname) = :name AND provolatile = 'v'"
        " AND pronamespace <> CAST('pg_catalog' AS regnamespace)"
    )
    runs_scripts = True
    schema_of = sa.text(
        "SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace"
        " WHERE pg_class.oid = CAST(:name AS regclass)"
    )
    # A refused connection has no SQLSTATE, so only its words tell a mistake from an outage.
    _MISCONFIGURED = re.compile(r"authentication failed|does not exist|pg_hba|no password")

    def among(self, column: sa.Column[bytes], ids: Sequence[bytes]) -> sa.ColumnElement[bool]:
        # One constant. Hundreds of parameters take longer to send than their rows take to delete,
        # and a text parameter would be cast anew for each row, under a plan that may be stale.
        array = "{" + ",".join(rf"\\x{id_.hex()}" for id_ in ids) + "}"
        constant = sa.literal(array, literal_execute=True)
        return column == sa.any_(sa.cast(constant, postgresql.ARRAY(sa.LargeBinary)))

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return postgresql.insert(table).on_conflict_do_nothing()

    def aborts_transaction(self, error: BaseException) -> bool:
        return bool(self._sqlstate(error))

    def is_contention(self, error: BaseException) -> bool:
        return self._sqlstate(error) in {"40001", "40P01", "55P03"}

    def is_outage(self, error: BaseException) -> bool:
        if sqlstate := self._sqlstate(error):
            # Connection, resources, shutdown, a demoted primary, the idle-in-transaction timeout.
            return sqlstate.startswith(("08", "53", "57P", "25006", "25P03"))
        refused = type(error).__name__ in {"OperationalError", "ConnectionTimeout"}
        return refused and not self._MISCONFIGURED.search(str(error))

    def is_missing_table(self, error: BaseException) -> bool:
        return self._sqlstate(error) in {"42P01", "42703"}

    @staticmethod
    def _sqlstate(error: BaseException) -> str | None:
        return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


class MySQL(Dialect):
    # UNIX_TIMESTAMP(NOW()) is ambiguous for the hour in which the clocks go back.
    now = sa.literal_column("(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)")
    # Escaping can double a payload on its way to the server.
    payload_limit = sa.text("SELECT @@max_allowed_packet DIV 2 - 4096")
    function_may_write = sa.text(
        "SELECT 1 FROM information_schema.routines WHERE UPPER(routine_name) = :name"
        " AND routine_type = 'FUNCTION' AND sql_data_access NOT IN ('NO SQL', 'READS SQL DATA')"
    )
    procedure_verbs = frozenset({"BEGIN", "CALL", "EXECUTE"})
    stale_reads = True
    commits = re.compile(
        r"(COMMIT|ROLLBACK|START\s+TRANSACTION|ALTER|RENAME|TRUNCATE|GRANT|REVOKE|LOCK|ANALYZE"
        r"|OPTIMIZE|FLUSH|SET\s+\S*AUTOCOMMIT|(CREATE|DROP)(?!\s+TEMPORARY))\b"
    )
    # A changed row, a lock wait that timed out, a deadlock or a Galera conflict.
    _CONTENTION = frozenset({1020, 1205, 1213})
    _NO_SUCH_SAVEPOINT = 1305
    # Too many connections, a node out of service, shutdown, read-only, killed, unreachable.
    _OUTAGES = frozenset({1040, 1047, 1053, 1180, 1290, 1317, 1927, 2002, 2003, 2006, 2013})

    def own_engine(self, engine: sa.Engine) -> sa.Engine:
        own = super().own_engine(engine)
        # At REPEATABLE READ, gap locks make even different keys deadlock.
        _on_connect(own, "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        return own

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return sa.insert(table).prefix_with("IGNORE")

    def aborts_transaction(self, error: BaseException) -> bool:
        return self.is_contention(error) or self._number(error) == self._NO_SUCH_SAVEPOINT

    def is_contention(self, error: BaseException) -> bool:
        return self._number(error) in self._CONTENTION

    def is_outage(self, error: BaseException) -> bool:
        return self._number(error) in self._OUTAGES

    def is_missing_table(self, error: BaseException) -> bool:
        return self._number(error) in {1054, 1146}

    @staticmethod
    def _number(error: BaseException) -> object:
        return next(iter(error.args), None)


class SQLite(Dialect):
    now = sa.literal_column("CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)")
    single_writer = True

    def own_engine(self, engine: sa.Engine) -> sa.Engine:
        own = super().own_engine(engine)

        @sa.event.listens_for(own, "connect")
        def tune(raw: sqlite3.Connection, _entry: object) -> None:
            # Only in WAL mode can a commit skip the flush with no risk to the file.
            if raw.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
                raw.execute("PRAGMA synchronous = NORMAL")
            # We wait in a loop of our own, which notices when a duplicate has taken the key.
            raw.execute("PRAGMA busy_timeout = 50")

        return own

    def is_in_memory(self, engine: sa.Engine) -> bool:
        return not isinstance(engine.pool, QueuePool | sa.NullPool)

    def autocommits(self, connection: sa.Connection) -> bool:
        return False  # begin() opens a transaction in any mode.

    def begin(self, raw: Any) -> None:
        # Outside a transaction, releasing a savepoint would really commit.
        if not raw.in_transaction:
            raw.execute("BEGIN IMMEDIATE")

    def in_transaction(self, raw: Any) -> bool:
        return bool(raw.in_transaction)

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return sqlite.insert(table).on_conflict_do_nothing()

    def aborts_transaction(self, error: BaseException) -> bool:
        return False  # in_transaction() tells.

    def is_contention(self, error: BaseException) -> bool:
        return self._name(error).startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))

    def is_outage(self, error: BaseException) -> bool:
        return self._name(error).startswith(("SQLITE_IOERR", "SQLITE_FULL"))

    def is_missing_table(self, error: BaseException) -> bool:
        return str(error).startswith(("no such table", "no such column"))

    @staticmethod
    def _name(error: BaseException) -> str:
        return getattr(error, "sqlite_errorname", "")


_BY_DRIVER: dict[str, type[Dialect]] = {
    "psycopg": PostgreSQL,
    "psycopg2": PostgreSQL,
    "pymysql": MySQL,
    "pysqlite": SQLite,
}


def dialect_of(engine: sa.Engine) -> Dialect:
    if engine.driver not in _BY_DRIVER:
        raise UsageError(
            f"flask_idem does not support {engine.name}+{engine.driver}. Start the database URL"
            " with postgresql+psycopg, postgresql+psycopg2, mysql+pymysql or sqlite."
        )
    return _BY_DRIVER[engine.driver]()


def _on_connect(engine: sa.Engine, statement: str) -> None:
    @sa.event.listens_for(engine, "connect")
    def run(raw: Any, _entry: object) -> None:
        with raw.cursor() as cursor:
            cursor.execute(statement)
