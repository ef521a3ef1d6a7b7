"""Tracks what the view has written on one connection, and in its open transaction."""

import re
import weakref
from collections.abc import Iterable
from itertools import islice
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.pool import PoolProxiedConnection

from ..database.dialects import Detector, Dialect, assume_a_write
from ..storage.records import Written
from .statements import Kind, Statement

_KEYS_FOR_EACH_TABLE = 20
#: In a summary, this leads a table's name if its keys are of updated or deleted rows, and not new.
CHANGED = "\0"


def merged(*summaries: Written | None) -> Written:
    """Combine summaries into one, which keeps only the first few keys of each table."""
    total: Written = {}
    for summary in filter(None, summaries):
        for table, keys in summary.items():
            total[table] = [*total.get(table, ()), *keys][:_KEYS_FOR_EACH_TABLE]
    return total


def in_database(written: Written, engine: sa.Engine | None) -> Written:
    """Add the engine's database to the name of each table. Its credentials are left out."""
    name = "an unknown database"
    if engine is not None:
        url = engine.url
        name = str(sa.URL.create(engine.name, host=url.host, port=url.port, database=url.database))
    return {f"{table} in {name}": keys for table, keys in (written or {"(query)": []}).items()}


def rows_of(table: str, context: DefaultExecutionContext) -> Written:
    """Summarise a statement, with the first primary keys that SQLAlchemy knows of."""
    # Asking for the attribute would compute it, perhaps before the database has supplied it.
    rows: Iterable[Any] | None = vars(context).get("inserted_primary_key_rows")
    if rows is None and context.is_crud and not context.is_text:
        target = getattr(context.compiled.statement, "table", None)  # type: ignore[union-attr]
        columns = target.primary_key if isinstance(target, sa.Table) else ()
        # The ORM names an update's condition after the column's table too.
        names = [
            f"{c.table.fullname.replace('.', '_')}_{c.name}" if context.isupdate else c.key
            for c in columns
        ]
        rows = ([values.get(name) for name in names] for values in context.compiled_parameters)
    first = islice(rows or (), _KEYS_FOR_EACH_TABLE)
    keys = [", ".join(map(str, row)) for row in first if row and None not in row]
    return {table: keys} if context.isinsert or not keys else {table: [], CHANGED + table: keys}


class Transaction:
    """Holds what the view has written in one transaction, or may have.

    A write is *known* from its statement and row count. Anything else that the view runs may have
    written too, such as a SELECT that calls a function. The transaction is then *in doubt*, and has
    a detector by which the database can be asked.
    """

    #: Whether a write is known, although its table may not be among those ``written``.
    has_written = False
    detector: Detector | None = None
    #: Whether each statement of the view's has been a SELECT that calls no function.
    has_only_read_rows = True
    #: The view's last statement, if it is a write whose row count we have yet to read.
    last_write: tuple[Statement, weakref.ref[DefaultExecutionContext]] | None = None
    #: Whether there is no transaction after all, and each statement commits as it ends.
    is_autocommit = False
    #: Whether SQLAlchemy or a raw cursor has sent anything, for whichever author.
    has_statements = False
    has_erred = False
    #: On SQLite, a savepoint with no BEGIN before it. Its release is a commit.
    outermost_savepoint: str | None = None

    def __init__(self, commit_count: int, has_other_writes: bool) -> None:
        #: How many records had committed at its start. A later one may be hidden from it.
        self.commit_count = commit_count
        #: Whether it holds writes that are not the view's, or that are already accounted for.
        self.has_other_writes = has_other_writes
        self.written: Written = {}
        self._at_savepoint: dict[str, tuple[bool, Written]] = {}

    def add_write(self, written: Written) -> None:
        self.has_written = True
        self.written = merged(self.written, written) if self.written else written

    def follow_savepoint(self, statement: Statement) -> None:
        if statement.kind is Kind.SAVEPOINT:
            self._at_savepoint[statement.savepoint] = self.has_written, self.written
        elif statement.kind is Kind.RELEASE:
            self._at_savepoint.pop(statement.savepoint, None)
        elif statement.kind is Kind.ROLLBACK_TO and self.has_written:
            if statement.savepoint in self._at_savepoint:
                self.has_written, self.written = self._at_savepoint[statement.savepoint]
            self.detector = self.detector or assume_a_write


