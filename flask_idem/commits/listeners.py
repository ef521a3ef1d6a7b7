"""Chooses for each write whether the key's record joins its transaction or goes ahead of it.

Each connection that an attempt uses has one of these two listeners. Those of the app's own engines
get a ``JoiningListener``, and the rest an ``AheadListener``. Both report to ``Writes``, whose
``record_ahead`` calls the journal's. No rollback takes back a write that has gone ahead.
"""

from collections.abc import Callable
from contextlib import suppress
from weakref import ref

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.pool import PoolProxiedConnection

from ..database.dialects import UNKNOWN_DIALECT, Detector, Dialect, assume_a_write
from ..storage.records import Record, Written
from .authors import Author
from .connection import TrackedConnection, in_database, merged
from .journal import Journal
from .router import StatementRouter
from .sessions import RequestSession
from .statements import (
    ENDINGS,
    USE_OF_THE_DRIVER,
    WRITES,
    Kind,
    Statement,
    calls_a_function,
    may_write,
    read_statement,
    reads_the_last_result,
)
from .threads import current_thread
from .writes import Loss, Writes


class JoiningListener:
    """Joins the record to the connection's ordinary transactions, and sends the rest ahead.

    A statement is ordinary if SQLAlchemy sends it, inside a transaction, and it cannot commit by
    itself. The connection belongs to one of ``db``'s engines. On another bind than the main one,
    the record commits just before the transaction does.
    """

    def __init__(
        self,
        writes: Writes,
        connection: TrackedConnection,
        session: RequestSession,
        router: StatementRouter,
    ) -> None:
        self.writes = writes
        self.connection = connection
        self.driver = connection.driver
        self._session = session
        self._router = router

    # Statements

    def before_statement(
        self,
        pooled: PoolProxiedConnection,
        sql: str | None,
        context: DefaultExecutionContext | None,
    ) -> bool:
        writes, connection = self.writes, self.connection
        last_write = connection.transaction.last_write
        # SQLAlchemy sends a long insert in batches, and has its count only after the last.
        if connection.transaction.has_statements and not (
            last_write and last_write[1]() is context
        ):
            writes.count_last_statement(connection)
        statement = connection.note_statement(
            USE_OF_THE_DRIVER if sql is None else read_statement(sql, connection.dialect)
        )
        kind = statement.kind
        is_by_view = self._author_of(pooled, statement) is Author.VIEW
        is_built = kind is Kind.QUERY and context is not None and not context.is_text
        is_plain = is_built and statement.is_simple_select
        if writes.hold and writes.hold.before_statement(
            connection, pooled, statement, is_by_view=is_by_view, is_plain_read=is_plain
        ):
            return True
        if kind in ENDINGS:
            self._before_ending(pooled, statement, is_by_view=is_by_view)
        elif kind is Kind.QUERY:
            if connection.dialect.single_writer:  # A raw cursor may last as long as its connection.
                connection.note_cursor(pooled if context is None else context.cursor)
            if is_by_view:
                self._before_query_by_view(statement, is_plain=is_plain)
        elif kind not in WRITES and kind is not Kind.DRIVER:
            connection.note_savepoint(statement)
        elif is_by_view:
            self._before_write_by_view(statement, context)
        else:
            self._before_other_write(statement)
        return False

    def _author_of(self, pooled: PoolProxiedConnection, statement: Statement) -> Author:
        writes, is_write = self.writes, statement.kind in WRITES
        author = writes.authors.of_statement(is_on_main_connection=pooled is self._session.pooled)
        if author is Author.THREAD:
            # The thread uses the request's connection, and may commit after the watch has closed.
            if is_write or statement.kind is Kind.DRIVER:
                self._record_ahead({statement.table: []}, author)
            return writes.authors.running
        if is_write and author is Author.DECORATOR:
            writes.refuse_if_decorator(author, statement.table)
        return author

    def _before_query_by_view(self, statement: Statement, *, is_plain: bool) -> None:
        writes, connection = self.writes, self.connection
        if is_plain and (writes.are_committed or (writes.hold and self._autocommits("SELECT"))):
            return  # Tracking it could only add a line to a case, or open one for a mere read.
        if (is_autocommit := self._autocommits("SELECT")) and writes.journal:
            writes.journal.open_case({})
        connection.note_query(statement, is_autocommit=is_autocommit)

    def _before_write_by_view(
        self, statement: Statement, context: DefaultExecutionContext | None
    ) -> None:
        connection, kind = self.connection, statement.kind
        if kind is not Kind.DRIVER and self._autocommits(statement.verb):
            self._record_ahead({statement.table: []})
            return
        if table := connection.table_without_transactions(statement):
            self._record_ahead({table: []})
        # A raw cursor leads to the driver's own commit(), which a view with a hold may not call.
        elif kind is not Kind.WRITE or (context is None and not self.writes.hold):
            self._record_ahead({statement.table: []})
        if kind is Kind.DRIVER and self.writes.hold:
            # A read must not have to be committed.
            connection.note_query(statement, is_autocommit=False)
        else:
            connection.note_write(statement, context)

    def _before_other_write(self, statement: Statement) -> None:
        # This is the last moment at which the database can tell the view's writes apart.
        self.writes.ask_the_database(self.connection)
        self.connection.note_other_write()
        if statement.kind is not Kind.WRITE and self.connection.has_writes:
            self._record_ahead({})  # It may commit the view's writes.

    def _before_ending(
        self, pooled: PoolProxiedConnection, statement: Statement, *, is_by_view: bool
    ) -> None:
        connection, commits = self.connection, statement.kind is not Kind.ROLLBACK
        if commits:
            self.writes.ask_the_database(connection)
        else:
            self.writes.count_finished_statements(connection)
        if statement.kind is Kind.SELF_COMMITTING and is_by_view:
            self._record_ahead({statement.table: []})
        elif commits and connection.has_writes:
            self._record_ahead({})
        connection.note_ending_statement()
        self._end_transaction(pooled)

    def _autocommits(self, verb: str) -> bool:
        return self.connection.dialect.commits_at_once(self.connection.raw, verb)

    def _record_ahead(self, written: Written, author: Author = Author.VIEW) -> None:
        connection = self.connection
        written = connection.named(merged(connection.transaction.written, written))
        # On SQLite its lock may keep us out, unless we can join its transaction.
        can_join = connection.is_on_main_database and author is Author.VIEW
        may_rewrite = can_join or not connection.dialect.single_writer
        self.writes.record_ahead(author, written, may_rewrite=may_rewrite)

    def statement_failed(self, error: BaseException) -> None:
        self.connection.note_error()
        self.writes.statement_failed()
        if self.connection.transaction.has_written:
            self.writes.note_loss(Loss.FAILED)
        if self.writes.hold:
            self.writes.hold.statement_failed(self.connection, error)

    # The end of a transaction

    def commit(self, pooled: PoolProxiedConnection, commit: Callable[[], None]) -> None:
        writes, connection = self.writes, self.connection
        journal, hold = writes.journal, writes.hold
        has_statements = connection.transaction.has_statements
        if journal and journal.has_written and not (hold or journal.outcome):
            connection.drop_doubt()  # A complete list in the case is not worth a round trip.
        elif not has_statements and writes.authors.of_statement() is Author.VIEW:
            connection.doubt_a_silent_transaction()
        writes.ask_the_database(connection)
        if hold and hold.takes_commit(connection, pooled):
            return
        transaction = connection.transaction
        if self.driver.has_failed(connection.raw):
            # PostgreSQL turns the commit of an aborted transaction into a rollback, silently.
            writes.note_loss(Loss.FAILED if transaction.has_written else Loss.NONE)
        elif transaction.has_written or connection.has_writes:
            self.commit_with_record(pooled, transaction.written, commit)
            return
        else:
            self._router.before_commit(pooled)
        commit()
        self._end_transaction(pooled)

    def commit_with_record(
        self, pooled: PoolProxiedConnection, written: Written, commit: Callable[[], None]
    ) -> None:
        """Commit the view's writes and the key's record together, or neither."""
        connection, journal = self.connection, self.writes.journal
        assert journal is not None
        written = connection.named(written)
        with journal.lock:
            try:
                record = self._choose_record(pooled, journal, written)
                in_one_trip = record is not None and journal.can_send_with_commit(pooled, commit)
                if record and not in_one_trip:
                    journal.join(pooled, record, and_commit=False)
            except BaseException:
                self._after_rejected_record(pooled)
                raise
            try:
                if record and in_one_trip:
                    journal.join(pooled, record, and_commit=True)
                commit()  # If it has gone with the record, the driver sends nothing more.
            except BaseException as error:
                self._after_failed_commit(pooled, journal, record, error)
                raise
            journal.committed(written, record)
        self._end_transaction(pooled)

    def _choose_record(
        self, pooled: PoolProxiedConnection, journal: Journal, written: Written
    ) -> Record | None:
        """Return the record to join. Where none can, commit a case first and return ``None``."""
        writes = self.writes
        writes.fatal.check()
        self._router.before_commit(pooled)
        writes.count_for_outer(written)
        if not self.connection.can_see_record(journal.commit_count):
            journal.open_case(written)
            return None
        is_last = journal.outcome is not None and not writes.are_uncommitted(self.connection)
        return journal.record_to_carry(written, is_last=is_last)

    def _after_failed_commit(
        self,
        pooled: PoolProxiedConnection,
        journal: Journal,
        record: Record | None,
        error: BaseException,
    ) -> None:
        dialect = self.connection.dialect
        # A record that is rejected leaves its transaction aborted, where a failed COMMIT ends it.
        if self.driver.has_failed(self.connection.raw):
            self._after_rejected_record(pooled)
            return
        if not dialect.proves_rollback(error):
            journal.may_have_committed(record)
        self.statement_failed(error)
        if not dialect.failed_commit_stays_open:
            self._end_transaction(pooled)

    def _after_rejected_record(self, pooled: PoolProxiedConnection) -> None:
        self.writes.note_loss(Loss.FAILED)
        self._router.roll_back(self.connection)  # SQLAlchemy takes a failed commit to have done so.
        self._end_transaction(pooled)

    def rollback(self, pooled: PoolProxiedConnection, rollback: Callable[[], None]) -> None:
        writes, connection = self.writes, self.connection
        if connection.is_untouched and not (writes.hold or self._router.reserved_in):
            rollback()  # As the pool does with each connection that it takes back.
            return
        # The rollback will not undo what has autocommitted, so find out about that first.
        writes.count_finished_statements(connection)
        if writes.hold and writes.hold.takes_rollback(connection, pooled):
            return
        transaction = connection.transaction
        try:
            rollback()
            if transaction.has_written and connection.dialect.rollback_left_writes(connection.raw):
                writes.count_unseen_commit(connection, transaction.written)
        finally:
            if transaction.has_written:
                writes.note_loss(Loss.ROLLED_BACK)
            writes.restart(connection)
        reserve_again = writes.authors.running is Author.VIEW
        self._router.transaction_ended(pooled, reserve_again=reserve_again)

    def _end_transaction(self, pooled: PoolProxiedConnection) -> None:
        self.writes.restart(self.connection)
        self._router.transaction_ended(pooled, reserve_again=False)


