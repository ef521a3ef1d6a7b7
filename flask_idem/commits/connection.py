"""Following one connection's statements, and the ends of its transactions."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from sqlalchemy.pool import PoolProxiedConnection

from ..storage.dialects import Detector
from ..storage.failures import ConnectionLost, Failure
from ..storage.records import Written
from .authors import Writer
from .evidence import Evidence, assume_a_write
from .real import commit_with_record
from .shadows import Shadows, reporting_methods
from .site import Site
from .statements import ENDINGS, WRITES, Kind, Statement, is_plain_read, read_statement
from .written import merged

if TYPE_CHECKING:
    from .watch import Watch

_ROUTINE = "SAVEPOINT flask_idem_routine"


class WatchedConnection:
    """One of the driver's connections, while the request has it checked out.

    SQLAlchemy's events announce its statements, from which we gather ``Evidence``. No event tells
    of a commit on the pooled connection, or of how any commit ended, so there ``commit`` and
    ``rollback`` are shadowed until the attempt ends. They stay real, unless the watch has a hold.

    A statement that may commit by itself gives no such chance, so the record commits ahead of it.
    """

    def __init__(self, watch: "Watch", site: Site, raw: Any) -> None:
        self.watch = watch
        self.site = site
        self.raw = raw
        self.shadows = Shadows()
        self._dialect, self._driver = site.dialect, site.dialect.driver
        #: After an implicit commit, tables may be locked and ours not among them.
        self._reaches_our_table = site.identity is watch.engine.dialect
        self.evidence = Evidence(watch.version, bool(watch.enclosing()))

    def begin_afresh(self, *, has_earlier_writes: bool = False) -> None:
        """With ``has_earlier_writes`` the real transaction goes on, and only our account ends."""
        watch, earlier = self.watch, self.evidence
        self.evidence = Evidence(watch.version, has_earlier_writes or bool(watch.enclosing()))
        self.evidence.has_reservation = has_earlier_writes and earlier.has_reservation

    def send(self, sql: str) -> None:
        self._dialect.send(self.raw, sql)

    # Taking the connection on, and letting it go

    @property
    def pooled(self) -> PoolProxiedConnection | None:
        """``None`` once it is back in the pool, where it is some other thread's to use."""
        for pooled in self.shadows:
            if pooled.is_valid:
                return pooled
        return None

    def adopt(self, pooled: PoolProxiedConnection) -> None:
        if self.shadows and self.pooled is None:
            self.release()
            self.begin_afresh()
        methods = reporting_methods(self.raw, self._driver, partial(self._send_for_app, pooled))
        methods["commit"] = partial(self.commit, pooled, pooled.commit)
        methods["rollback"] = partial(self._rollback, pooled, pooled.rollback)
        self.shadows.cast(pooled, methods)
        self.expect_unseen_writes()

    def release(self) -> None:
        self._catch_up()
        self.shadows.lift()

    # Statements

    def before(self, pooled: PoolProxiedConnection, sql: str, source: Any) -> bool:
        """``source`` is the statement's context or raw cursor. Returns whether to skip it."""
        watch, statement = self.watch, read_statement(sql, self._dialect)
        if not self.evidence.is_repeating(source):
            self._catch_up()
        is_views = watch.is_views(pooled, statement)
        if (
            statement.kind is Kind.RELEASE
            and statement.savepoint == self.evidence.outermost_savepoint
        ):
            statement = statement._replace(kind=Kind.COMMIT)
        if watch.hold and watch.hold.before(self, pooled, statement, source, is_views):
            return True
        if statement.kind in ENDINGS:
            self._before_ending(statement, is_views)
        elif statement.kind not in WRITES and statement.kind is not Kind.QUERY:
            self._before_savepoint(statement)
        elif is_views:
            self._before_views(statement, source)
        elif statement.kind in WRITES:
            self._before_others_write(statement)
        return False

    def _before_views(self, statement: Statement, source: Any) -> None:
        watch, dialect, evidence = self.watch, self._dialect, self.evidence
        is_write = statement.kind in WRITES
        if not is_write and watch.has_written and is_plain_read(statement, source):
            return  # The record is in, so this could add no more than a line to a case.
        if dialect.commits_at_once(self.raw, statement.verb if is_write else "SELECT"):
            if watch.is_all_or_nothing:
                return
            # An open transaction may hold a lock that keeps us from adding a table to the record.
            is_listed = is_write and not self._driver.in_transaction(self.raw)
            watch.recorder.record_ahead({statement.table: []} if is_listed else {})
            if not evidence.commits_at_once:
                evidence.commits_at_once, evidence.detector = True, None
        elif is_write and (table := self.site.table_without_transactions(self.raw, statement)):
            self._count_as_committed({table: []})
        if evidence.detector is None and evidence.written is None:
            # An insert is sure enough to write that a round trip on the question would be wasted.
            is_sure = dialect.detection_is_costly and statement.verb == "INSERT"
            evidence.detector = assume_a_write if is_sure else self._new_detector()
        if is_write:
            evidence.last_write = statement, source
        if statement.kind is Kind.ROUTINE:
            self._before_routine(statement)

    def _before_others_write(self, statement: Statement) -> None:
        self._settle()  # The last moment at which the database can tell theirs from the view's.
        self.evidence.has_earlier_writes = True
        if statement.kind is Kind.ROUTINE and self.evidence.written is not None:
            self._before_routine(statement)

    def _before_routine(self, statement: Statement) -> None:
        """A savepoint that is gone afterwards shows that the routine has ended the transaction."""
        watch, written = self.watch, merged(self.evidence.written, {statement.table: []})
        # Held, the record can wait in the transaction: no other connection will want it.
        if not (watch.is_all_or_nothing and (pooled := self.pooled)):
            watch.recorder.record_ahead(written)
        elif record := watch.recorder.record_to_carry(written):
            with watch.database.translating(pooled):
                watch.recorder.join(pooled, record)
        self.send(_ROUTINE)
        self.evidence.is_in_routine = True

    def _before_ending(self, statement: Statement, is_views: bool) -> None:
        if statement.kind is Kind.SELF_COMMITTING and is_views:
            self._count_as_committed(merged(self.evidence.written, {statement.table: []}))
        elif statement.kind is Kind.ROLLBACK:
            self._before_rollback()
        elif self.has_written():
            self._count_as_committed(self.evidence.written or {})
        self._reaches_our_table &= not self._dialect.commits_implicitly
        self.end_transaction()

    def _count_as_committed(self, written: Written) -> None:
        self.watch.recorder.record_ahead(written)
        self.watch.recorder.after_commit(written)

    def _before_savepoint(self, statement: Statement) -> None:
        self.evidence.follow_savepoint(statement)
        may_begin = statement.kind is Kind.SAVEPOINT and self._dialect.single_writer
        if may_begin and not self._driver.in_transaction(self.raw):
            self.evidence.outermost_savepoint = statement.savepoint

    def _send_for_app(
        self, pooled: PoolProxiedConnection, sql: str, cursor: Any, run: Callable[[], Any]
    ) -> Any:
        if not (pooled in self.shadows and pooled.is_valid):
            return run()
        try:
            return cursor if self.before(pooled, sql, cursor) else run()
        except Exception as error:
            self.failed(error)
            raise

    def failed(self, error: BaseException) -> None:
        self.evidence.last_write, self.evidence.has_erred = None, True
        self.watch.failed(self, error)

    # What has been written

    def has_written(self, *, ask: bool = True) -> bool:
        """Whether the view has writes in the open transaction. Without asking, doubt is a yes."""
        if ask or self.evidence.commits_at_once:
            self._settle()
        else:
            self._catch_up()
        evidence = self.evidence
        if evidence.written is not None:
            return self.pooled is not None
        return bool(evidence.detector and self.pooled and self._driver.in_transaction(self.raw))

    def expect_unseen_writes(self) -> None:
        """Where asking costs nothing until the commit, we also catch what bypasses the pool."""
        watch, evidence = self.watch, self.evidence
        if (
            not (evidence.detector or evidence.has_earlier_writes or watch.has_written)
            and watch.authors.is_in_view
            and not self._dialect.detection_is_costly
            and self.pooled is not None
            and not self._driver.autocommits(self.raw)
        ):
            evidence.detector = self._new_detector()

    def _new_detector(self) -> Detector:
        has_earlier_writes = self.evidence.has_earlier_writes
        try:
            return self._dialect.detector(self.raw, has_earlier_writes=has_earlier_writes)
        except Exception:
            return assume_a_write  # The view's own statement will meet the same error.

    def _settle(self) -> None:
        """Ask the database what is in doubt, if it can be asked."""
        self._catch_up()
        evidence, driver = self.evidence, self._driver
        if not evidence.is_in_doubt:
            return
        if self.pooled is None:
            evidence.settle(evidence.commits_at_once)
        elif not (driver.has_failed(self.raw) or driver.is_busy(self.raw)):
            evidence.settle(self._ask(evidence.detector or assume_a_write))
        self._catch_up()

    def _ask(self, detector: Detector) -> bool:
        """If the database cannot say, the view wrote."""
        try:
            return detector()
        except Exception as error:
            if self.watch.is_all_or_nothing and self._dialect.failure(error) is Failure.OUTAGE:
                # Or the view would be blamed for a write that it may never have made.
                self.watch.doom(ConnectionLost())
            return True

    def _catch_up(self) -> None:
        """Take in what the last statement did, which may have been to commit."""
        evidence = self.evidence
        evidence.count_last_write()
        if evidence.is_in_routine:
            evidence.is_in_routine = False
            try:
                self.send(f"RELEASE {_ROUTINE}")
            except Exception:
                self._found_committed()
        elif evidence.written is not None and (evidence.commits_at_once or self._has_ended()):
            self._found_committed()

    def _has_ended(self) -> bool:
        is_open = self.evidence.has_erred or self.pooled is None
        return not (is_open or self._driver.in_transaction(self.raw))

    def _found_committed(self) -> None:
        written = self.evidence.written or {}
        self.begin_afresh()
        self.watch.committed_unseen(self, written)

    # The end of a transaction

    @property
    def can_carry_record(self) -> bool:
        return self._reaches_our_table and self.evidence.version == self.watch.version

    def commit(self, pooled: PoolProxiedConnection, commit: Callable[[], None]) -> None:
        watch = self.watch
        if watch.hold and watch.hold.takes_commit(self, pooled):
            return
        # Once the record is in, it is not worth a question to keep a case's account complete.
        if watch.is_recorded and not (watch.is_answered or self.evidence.commits_at_once):
            self.evidence.detector = None
        if self.has_written() and not self._driver.has_failed(self.raw):
            commit_with_record(self, pooled, self.evidence.written or {}, commit)
            return
        # PostgreSQL turns the commit of an aborted transaction into a rollback, silently.
        if self.evidence.written is not None and not watch.authors.is_in_view:
            watch.has_failed_writes = True
        self.renew_joined_lease(pooled)
        commit()
        self.end_transaction()

    def renew_joined_lease(self, pooled: PoolProxiedConnection) -> None:
        """Nothing could renew it while it was uncommitted, and it must not commit lapsed."""
        renew = self.watch.renew_lease
        if renew and self.evidence.has_reservation and not self._driver.has_failed(self.raw):
            renew(pooled)

    def _rollback(self, pooled: PoolProxiedConnection, rollback: Callable[[], None]) -> None:
        hold = self.watch.hold
        if not (hold and hold.takes_rollback(self, pooled)):
            self.roll_back(rollback)

    def _before_rollback(self) -> None:
        """What has committed by itself will stand, so the doubt about it must not be dropped."""
        if self.evidence.commits_at_once:
            self._settle()
        self._catch_up()

    def roll_back(self, rollback: Callable[[], None]) -> None:
        self._before_rollback()
        has_written = self.evidence.written is not None
        had_reservation = self.evidence.has_reservation
        try:
            rollback()
            if has_written and self._dialect.rollback_left_writes(self.raw):
                self._found_committed()
        finally:
            self.end_transaction(is_lost=has_written)
        if had_reservation and self.watch.renew_lease and self.watch.authors.running is Writer.VIEW:
            self.watch.renew_lease(None)

    def end_transaction(self, *, is_lost: bool = False) -> None:
        if is_lost:
            self.watch.lose_writes()
        self.begin_afresh()
        self.expect_unseen_writes()