#: In ``vars`` of SQLAlchemy's connection, the context of a write whose rows we have yet to count.
_LAST_WRITE = "flask_idem.last_write"


class TrackedConnection:
    """Records what the view has written on one of the driver's connections.

    It decides nothing. Its listener reports each event to it, and acts on the result. A transaction
    is *in doubt* while it may have written and the database has not been asked.
    """

    transaction: Transaction
    #: On SQLite, the cursors whose rows may still be read. Such a read holds a lock.
    cursors: weakref.WeakSet[Any] | None = None

    def __init__(
        self, engine: sa.Engine, dialect: Dialect, raw: Any, *, is_on_main_database: bool
    ) -> None:
        self.engine = engine
        self.dialect = dialect
        self.driver = dialect.driver
        #: The driver's own connection.
        self.raw = raw
        self.is_on_main_database = self._reaches_our_table = is_on_main_database
        #: The pool's proxies of it. SQLite in memory has one connection and several of these.
        #: They are held weakly, so that one that the app drops goes back to its pool.
        self._checkouts: list[weakref.ref[PoolProxiedConnection]] = []

    def check_out(self, pooled: PoolProxiedConnection) -> bool:
        """Note a new proxy, and return whether it is the only one, and so starts a transaction."""
        if not (self._checkouts and (earlier := self.checkouts())):
            self._checkouts = [weakref.ref(pooled)]
            return True
        self._checkouts = [*map(weakref.ref, {*earlier, pooled})]
        return False

    def checkouts(self) -> list[PoolProxiedConnection]:
        return [each for held in self._checkouts if (each := held()) and each.is_valid]

    @property
    def pooled(self) -> PoolProxiedConnection | None:
        """Its proxy, or ``None`` once it is back in the pool and some other thread's to use."""
        for held in self._checkouts:
            if (pooled := held()) and pooled.dbapi_connection is not None:
                return pooled
        return None

    def named(self, written: Written) -> Written:
        """Add the database to the name of each table, unless it is the main one."""
        return written if self.is_on_main_database else in_database(written, self.engine)

    # Questions. These send nothing and change nothing.

    @property
    def has_writes(self) -> bool:
        """Whether the open transaction holds writes of the view's. Doubt counts as a yes."""
        transaction = self.transaction
        if transaction.has_written:
            return self.pooled is not None
        return bool(transaction.detector and self.pooled and self.driver.in_transaction(self.raw))

    @property
    def is_untouched(self) -> bool:
        """Whether the transaction has sent no statement and is not in doubt."""
        return not (self.transaction.has_statements or self.transaction.detector)

    @property
    def has_ended_unseen(self) -> bool:
        """Whether the transaction is over, although we have seen no commit or rollback."""
        transaction = self.transaction
        cannot_tell = transaction.has_erred or self.pooled is None
        return transaction.is_autocommit or not (
            cannot_tell or self.driver.in_transaction(self.raw)
        )

    def can_see_record(self, commit_count: int) -> bool:
        """Tell whether the open transaction can replace the record, after that many commits."""
        # The one writer of a SQLite file always sees the latest.
        is_visible = self.transaction.commit_count == commit_count or self.dialect.single_writer
        return self._reaches_our_table and is_visible

    # Recording what happens

    def note_statement(self, statement: Statement) -> Statement:
        """Note any author's statement and return it. A RELEASE that commits becomes a COMMIT."""
        transaction = self.transaction
        transaction.has_statements = True
        if (
            statement.kind is Kind.RELEASE
            and statement.savepoint == transaction.outermost_savepoint
        ):
            return Statement(Kind.COMMIT, statement.verb, statement.sql)
        return statement

    def note_cursor(self, cursor: object) -> None:
        self.cursors = self.cursors or weakref.WeakSet()
        self.cursors.add(cursor)

    def note_query(self, statement: Statement, *, is_autocommit: bool) -> None:
        """Put the transaction in doubt, since the view is about to run a query that may write."""
        transaction = self.transaction
        transaction.has_only_read_rows &= statement.only_reads_rows
        if is_autocommit and not transaction.is_autocommit:
            transaction.is_autocommit, transaction.detector = True, None
        if transaction.detector is None and not transaction.has_written:
            transaction.detector = self._new_detector()

    def note_write(self, statement: Statement, context: DefaultExecutionContext | None) -> None:
        """Note a write of the view's. One that SQLAlchemy sends may turn out to touch no row."""
        transaction = self.transaction
        transaction.has_only_read_rows = False
        if context is None or statement.kind is not Kind.WRITE:
            transaction.add_write({statement.table: []})
            return
        transaction.last_write = statement, weakref.ref(context)
        # Held by us, it would keep a connection that the app has dropped out of its pool.
        vars(context.root_connection)[_LAST_WRITE] = context
        if transaction.detector is None and not transaction.has_written:
            # An insert almost always writes, so asking the database would waste a round trip.
            is_sure = self.dialect.detection_is_costly and statement.verb == "INSERT"
            transaction.detector = assume_a_write if is_sure else self._new_detector()

    def note_other_write(self) -> None:
        self.transaction.has_other_writes = True

    def note_savepoint(self, statement: Statement) -> None:
        self.transaction.follow_savepoint(statement)
        may_begin = statement.kind is Kind.SAVEPOINT and self.dialect.savepoint_begins_transaction
        if may_begin and not self.driver.in_transaction(self.raw):
            self.transaction.outermost_savepoint = statement.savepoint

    def note_ending_statement(self) -> None:
        # On MySQL it may be a LOCK TABLES, after which we cannot use our own table.
        self._reaches_our_table &= not self.dialect.commits_implicitly

    def note_error(self) -> None:
        self.transaction.last_write, self.transaction.has_erred = None, True

    def expect_unseen_writes(self) -> None:
        """Put the transaction in doubt at once, to notice a write on ``dbapi_connection``."""
        transaction = self.transaction
        if self.pooled and not (
            transaction.detector
            or transaction.has_other_writes
            or self.dialect.detection_is_costly
            or self.driver.autocommits(self.raw)
        ):
            transaction.detector = self._new_detector()

    def doubt_a_silent_transaction(self) -> None:
        """Assume that a commit with no reported statement has a write, if detection is costly.

        On such a database ``expect_unseen_writes`` has set no detector that could tell.
        """
        if self.dialect.detection_is_costly and not self.driver.autocommits(self.raw):
            self.transaction.detector = assume_a_write

    def drop_doubt(self) -> None:
        if not self.transaction.is_autocommit:
            self.transaction.detector = None

    def forget_writes(self) -> None:
        """Start to track the view's writes afresh, within the same real transaction."""
        self.transaction = Transaction(self.transaction.commit_count, has_other_writes=True)
        self.transaction.has_statements = True

    def settle_doubt(self) -> None:
        """Ask the database whether the view has written. If asking fails, assume that it has."""
        transaction, detector = self.transaction, self.transaction.detector
        if detector is None or transaction.has_written:
            return
        if self.pooled is None:
            transaction.detector = None
            transaction.has_written = transaction.is_autocommit
        elif not (self.driver.has_failed(self.raw) or self.driver.is_busy(self.raw)):
            transaction.detector, transaction.has_written = None, True
            transaction.has_written = detector(transaction.has_only_read_rows)

    def count_last_write(self) -> None:
        """Read the last write's row count. No event tells when a statement has ended."""
        transaction = self.transaction
        if transaction.last_write is None:
            return
        (statement, held), transaction.last_write = transaction.last_write, None
        if (context := held()) is None:
            transaction.detector = transaction.detector or assume_a_write
            return
        vars(context.root_connection).pop(_LAST_WRITE, None)
        if context.rowcount != 0:
            transaction.add_write(rows_of(statement.table, context))

    def table_without_transactions(self, statement: Statement) -> str | None:
        """Return a table of ``statement`` that keeps each write at once, such as a MyISAM one."""
        if not (tables := self.dialect.tables_without_transactions(self.raw)):
            return None
        names = re.findall(r"\w+", statement.sql) if statement.verb != "INSERT" else []
        return min(tables & {statement.table.rpartition(".")[2], *names}, default=None)

    def _new_detector(self) -> Detector:
        try:
            return self.dialect.detector(self.raw, self.transaction.has_other_writes)
        except Exception:
            return assume_a_write  # The view's own statement will meet the same error.
