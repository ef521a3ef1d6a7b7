"""Holds the view's commits back, for ``atomic=True`` and for the length of a step."""

from collections.abc import Callable
from typing import NoReturn

from sqlalchemy.orm import Session
from sqlalchemy.pool import PoolProxiedConnection

from ..database.failures import ConnectionLost, Failure
from ..errors import UsageError
from ..storage.records import Written
from .changes import has_unflushed_changes
from .connection import TrackedConnection, merged
from .fatal import FatalError
from .pin import Pin
from .sessions import RequestSession
from .statements import ENDINGS, WRITES, Kind, Statement

#: Commits the main connection's writes with the record, by calling the function that it is given.
RealCommit = Callable[[Written, Callable[[], None]], None]

_LAST_COMMIT = "SAVEPOINT flask_idem_last_commit"

ROLLED_BACK = (
    "The database has already rolled back this request's transaction, so its writes are gone."
    " Let database errors propagate, or run a statement that may fail under"
    " begin_nested()."
)
_ENDED = (
    "This would end the request's transaction before its response is stored. Use"
    " the session's commit() and rollback(), choose an isolation level before the first"
    " commit and keep MySQL's DDL out of the view, or remove atomic=True."
)
_ENDED_UNSEEN = (
    "A stored procedure or the driver has ended the request's transaction, and that cannot be"
    " undone. Take the transaction control out of it, or remove atomic=True."
)
_ESCAPED = (
    "This write would escape the request's transaction through another bind, connection or"
    " session, and could not be undone. Write through {}, move it to attempt.on_commit(),"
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
    """Emulates the view's commits and rollbacks inside one real transaction.

    Nothing is held until the request's session commits a write of the view's. That commit, and each
    one after it, sends nothing. A savepoint is set when the view next does more than a plain read,
    and a rollback returns to it. The attempt then commits or undoes it all.

    Each savepoint is released before the next one and before the real commit. That fails if
    something has ended the transaction unseen, so a lost write is never mistaken for a held one.

    A strict hold refuses whatever could not be undone. Any other lets it commit as usual.
    ``on_commit`` is called for each held commit, in place of the session's listeners.
    """

    def __init__(
        self,
        session: RequestSession,
        fatal: FatalError,
        on_commit: Callable[[Session], None],
        *,
        is_strict: bool,
    ) -> None:
        self.is_strict = is_strict
        self._session = session
        self._escaped = _ESCAPED.format(session.sessions.name)
        self._fatal = fatal
        self._on_commit = on_commit
        self._pin: Pin | None = None
        #: Whether commits are held whose transaction is still open, and what they wrote.
        self._has_commits = False
        self._written: Written = {}
        #: Whether a savepoint marks the last held commit, and whether any savepoint is still set.
        self._is_marked = self._has_savepoint = False
        #: An error after which only a successful rollback shows that the transaction is alive.
        self._abort: BaseException | None = None

    @property
    def is_holding(self) -> bool:
        return self._pin is not None

    def _holds(self, connection: TrackedConnection) -> bool:
        return self._pin is not None and self._pin.raw is connection.raw

    # What the view does

    def before_statement(
        self,
        connection: TrackedConnection,
        pooled: PoolProxiedConnection,
        statement: Statement,
        *,
        is_by_view: bool,
        is_plain_read: bool,
    ) -> bool:
        """Prepare for a statement or refuse it. Return whether to skip it."""
        kind, is_main = statement.kind, pooled is self._session.pooled
        if is_main and (kind in WRITES or kind is Kind.SAVEPOINT):
            connection.dialect.begin(connection.raw)
        if self.is_strict and is_by_view:
            self._refuse_what_cannot_be_undone(connection, statement, is_main)
        if is_main and kind is Kind.ROLLBACK_TO:
            self._abort = None
        if not self._holds(connection):
            return False
        if kind is Kind.BEGIN:
            return True  # SQLite apps send their own, and the first is open still.
        if kind in ENDINGS:
            self._refuse(_ENDED)
        if is_main:
            self.check()
            # Most views only read after their commit, and a read leaves nothing to roll back.
            if not (self._is_marked or is_plain_read):
                self._release_savepoint(connection)
                connection.dialect.send(connection.raw, _LAST_COMMIT)
                self._is_marked = self._has_savepoint = True
        return False

    def before_write_elsewhere(self) -> None:
        """Refuse, if strict, a write of the view's on another connection of the app's."""
        if self.is_strict:
            self._refuse(self._escaped)

    def _refuse_what_cannot_be_undone(
        self, connection: TrackedConnection, statement: Statement, is_main: bool
    ) -> None:
        if statement.kind in WRITES and not is_main:
            self._refuse(self._escaped)
        if statement.kind in ENDINGS and is_main:
            self._refuse(_ENDED)
        if statement.kind in WRITES:
            if connection.dialect.commits_at_once(connection.raw, statement.verb):
                self._refuse(_AUTOCOMMIT)
            if table := connection.table_without_transactions(statement):
                self._refuse(_NO_ROLLBACK.format(table))

    def _release_savepoint(self, connection: TrackedConnection) -> None:
        # PostgreSQL keeps a lock for each open savepoint, and has room for only so many.
        if self._has_savepoint:
            self._has_savepoint = False
            try:
                connection.dialect.send(connection.raw, f"RELEASE {_LAST_COMMIT}")
            except Exception as error:
                self._fatal.throw(_lost_transaction_error(connection, error, _ENDED_UNSEEN))

    def takes_commit(self, connection: TrackedConnection, pooled: PoolProxiedConnection) -> bool:
        """Hold this commit if it should be held, and return whether it was."""
        if pooled is not self._session.pooled:
            if self._would_end_our_transaction(connection):
                return True
            if self.is_strict and connection.has_writes:
                pooled.rollback()
                self._refuse(self._escaped)
            return False
        if not (connection.has_writes or self.is_holding):
            return False
        self.check()
        self._has_commits = True
        self._written = merged(self._written, connection.transaction.written)
        self._pinned().defer_listeners(self._on_commit)
        self._is_marked = False
        connection.forget_writes()
        return True

    def takes_rollback(self, connection: TrackedConnection, pooled: PoolProxiedConnection) -> bool:
        """Go back to the last held commit if there is one, and return whether there was."""
        if pooled is not self._session.pooled:
            return self._would_end_our_transaction(connection)
        abort, self._abort = self._abort, None
        if not self.is_holding:
            return False
        try:
            if self._is_marked:
                connection.dialect.send(connection.raw, f"ROLLBACK TO {_LAST_COMMIT}")
            elif abort:
                raise abort
        except Exception as error:
            # Not raised here, where it would hide the error that the view is rolling back from.
            self._fatal.keep(
                _lost_transaction_error(
                    connection, abort or error, ROLLED_BACK if abort else _ENDED_UNSEEN
                )
            )
        connection.forget_writes()
        return True

    def _is_main(self, connection: TrackedConnection) -> bool:
        main = self._session.pooled
        return main is not None and main.dbapi_connection is connection.raw

    def _would_end_our_transaction(self, connection: TrackedConnection) -> bool:
        """Tell whether another checkout shares our transaction, as on SQLite in memory."""
        return self._is_main(connection) and (self.is_holding or connection.has_writes)

    def statement_failed(self, connection: TrackedConnection, error: BaseException) -> None:
        has_work = self.is_holding or connection.transaction.has_written
        if has_work and self._is_main(connection):
            is_gone = not connection.driver.in_transaction(connection.raw)
            if is_gone or connection.dialect.aborts_transaction(error):
                self._abort = error

    def check_transaction(self, connection: TrackedConnection, has_ended: bool) -> Written | None:
        """If the held transaction has ended unseen, return the writes that it held.

        ``has_ended`` says that this connection's transaction has ended with writes of the view's
        that we had not seen commit.
        """
        is_holding = self._has_commits and self._abort is None and self._holds(connection)
        is_lost = is_holding and connection.has_ended_unseen
        if is_lost or (has_ended and self.is_strict and not connection.transaction.is_autocommit):
            self._fatal.keep(UsageError(_ENDED_UNSEEN))
        return self._forget_commits() if is_lost else None

    def _forget_commits(self) -> Written:
        written, self._written = self._written, {}
        self._has_commits = self._is_marked = self._has_savepoint = False
        return written

    def check(self) -> None:
        """Raise if what is held can no longer be committed."""
        self._fatal.check()
        if self._pin is not None and not self._pin.pooled.is_valid:
            self._fatal.throw(ConnectionLost())
        if self._abort is not None:
            self._fatal.throw(UsageError(ROLLED_BACK), self._abort)

    def _refuse(self, message: str) -> NoReturn:
        self._fatal.throw(UsageError(message))

    def _pinned(self) -> Pin:
        if self._pin is None:
            assert self._session.connection is not None
            self._pin = Pin(self._session, self._session.connection, lambda: self._refuse(_ENDED))
        return self._pin

    # What the attempt does

    def commit(self, main: TrackedConnection, real_commit: RealCommit) -> None:
        """Really commit what the view has committed."""
        self._discard_uncommitted(self._pinned(), main)
        self._release_savepoint(main)
        real_commit(self._forget_commits(), main.raw.commit)
        self._take_pin().release(is_committed=True)

    def _discard_uncommitted(self, pin: Pin, connection: TrackedConnection) -> None:
        session = self._session.get()
        if (root := session.get_transaction()) is not None:
            only_read = not (self._is_marked or has_unflushed_changes(session))
            if only_read and session.is_active and not session.in_nested_transaction():
                root.close()  # Unlike a rollback, this leaves the objects that were read loaded.
            else:
                session.rollback()
        if pin.connection.in_transaction():
            pin.connection.rollback()
        elif connection.has_writes:
            pin.pooled.rollback()  # For a raw cursor, of which SQLAlchemy knows nothing.
        self.check()

    def undo(self) -> None:
        """Really roll back what is held."""
        if self._pin is not None:
            self._take_pin().release(is_committed=False)

    def close(self) -> None:
        """Let the view's commits be real from now on."""

    def _take_pin(self) -> Pin:
        """Forget what is held, and return the pin for the caller to release."""
        pin, self._pin, self._abort = self._pinned(), None, None
        self._forget_commits()
        return pin


def _lost_transaction_error(
    connection: TrackedConnection, cause: BaseException, message: str
) -> Exception:
    is_outage = connection.dialect.failure(cause) is Failure.OUTAGE
    loss = ConnectionLost() if is_outage else UsageError(message)
    loss.__cause__ = cause
    return loss
