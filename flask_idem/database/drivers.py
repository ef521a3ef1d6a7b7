"""Hides the differences between database drivers.

Throughout, ``raw`` is the driver's own connection, and ``error`` is one of its exceptions.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from .senders import CursorSender, DriverStatement, PyMySQLSender, Sender


class Driver:
    """Gives the defaults for any driver. A transaction counts as open and healthy if in doubt."""

    #: Whether it takes several statements in one.
    runs_scripts = True
    #: Whether its ``own_sender`` can send a statement and read the reply later.
    sends_without_waiting = False

    def code(self, error: BaseException) -> Any:
        """Return the database's own code for the error, if the error came from the database."""

    def is_unreachable(self, error: BaseException) -> bool:
        """Tell whether an error with no code means that the server cannot be reached."""
        return False

    def socket(self, raw: Any) -> int | None:
        """Return the file descriptor on which the driver waits for the server."""
        return int(raw.fileno())

    def session_id(self, raw: Any) -> int | None:
        """Return the session id that the server sent on connecting. A pooler makes one up."""
        return None

    def unprepared(self, raw: Any) -> AbstractContextManager[None]:
        """Keep the driver from preparing this block's statements in the server's session."""
        return nullcontext()

    def through_a_pooler(self, raw: Any) -> AbstractContextManager[None]:
        """Make this block's statement safe behind a pooler, which may switch server sessions."""
        return self.unprepared(raw)

    def cursor(self, raw: Any) -> Any:
        """Return a cursor for our statements."""
        return raw.cursor()

    def own_sender(self, raw: Any, statement: DriverStatement, name: str | None) -> Sender:
        """Return its fastest sender. Given a ``name``, it may prepare the statement under that."""
        return CursorSender(self.cursor(raw), statement)

    def last_rows(self, cursor: Any) -> Any:
        """Return the rows of the last statement that the cursor has run, if that has any."""
        return cursor.fetchall() if cursor.description else None

    def can_share_a_trip(self, raw: Any, commit: object) -> bool:
        """Tell whether ``commit`` only sends a COMMIT, which we could send with our statement."""
        return False

    def start_autocommit(self, raw: Any) -> None:
        if self.in_transaction(raw):  # One of the app's listeners has begun it.
            raw.commit()
        raw.autocommit = True

    def autocommits(self, raw: Any) -> bool:
        return getattr(raw, "autocommit", False) is True

    def in_transaction(self, raw: Any) -> bool:
        return not self.autocommits(raw)

    def has_failed(self, raw: Any) -> bool:
        """Tell whether the open transaction can only roll back."""
        return False

    def is_busy(self, raw: Any) -> bool:
        """Tell whether a statement of ours would discard rows that the app has yet to read."""
        return False

    def recast(self, cursor: Any, subclass: type) -> Any:
        """Turn a new cursor into an instance of a subclass of its class."""
        cursor.__class__ = subclass
        return cursor


class Libpq(Driver):
    """Holds what psycopg and psycopg2 share, since both are built on libpq."""

    _IDLE, _IN_TRANSACTION, _IN_ERROR = 0, 2, 3

    def is_unreachable(self, error: BaseException) -> bool:
        return type(error).__name__ in {"OperationalError", "ConnectionTimeout"}

    def session_id(self, raw: Any) -> int:
        return int(raw.info.backend_pid)


class Psycopg(Libpq):
    """Adapts psycopg 3, which can send a statement without waiting for the reply."""

    sends_without_waiting = True

    @cached_property
    def _psycopg(self) -> Any:
        return import_module("psycopg")

    @cached_property
    def _has_pipelines(self) -> bool:
        return bool(self._psycopg.Pipeline.is_supported())

    def code(self, error: BaseException) -> Any:
        return getattr(error, "sqlstate", None)

    @contextmanager
    def unprepared(self, raw: Any) -> Iterator[None]:
        threshold, raw.prepare_threshold = raw.prepare_threshold, None
        try:
            yield
        finally:
            raw.prepare_threshold = threshold

    def cursor(self, raw: Any) -> Any:
        # As text a response would be twice the size, but only the usual cursor has the choice.
        return raw.cursor(binary=raw.cursor_factory is self._psycopg.Cursor)

    def own_sender(self, raw: Any, statement: DriverStatement, name: str | None) -> Sender:
        from .libpq import LibpqSender  # It needs psycopg, which other apps do not have.

        return LibpqSender(raw, statement, None if raw.prepare_threshold is None else name)

    def last_rows(self, cursor: Any) -> Any:
        while cursor.nextset():
            pass
        return super().last_rows(cursor)

    def is_busy(self, raw: Any) -> bool:
        return bool(raw.pgconn.pipeline_status)

    def can_share_a_trip(self, raw: Any, commit: object) -> bool:
        is_its_own = getattr(commit, "__func__", None) is self._psycopg.Connection.commit
        is_ready = raw.pgconn.transaction_status == self._IN_TRANSACTION and not self.is_busy(raw)
        return is_its_own and is_ready and self._has_pipelines

    def in_transaction(self, raw: Any) -> bool:
        return bool(raw.pgconn.transaction_status != self._IDLE)

    def has_failed(self, raw: Any) -> bool:
        return bool(raw.pgconn.transaction_status == self._IN_ERROR)