class AheadListener:
    """Judges a connection's statements by their text alone.

    The connection belongs to an engine that ``db`` does not own, to an async engine, to a driver
    that we do not know, or to another thread. ``engine`` is ``None`` if it came straight from a
    pool. A query that calls a function goes ahead too, unless it is rolled back before the view
    answers, or the database says that it has not written.
    """

    #: Whether a write of the open transaction has gone ahead.
    _has_gone_ahead = False
    #: Whose query has put it in doubt. It may be a teardown function that ends the transaction.
    _doubted = Author.APP

    def __init__(
        self, writes: Writes, engine: sa.Engine | None, dialect: Dialect, *, is_owned: bool
    ) -> None:
        self.writes = writes
        self.driver = dialect.driver
        self._engine = engine
        self._dialect = dialect
        self._is_owned = is_owned
        # SQLite has no stored functions. An unknown database cannot say what one has done.
        is_sqlite = engine is not None and engine.name == "sqlite"
        self._may_call_the_apps_functions = not is_sqlite and (
            is_owned or dialect is not UNKNOWN_DIALECT
        )

    def before_statement(
        self,
        pooled: PoolProxiedConnection,
        sql: str | None,
        context: DefaultExecutionContext | None,
    ) -> bool:
        writes = self.writes
        if (author := writes.authors.of_statement()) is Author.APP:
            return False
        if sql is None:
            self._record_ahead(author, {USE_OF_THE_DRIVER.table: []})
        elif may_write(sql):
            table = read_statement(sql, self._dialect).table
            if self._is_owned and self._engine:
                writes.refuse_if_decorator(author, table)
                if writes.hold and author is Author.VIEW:
                    writes.hold.before_write_elsewhere()
            self._record_ahead(author, {table: []})
        elif self._may_call_the_apps_functions and calls_a_function(sql):
            self._before_call(author, pooled, sql)
        elif self in writes.open_doubts and read_statement(sql, self._dialect).kind is Kind.COMMIT:
            self._before_commit()
        return False

    def commit(self, pooled: PoolProxiedConnection, commit: Callable[[], None]) -> None:
        self._before_commit()
        commit()

    def rollback(self, pooled: PoolProxiedConnection, rollback: Callable[[], None]) -> None:
        if self in self.writes.open_doubts and self.driver.autocommits(pooled.dbapi_connection):
            self._before_commit()  # There is nothing left to roll back.
        self._end_transaction()
        rollback()

    def _before_call(self, author: Author, pooled: PoolProxiedConnection, sql: str) -> None:
        """Put the connection in doubt, since a query is about to call a function."""
        writes, raw = self.writes, pooled.dbapi_connection
        if (autocommits := self.driver.autocommits(raw)) and author is not Author.VIEW:
            self._record_ahead(author, {})
            return
        if autocommits and writes.journal:
            writes.journal.open_case({})  # It is withdrawn if nothing turns out to be written.
        self._doubted = author
        if self in writes.open_doubts or (writes.journal and writes.journal.has_written):
            return
        thread, held = current_thread(), ref(pooled)
        detector: Detector = assume_a_write
        with suppress(Exception):  # The app's own statement will meet the same error.
            if not reads_the_last_result(sql):
                detector = self._dialect.detector(raw, False)

        def find_written() -> Written:
            with suppress(Exception):
                is_ours = thread == current_thread() and (now := held()) and now.is_valid
                if is_ours and not (self.driver.is_busy(raw) or detector(False)):
                    return {}
            return in_database({}, self._engine)

        writes.open_doubts[self] = find_written

    def _before_commit(self) -> None:
        if (find_written := self.writes.open_doubts.get(self)) and find_written():
            self._record_ahead(self._doubted, {})
        self._end_transaction()

    def _end_transaction(self) -> None:
        self.writes.open_doubts.pop(self, None)
        self._has_gone_ahead = False

    def statement_failed(self, error: BaseException) -> None:
        self.writes.statement_failed()

    def _record_ahead(self, author: Author, written: Written) -> None:
        # After its first write it may hold SQLite's lock, which would block an update of the case.
        may_rewrite = not self._has_gone_ahead
        self.writes.record_ahead(
            author, in_database(written, self._engine), may_rewrite=may_rewrite
        )
        self._has_gone_ahead = True
