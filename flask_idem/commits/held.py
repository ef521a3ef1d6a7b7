"""Held commits, for ``atomic=True`` and for the length of a step."""

from collections.abc import Callable
from typing import Any, NoReturn

from sqlalchemy.orm import Session
from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from ..storage.failures import ConnectionLost, Failure
from ..storage.records import Written
from .connection import WatchedConnection
from .pin import Pin
from .real import commit_with_record
from .sessions import has_unflushed_changes
from .statements import ENDINGS, WRITES, Kind, Statement, is_plain_read
from .watch import Watch
from .written import merged

_LAST_COMMIT = "SAVEPOINT flask_idem_last_commit"

ROLLED_BACK = (
    "The database has already rolled back this request's transaction, so its writes are gone."
    " Let database errors propagate, or run a statement that may fail under"
    " db.session.begin_nested()."
)
_ENDED = (
    "This would end the request's transaction before its response is stored. Use"
    " db.session.commit() and db.session.rollback(), choose an isolation level before the first"
    " commit and keep MySQL's DDL out of the view, or remove atomic=True."
)
_ENDED_UNSEEN = (
    "A stored procedure or the driver has ended the request's transaction, and that cannot be"
    " undone. Take the transaction control out of it, or remove atomic=True."
)
_ESCAPED = (
    "This write would escape the request's transaction through another bind, connection or"
    " session, and could not be undone. Write through db.session, move it to attempt.on_commit(),"
    " mark it as deliberate with attempt.outside_transaction(), or remove atomic=True."
)
_AUTOCOMMIT = (
    "The connection is in AUTOCOMMIT mode, so the view's writes cannot wait for its response."
    " Remove that isolation_level, or remove atomic=True."
)
_NO_ROLLBACK = (
    "The table {} ignores a rollback, so a write to it cannot wait for the response. Convert it to"
    " InnoDB, or remove atomic=True."
)