class Psycopg2(Libpq):
    """Adapts psycopg2, whose own transaction status is wrong after a COMMIT sent as a statement."""

    _BEGUN = 2

    def code(self, error: BaseException) -> Any:
        return getattr(error, "pgcode", None)

    def own_sender(self, raw: Any, statement: DriverStatement, name: str | None) -> Sender:
        """Prepare the statement, since psycopg2 never does and planning costs more than running."""
        numbered, types, cursor = statement.numbered(), statement.postgresql_types(), raw.cursor()
        cursor.execute(f"PREPARE {name} ({', '.join(types)}) AS {numbered.sql}")
        call = f"EXECUTE {name} ({', '.join(['%s'] * len(types))})"
        return CursorSender(cursor, replace(numbered, sql=call))

    def autocommits(self, raw: Any) -> bool:
        # After a COMMIT statement it sends no BEGIN until its own commit() or rollback().
        return raw.autocommit or (raw.status == self._BEGUN and not self.in_transaction(raw))

    def recast(self, cursor: Any, subclass: type) -> Any:
        name = cursor.name
        options = {"withhold": cursor.withhold, "scrollable": cursor.scrollable} if name else {}
        return cursor.connection.cursor(name, cursor_factory=subclass, **options)

    def in_transaction(self, raw: Any) -> bool:
        return bool(raw.get_transaction_status() != self._IDLE)

    def has_failed(self, raw: Any) -> bool:
        return bool(raw.get_transaction_status() == self._IN_ERROR)


class Pg8000(Driver):
    """Adapts pg8000, which keeps its socket, session id and transaction status private."""

    def code(self, error: BaseException) -> Any:
        fields = next(iter(error.args), None)
        return fields.get("C") if isinstance(fields, dict) else None

    def is_unreachable(self, error: BaseException) -> bool:
        # Its InterfaceError also stands for a missing password and for an aborted transaction.
        return isinstance(error.__cause__, OSError) or error.args == ("network error",)

    @contextmanager
    def through_a_pooler(self, raw: Any) -> Iterator[None]:
        """Wrap the statement in a transaction, which keeps its three round trips in one session."""
        if not raw.autocommit or self.in_transaction(raw):
            yield
            return
        raw.cursor().execute("BEGIN")
        try:
            yield
        except Exception:
            with suppress(Exception):
                raw.cursor().execute("ROLLBACK")
            raise
        raw.cursor().execute("COMMIT")

    def socket(self, raw: Any) -> int:
        return int(raw._usock.fileno())

    def session_id(self, raw: Any) -> int:
        return int.from_bytes(raw._backend_key_data[:4])

    def in_transaction(self, raw: Any) -> bool:
        return raw._transaction_status in (b"T", b"E")

    def has_failed(self, raw: Any) -> bool:
        return bool(raw._transaction_status == b"E")


class Mysqlclient(Driver):
    """Adapts mysqlclient.

    It cannot see a BEGIN in autocommit mode, so in that mode each write counts as committed.
    """

    def code(self, error: BaseException) -> Any:
        number = next(iter(error.args), None)
        return number if isinstance(number, int) else None

    def start_autocommit(self, raw: Any) -> None:
        raw.autocommit(True)

    def autocommits(self, raw: Any) -> bool:
        return bool(raw.open and raw.get_autocommit())  # Once closed, it raises if asked.


class PyMySQL(Mysqlclient):
    """Adapts PyMySQL, which unlike mysqlclient shows the server's transaction status."""

    runs_scripts = False
    sends_without_waiting = True

    def own_sender(self, raw: Any, statement: DriverStatement, name: str | None) -> Sender:
        return PyMySQLSender(raw.cursor(), statement)

    def socket(self, raw: Any) -> int:
        return int(raw._sock.fileno())

    def autocommits(self, raw: Any) -> bool:
        return bool(raw.get_autocommit())

    def in_transaction(self, raw: Any) -> bool:
        return bool(raw.server_status & 1) or not self.autocommits(raw)

    def is_busy(self, raw: Any) -> bool:
        return bool(raw._result and raw._result.unbuffered_active)


class Sqlite3(Driver):
    """Adapts the standard library's ``sqlite3``."""

    runs_scripts = False

    def code(self, error: BaseException) -> Any:
        return getattr(error, "sqlite_errorname", None)

    def socket(self, raw: Any) -> None:
        return None

    def start_autocommit(self, raw: Any) -> None:
        raw.isolation_level = None
        if hasattr(raw, "autocommit"):
            raw.autocommit = True

    def autocommits(self, raw: Any) -> bool:
        setting = getattr(raw, "autocommit", None)  # Python 3.12 has both, and this one wins.
        if isinstance(setting, bool):
            # With it off, nothing begins a transaction after a COMMIT in a statement.
            return setting or not raw.in_transaction
        return raw.isolation_level is None

    def in_transaction(self, raw: Any) -> bool:
        return bool(raw.in_transaction)

    def recast(self, cursor: sqlite3.Cursor, subclass: type) -> Any:
        return cursor.connection.cursor(subclass)


DRIVERS: dict[str, Driver] = {
    "psycopg": Psycopg(),
    "psycopg2": Psycopg2(),
    "pg8000": Pg8000(),
    "mysqldb": Mysqlclient(),
    "pymysql": PyMySQL(),
    "pysqlite": Sqlite3(),
}
