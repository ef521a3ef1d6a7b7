"""Declares what we need to know of a database, with safe defaults for an unknown one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection

from ...errors import UsageError
from ..drivers import Driver
from ..failures import MISCONFIGURATION, Failure

#: Tells whether a connection has written since the detector was made. It is told whether each
#: statement since then has been a SELECT that calls no function. Only a clear "no" gives false.
Detector = Callable[[bool], bool]


def assume_a_write(only_read_rows: bool) -> bool:
    """Stand in for a detector, where the database cannot be asked."""
    return True


def changes_in(read: Callable[[], Sequence[Sequence[Any]]], rows: int = 1) -> Detector:
    """Return a detector that tells whether the ``rows`` counters of ``read`` change from now on."""
    before = read()
    if len(before or ()) != rows or not all(str(row[-1]).isdecimal() for row in before):
        return assume_a_write
    return lambda _: read() != before


def clock(sql: str) -> sa.ColumnElement[int]:
    """Return ``sql``, which gives the time in milliseconds, as an integer expression."""
    # Wrapped, or SQLAlchemy 2.0 would name parameters after its text, and then have to escape them.
    return sa.type_coerce(sa.literal_column(sql), sa.BigInteger)


class Dialect:
    """Describes one kind of database. This base class stands for one that we do not know.

    ``error`` is always the driver's own exception, and ``raw`` the driver's connection.
    """

    #: The database's time, in milliseconds since 1970.
    now: sa.ColumnElement[int]
    #: Evaluated in a statement, lets that statement commit without waiting for the disk.
    skip_flush: sa.ColumnElement[str] | None = None
    #: Takes the lock numbered ``:lock`` for the transaction, and says if it could without waiting.
    try_lock: sa.Select[Any] | None = None
    #: A query for the largest payload that one statement can carry.
    payload_limit: sa.TextClause | None = None
    #: Whether any statement beyond plain queries and DML may commit by itself.
    commits_implicitly = False
    #: Whether making a detector takes a round trip.
    detection_is_costly = False
    #: Whether one writer locks out all the others.
    single_writer = False
    #: Whether a savepoint outside a transaction begins one, so that its release commits.
    savepoint_begins_transaction = False
    #: Whether a transaction stays open when its commit fails.
    failed_commit_stays_open = False
    #: Whether a row that has just blocked our insert can be missing from a plain read.
    stale_reads = False
    is_remote = True
    #: By the server's name, its oldest version that takes all of our statements.
    _oldest_versions: ClassVar[Mapping[str, tuple[int, ...]]] = {}
    _failures: ClassVar[Mapping[Any, Failure]] = {}

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.runs_scripts = driver.runs_scripts

    def send(self, raw: Any, sql: str) -> Any:
        """Run a statement beneath SQLAlchemy, which may be in the middle of one of its own."""
        with closing(raw.cursor()) as cursor, self.driver.unprepared(raw):
            cursor.execute(sql)
            return self.driver.last_rows(cursor)

    def refuse_an_old_server(self, connected: sa.Dialect) -> None:
        """Raise a ``UsageError`` if the server is older than our statements need."""
        name, version = self._name_and_version(connected)
        if version and version < (oldest := self._oldest_versions[name]):
            needed, found = (".".join(map(str, each)) for each in (oldest, version))
            raise UsageError(f"flask_idem needs {name} {needed} or later, and this is {found}.")

    def _name_and_version(self, connected: sa.Dialect) -> tuple[str, tuple[Any, ...] | None]:
        return type(self).__name__, connected.server_version_info

    def tune(self, raw: Any, lock_seconds: float) -> bool:
        """Set up one of our own connections, and return whether it has a session to itself.

        A server does not notice that a statement which waits for a lock has lost its client. So it
        is told to give up after ``lock_seconds``, or those that we abandon would pile up in it.
        """
        return False

    def survey(self, raw: Any, table: str) -> tuple[str | None, bool]:
        """Return the schema in which ``raw`` finds ``table``, and whether it uses a pooler."""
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
        """Tell whether a statement that starts with ``verb`` would run outside any transaction."""
        return self.driver.autocommits(raw) and not self.driver.in_transaction(raw)

    def is_outside_transaction(self, pooled: PoolProxiedConnection) -> bool:
        """Tell whether a write that was sent now would commit by itself."""
        return self.commits_at_once(pooled.dbapi_connection, "INSERT")

    def detector(self, raw: Any, has_other_writes: bool) -> Detector:
        """Return a function that tells whether ``raw`` has written since now."""
        return assume_a_write

    def tables_without_transactions(self, raw: Any) -> frozenset[str]:
        """Return the names of the tables that ignore a rollback."""
        return frozenset()

    def rollback_left_writes(self, raw: Any) -> bool:
        """Tell whether the last rollback left writes in a table without transactions."""
        return False

    def constant_id(self, id_: bytes) -> sa.ColumnElement[bytes]:
        """Return an id to compare with a column of a subquery."""
        return sa.literal(id_, sa.LargeBinary)

    def among(self, column: sa.Column[bytes], ids: Sequence[bytes]) -> sa.ColumnElement[bool]:
        return column.in_(ids)

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        raise NotImplementedError

    def replace(
        self, table: sa.Table, row: dict[str, Any], as_seen: sa.ColumnElement[bool]
    ) -> sa.Update | sa.Insert:
        """Build a statement that overwrites the row with this id, if it matches ``as_seen``."""
        return sa.update(table).where(as_seen).values({n: v for n, v in row.items() if n != "id"})

    def replace_present(
        self, table: sa.Table, row: dict[str, Any], as_seen: sa.ColumnElement[bool]
    ) -> sa.Update | sa.Insert:
        """Build a ``replace`` that reports a missing row, by a count of 0 or by returning true."""
        return self.replace(table, row, as_seen)

    def aborts_transaction(self, error: BaseException) -> bool:
        """Tell whether this error loses the transaction, unless a savepoint has survived it."""
        return False

    def failure(self, error: BaseException) -> Failure | None:
        """Return the kind of failure, or ``None`` if it is none that we handle."""
        if (code := self.driver.code(error)) is not None:
            failure = self._failures.get(code)
        else:
            failure = Failure.OUTAGE if self.driver.is_unreachable(error) else None
        is_temporary = failure in (Failure.OUTAGE, Failure.SERVER_REJECTED)
        return None if is_temporary and MISCONFIGURATION.search(str(error)) else failure

    def proves_rollback(self, error: BaseException) -> bool:
        """Tell whether a COMMIT that failed with this error has certainly not committed.

        Few errors say that much. A pooler that has lost the server's answer sends one of its own.
        """
        return self.failure(error) is Failure.CONTENTION