class Hold:
    """Plays the view's commits and rollbacks inside one real transaction.

    Nothing is held until the request's session commits a write of the view's. That commit, and each
    one after it, only marks a spot. A savepoint is set there when the view next does more than a
    plain read, and a rollback returns to it. The attempt then commits or undoes it all.

    A strict hold refuses whatever could not be undone. Any other lets it commit as usual.
    """

    def __init__(
        self, watch: Watch, on_commit: Callable[[Session], None], *, is_strict: bool
    ) -> None:
        self.is_strict = is_strict
        self._watch = watch
        self._on_commit = on_commit
        self._pin: Pin | None = None
        self._written: Written = {}
        #: Whether the last commit's spot has a savepoint, and whether any spot still has one.
        self._is_marked = self._has_savepoint = False
        #: An error after which only a successful rollback shows that the transaction is alive.
        self._abort: BaseException | None = None

    @property
    def is_holding(self) -> bool:
        return self._pin is not None

    def _holds(self, connection: WatchedConnection) -> bool:
        return self._pin is not None and self._watched is connection

    # What the view does

    def before(
        self,
        connection: WatchedConnection,
        pooled: PoolProxiedConnection,
        statement: Statement,
        source: Any,
        is_views: bool,
    ) -> bool:
        """Returns whether to skip the statement."""
        dialect, raw, kind = connection.site.dialect, connection.raw, statement.kind
        is_main = self._watch.is_main(pooled)
        if is_main and (kind in WRITES or kind is Kind.SAVEPOINT):
            dialect.begin(raw)
        if self.is_strict and is_views:
            self._refuse_escapes(connection, statement, is_main)
        if is_main and kind is Kind.ROLLBACK_TO:
            self._abort = None
        if not self._holds(connection):
            return False
        if kind is Kind.BEGIN:
            return True  # SQLite apps send their own, and the first is open still.
        if kind in ENDINGS:
            self._refuse(_ENDED)
        if is_main:
            self._check()
            # Most views only read after their commit, and a read leaves nothing to roll back.
            if not self._is_marked and not is_plain_read(statement, source):
                self._mark(connection)
        return False

    def _refuse_escapes(
        self, connection: WatchedConnection, statement: Statement, is_main: bool
    ) -> None:
        if statement.kind in WRITES and not is_main:
            self._refuse(_ESCAPED)
        if statement.kind in ENDINGS and is_main:
            self._refuse(_ENDED)
        if statement.kind in WRITES:
            if connection.site.dialect.commits_at_once(connection.raw, statement.verb):
                self._refuse(_AUTOCOMMIT)
            if table := connection.site.table_without_transactions(connection.raw, statement):
                self._refuse(_NO_ROLLBACK.format(table))

    def _mark(self, connection: WatchedConnection) -> None:
        # PostgreSQL keeps a lock for each open savepoint, and has room for only so many.
        if self._has_savepoint:
            connection.send(f"RELEASE {_LAST_COMMIT}")
        connection.send(_LAST_COMMIT)
        self._is_marked = self._has_savepoint = True

    def takes_commit(self, connection: WatchedConnection, pooled: PoolProxiedConnection) -> bool:
        watch = self._watch
        if not watch.is_main(pooled):
            if self._shares_the_work(connection):
                return True
            if self.is_strict and connection.has_written():
                connection.roll_back(connection.raw.rollback)
                self._refuse(_ESCAPED)
            return False
        wrote = connection.has_written()
        if not (wrote or self.is_holding):
            return False
        self._check()
        self._written = merged(self._written, connection.evidence.written)
        self.pin().defer_listeners(self._on_commit)
        self._is_marked = False
        connection.begin_afresh(has_earlier_writes=True)
        return True

    def takes_rollback(self, connection: WatchedConnection, pooled: PoolProxiedConnection) -> bool:
        if not self._watch.is_main(pooled):
            return self._shares_the_work(connection)
        abort, self._abort = self._abort, None
        if not self.is_holding:
            return False
        connection.has_written(ask=False)  # A procedure's savepoint is looked for before it goes.
        try:
            if self._is_marked:
                connection.send(f"ROLLBACK TO {_LAST_COMMIT}")
            elif abort:
                raise abort
        except Exception as error:
            # Not raised here, where it would hide the error that the view is rolling back from.
            self._watch.doom(self._loss(abort or error))
        connection.begin_afresh(has_earlier_writes=True)
        return True

    def _shares_the_work(self, connection: WatchedConnection) -> bool:
        """SQLite in memory has one connection, and its other users must not end our work."""
        main = self._watch.main
        is_shared = main is not None and main[1].dbapi_connection is connection.raw
        return is_shared and (self.is_holding or connection.has_written())

    def failed(self, connection: WatchedConnection, error: BaseException) -> None:
        main, dialect = self._watch.main, connection.site.dialect
        has_work = self.is_holding or connection.evidence.written is not None
        if has_work and main is not None and main[1].dbapi_connection is connection.raw:
            is_gone = not dialect.driver.in_transaction(connection.raw)
            if is_gone or dialect.aborts_transaction(error):
                self._abort = error

    def committed_unseen(self, connection: WatchedConnection, written: Written) -> Written:
        if self.is_strict:
            self._watch.doom(UsageError(_ENDED_UNSEEN))
        if not self._holds(connection):
            return written
        self._is_marked = self._has_savepoint = False
        return merged(self._written, written)

    def _check(self) -> None:
        self._watch.raise_if_doomed()
        if self._pin is not None and self._watched.pooled is None:
            self._watch.fail(ConnectionLost())
        if self._abort is not None:
            self._watch.fail(UsageError(ROLLED_BACK), self._abort)

    def _loss(self, cause: BaseException) -> Exception:
        assert self._pin is not None
        is_outage = self._watched.site.dialect.failure(cause) is Failure.OUTAGE
        loss = (ConnectionLost if is_outage else UsageError)(ROLLED_BACK)
        loss.__cause__ = cause
        return loss

    def _refuse(self, message: str) -> NoReturn:
        self._watch.fail(UsageError(message))

    # What the attempt does

    def pin(self) -> Pin:
        """Keep the session on its main connection, whose transaction is now ours to end."""
        if self._pin is None:
            watch = self._watch
            if watch.main is None or not watch.main[1].is_valid:
                watch.sessions.current().connection(bind_arguments={"bind": watch.engine})
            assert watch.main is not None
            self._watched = watch.connection(watch.site, watch.main[1])
            self._pin = Pin(watch.session, watch.main[0], lambda: self._refuse(_ENDED))
        return self._pin

    def commit(self) -> None:
        """Really commit what the view has committed, with the record."""
        pin = self.pin()
        self._discard_uncommitted(pin)
        with self._watch.database.translating(pin.pooled):
            commit_with_record(self._watched, pin.pooled, self._written, self._watched.raw.commit)
        self._let_go().release(is_committed=True)

    def _discard_uncommitted(self, pin: Pin) -> None:
        session = self._watch.sessions.current()
        if (root := session.get_transaction()) is not None:
            only_read = not (self._is_marked or has_unflushed_changes(session))
            if only_read and session.is_active and not session.in_nested_transaction():
                root.close()  # Unlike a rollback, this leaves the objects that were read loaded.
            else:
                session.rollback()
        if pin.connection.in_transaction():
            pin.connection.rollback()
        elif self._watched.has_written(ask=False):
            pin.pooled.rollback()  # For a raw cursor, of which SQLAlchemy knows nothing.
        self._check()

    def undo(self) -> None:
        """Really roll back what is held."""
        if self._pin is not None:
            self._let_go().release(is_committed=False)

    def close(self) -> None:
        """The view's commits are real from now on."""

    def _let_go(self) -> Pin:
        pin, self._pin = self.pin(), None
        self._written, self._abort = {}, None
        self._is_marked = self._has_savepoint = False
        return pin
