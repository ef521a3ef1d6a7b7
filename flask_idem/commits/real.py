"""Real commits: the first one that wrote carries the key's record."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import RLock
from typing import TYPE_CHECKING, Any, Protocol

from sqlalchemy.pool import PoolProxiedConnection

from ..storage.dialects import Detector
from ..storage.records import Record, Written
from .shadows import Shadows, cursor_methods
from .site import Site
from .statements import ENDINGS, WRITES, Kind, Statement, is_context, is_plain_read, read_statement
from .written import inserted_keys, merged

if TYPE_CHECKING:
    from .watch import Watch


class Recorder(Protocol):
    """Keeps the key's record in step with the view's commits."""

    lock: RLock
    #: Grows with each record that commits.
    version: int
    has_written: bool

    def before_commit(
        self, written: Written, *, joins: bool = False, is_last: bool = False
    ) -> Record | None:
        """Return the record that a commit is to carry. Unless it ``joins``, commit one at once."""

    @property
    def has_no_record(self) -> bool: ...

    def join(
        self, pooled: PoolProxiedConnection, record: Record, *, and_commit: bool = False
    ) -> None:
        """Put ``record`` in ``pooled``'s transaction."""

    def after_commit(
        self, written: Written, carried: Record | None = None, *, is_certain: bool = True
    ) -> None: ...


class WatchedConnection:
    """One of the driver's connections, while the request has it checked out.

    SQLAlchemy's events announce its statements. No event tells of a commit on the pooled
    connection, or of how any commit ended, so there ``commit`` and ``rollback`` are shadowed until
    the attempt ends. They stay real: just before a commit of the view's writes, the record is
    written in the same transaction.

    A write is *shown* by its statement. For whatever else the view runs, a *detector* lets us ask
    the database at the commit.
    """

    def __init__(self, watch: "Watch", site: Site, raw: Any) -> None:
        self.site = site
        self.raw = raw
        self._watch = watch
        self._dialect = site.dialect
        self._shadows = Shadows()
        #: After an implicit commit, tables may be locked and ours not among them.
        self._takes_record = site.identity is watch.engine.dialect
        self.begin_afresh()

    def begin_afresh(self, *, has_earlier_writes: bool = False) -> None:
        #: The view's shown writes in the open transaction.
        self.written: Written | None = None
        self._detector: Detector | None = None
        self._has_earlier_writes = has_earlier_writes or self._watch.enclosing() is not None
        #: The view's last statement, if it is a write, and what will know its row count.
        self._last: tuple[Statement, Any] | None = None
        self._savepoints: dict[str, Written | None] = {}
        self._outermost_savepoint: str | None = None
        self._commits_at_once = self._has_erred = self._is_in_routine = False
        self._version = self._watch.version

    # Taking the connection on, and letting it go

    @property
    def pooled(self) -> PoolProxiedConnection | None:
        """``None`` once it is back in the pool, where it is some other thread's to use."""
        return self._shadows.checked_out()

    def adopt(self, pooled: PoolProxiedConnection) -> None:
        if self._shadows.covers(pooled):
            return
        if self._shadows and self.pooled is None:
            self.release()
            self.begin_afresh()
        self._shadows.cast(
            pooled,
            commit=partial(self.commit, pooled, pooled.commit),
            rollback=partial(self._rollback, pooled, pooled.rollback),
            **cursor_methods(self.raw, self._dialect.driver, partial(self._send_for_app, pooled)),
        )
        self.expect_unseen_writes()

    def release(self) -> None:
        self._catch_up()
        self._shadows.lift()

    # Statements

    def send(self, sql: str) -> None:
        self._dialect.send(self.raw, sql)

    def before(self, pooled: PoolProxiedConnection, sql: str, source: Any) -> bool:
        """``source`` is the statement's context or raw cursor. Returns whether to skip it."""
        watch, statement = self._watch, read_statement(sql, self._dialect)
        if self._last is None or self._last[1] is not source or not is_context(source):
            self._catch_up()
        is_views = watch.is_views(pooled, statement)
        if statement.kind is Kind.RELEASE and statement.savepoint == self._outermost_savepoint:
            statement = statement._replace(kind=Kind.COMMIT)  # SQLite, with no BEGIN before it.
        if watch.hold and watch.hold.before(self, pooled, statement, source, is_views):
            return True
        if statement.kind in ENDINGS:
            self._before_ending(statement, is_views)
        elif statement.kind in WRITES or statement.kind is Kind.QUERY:
            (self._before_views if is_views else self._before_others)(statement, source)
        else:
            self._follow_savepoints(statement)
        return False

    def _before_views(self, statement: Statement, source: Any) -> None:
        watch, dialect, is_write = self._watch, self._dialect, statement.kind in WRITES
        if not is_write and watch.has_written and is_plain_read(statement, source):
            return  # The record is in, so this could add no more than a line to a case.
        if dialect.commits_at_once(self.raw, statement.verb if is_write else "SELECT"):
            if watch.is_all_or_nothing:
                return
            # An open transaction may hold a lock that keeps us from adding a table to the record.
            is_listed = is_write and not dialect.driver.in_transaction(self.raw)
            watch.recorder.before_commit({statement.table: []} if is_listed else {})
            if not self._commits_at_once:
                self._commits_at_once, self._detector = True, None
        elif is_write and (table := self.site.table_without_transactions(self.raw, statement)):
            self._commit_ahead({table: []})
        if self._detector is None and self.written is None:
            # An insert is sure enough to write that a round trip on the question would be wasted.
            is_sure = dialect.detection_is_costly and statement.verb == "INSERT"
            self._detector = (lambda: True) if is_sure else self._new_detector()
        if is_write:
            self._last = statement, source
        self._before_any(statement)

    def _before_others(self, statement: Statement, source: Any) -> None:
        if statement.kind in WRITES:
            self.settle()  # The last moment at which the database can tell the two apart.
            self._has_earlier_writes = True
            if self.written is not None:
                self._before_any(statement)

    def _before_any(self, statement: Statement) -> None:
        if statement.kind is Kind.ROUTINE:
            watch, written = self._watch, merged(self.written, {statement.table: []})
            # Held, the record can wait in the transaction: no other connection will want it.
            pooled = self.pooled if watch.is_all_or_nothing else None
            if (record := watch.recorder.before_commit(written, joins=bool(pooled))) and pooled:
                with watch.database.translating(pooled):
                    watch.recorder.join(pooled, record)
            self.send("SAVEPOINT flask_idem_routine")
            self._is_in_routine = True

    def _before_ending(self, statement: Statement, is_views: bool) -> None:
        if statement.kind is Kind.SELF_COMMITTING and is_views:
            self._commit_ahead(merged(self.written, {statement.table: []}))
        elif statement.kind is not Kind.ROLLBACK and self.has_written():
            self._commit_ahead(merged(self.written))
        self._takes_record &= not self._dialect.commits_implicitly
        self._end_transaction()

    def _commit_ahead(self, written: Written) -> None:
        self._watch.recorder.before_commit(written)
        self._watch.recorder.after_commit(written)

    def _follow_savepoints(self, statement: Statement) -> None:
        if statement.kind is Kind.SAVEPOINT:
            self._savepoints[statement.savepoint] = self.written
            if not self._dialect.driver.in_transaction(self.raw) and self._dialect.single_writer:
                self._outermost_savepoint = statement.savepoint
        elif statement.kind is Kind.RELEASE:
            self._savepoints.pop(statement.savepoint, None)
        elif statement.kind is Kind.ROLLBACK_TO and self.written is not None:
            self.written = self._savepoints.get(statement.savepoint, self.written)
            self._detector = self._detector or (lambda: True)

    def _send_for_app(
        self, pooled: PoolProxiedConnection, sql: str, cursor: Any, run: Callable[[], Any]
    ) -> Any:
        if not (self._shadows.covers(pooled) and pooled.is_valid):
            return run()
        if sql == "SCRIPT":  # sqlite3's executescript commits, and then autocommits.
            self.before(pooled, "COMMIT", cursor)
        if self.before(pooled, sql, cursor):
            return cursor
        try:
            return run()
        except Exception as error:
            self.failed(error)
            raise

    def failed(self, error: BaseException) -> None:
        self._last, self._has_erred = None, True
        self._watch.failed(self, error)

    # What has been written

    def expect_unseen_writes(self) -> None:
        """Where asking costs nothing until the commit, we also catch what bypasses the pool."""
        watch, dialect = self._watch, self._dialect
        if (
            watch.is_in_view
            and self._detector is None
            and not (watch.has_written or dialect.detection_is_costly or self._has_earlier_writes)
            and self.pooled is not None
            and not dialect.driver.autocommits(self.raw)
        ):
            self._detector = self._new_detector()

    def _new_detector(self) -> Detector:
        try:
            return self._dialect.detector(self.raw, has_earlier_writes=self._has_earlier_writes)
        except Exception:
            return lambda: True  # The view's own statement will meet the same error.

    def _catch_up(self) -> None:
        """Take in what the last statement did, which no event tells us."""
        if self._last is not None:
            (statement, source), self._last = self._last, None
            if source.rowcount != 0:
                keys = inserted_keys(source) if is_context(source) else []
                self.written = merged(self.written, {statement.table: keys})
        if self._is_in_routine:
            self._is_in_routine = False
            try:
                self.send("RELEASE SAVEPOINT flask_idem_routine")
            except Exception:
                self._found_committed()
        elif self.written is not None and (self._commits_at_once or self._has_ended_unseen()):
            self._found_committed()

    def _has_ended_unseen(self) -> bool:
        is_open = self._has_erred or self.pooled is None
        return not (is_open or self._dialect.driver.in_transaction(self.raw))

    def _found_committed(self) -> None:
        written = merged(self.written)
        self.begin_afresh()
        self._watch.committed_unseen(self, written)

    def settle(self) -> None:
        """Ask the database what is in doubt. If it cannot say, the view wrote."""
        self._catch_up()
        if self._detector is None or self.written is not None:
            return
        if self.pooled is None:
            wrote = self._commits_at_once
        elif self._dialect.driver.has_failed(self.raw) or self._dialect.driver.is_busy(self.raw):
            return
        else:
            wrote = True
            with suppress(Exception):
                wrote = self._detector()
        self._detector = None
        if wrote:
            self.written = {}
            self._catch_up()

    def has_written(self, *, ask: bool = True) -> bool:
        """Whether the view has writes in the open transaction. Without asking, doubt is a yes."""
        if ask or self._commits_at_once:
            self.settle()
        self._catch_up()
        if self.pooled is None:
            return False
        is_in_doubt = self._detector is not None and self._dialect.driver.in_transaction(self.raw)
        return self.written is not None or is_in_doubt

    # The end of a transaction

    def commit(self, pooled: PoolProxiedConnection, commit: Callable[[], None]) -> None:
        hold = self._watch.hold
        if hold and hold.takes_commit(self, pooled):
            return
        # Once the record is in, it is not worth a question to keep a case's account complete.
        if self._watch.is_recorded and not (self._watch.is_answered or self._commits_at_once):
            self._detector = None
        if self.has_written() and not self._dialect.driver.has_failed(self.raw):
            self.commit_with_record(pooled, merged(self.written), commit)
        else:
            # PostgreSQL turns the commit of an aborted transaction into a rollback, silently.
            self._watch.has_failed_writes |= self.written is not None and not self._watch.is_in_view
            commit()
            self._end_transaction()

    def commit_with_record(
        self, pooled: PoolProxiedConnection, written: Written, commit: Callable[[], None]
    ) -> None:
        watch, recorder, driver = self._watch, self._watch.recorder, self._dialect.driver
        carried, is_sent = None, False
        with recorder.lock:
            # A transaction that is older than the record may be unable to see it.
            joins = self._takes_record and self._version == recorder.version
            try:
                watch.raise_if_doomed()
                is_last = watch.is_answered and not watch.has_uncommitted_writes(besides=self)
                if carried := recorder.before_commit(written, joins=joins, is_last=is_last):
                    # Unless it is the driver's own, ``commit`` has something to do first.
                    is_plain = driver.shares_a_trip and commit == self.raw.commit
                    is_sent = is_plain and recorder.has_no_record
                    recorder.join(pooled, carried, and_commit=is_sent)
                is_sent = True
                commit()
            except BaseException as error:
                if is_sent and not driver.has_failed(self.raw):
                    self._commit_failed(error, written, carried)
                else:
                    self._record_failed()
                raise
            recorder.after_commit(written, carried)
        self._end_transaction()

    def _record_failed(self) -> None:
        watch = self._watch
        watch.has_failed_writes |= not watch.is_in_view
        # SQLAlchemy takes a failed commit to have ended its transaction.
        if watch.enclosing() is None:
            with suppress(Exception):
                self.raw.rollback()
        self._end_transaction(is_lost=True)

    def _commit_failed(
        self, error: BaseException, written: Written, carried: Record | None
    ) -> None:
        if self.site.leaves_doubt(error):
            self._watch.recorder.after_commit(written, carried, is_certain=False)
        self.failed(error)
        if not self._dialect.single_writer:  # SQLite alone leaves the transaction open.
            self._end_transaction(is_lost=True)

    def _rollback(self, pooled: PoolProxiedConnection, rollback: Callable[[], None]) -> None:
        hold = self._watch.hold
        if not (hold and hold.takes_rollback(self, pooled)):
            self.roll_back(rollback)

    def roll_back(self, rollback: Callable[[], None]) -> None:
        if self._commits_at_once:
            self.settle()
        self._catch_up()
        written = self.written
        try:
            rollback()
            if written is not None and self._dialect.rollback_left_writes(self.raw):
                self._found_committed()
        finally:
            self._end_transaction(is_lost=written is not None)

    def _end_transaction(self, *, is_lost: bool = False) -> None:
        if is_lost:
            self._watch.lose_writes()
        self.begin_afresh()
        self.expect_unseen_writes()
