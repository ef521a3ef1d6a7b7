"""Whose writes are whose, across all the connections and sessions of one request."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from typing import TYPE_CHECKING, NoReturn, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from ..storage.database import Database, Via
from ..storage.pool import Work
from ..storage.records import Written
from .real import Recorder, WatchedConnection
from .sessions import Changes, Sessions, current_context, has_unflushed_changes, unflushed_changes
from .site import Site
from .statements import WRITES, Statement

if TYPE_CHECKING:
    from .held import Hold
    from .pin import Pin

T = TypeVar("T")

current_watch: ContextVar["Watch | None"] = ContextVar("watch", default=None)

_DECORATOR_WROTE = (
    "A decorator of this view writes to the database. Under protect() decorators run on replays"
    " too, so each retry would repeat that write. Put @idempotent on the view by hand, above that"
    " decorator, or pass repeat_decorators=True if the write is bookkeeping that may repeat."
)


class Writer(Enum):
    #: Hooks and error handlers, which write for themselves.
    APP = auto()
    #: Decorators that ``protect()`` has left above the gate. They may not write.
    DECORATOR = auto()
    VIEW = auto()


class Watch:
    """Follows one request's statements, and tells the view's writes from the app's own.

    A statement belongs to whoever is running. A flush belongs to whoever made its changes, which
    may be someone else: authentication's are flushed by the view, and the view's by a later hook.
    """

    #: Set when the key is reserved. Until then nothing is the view's.
    recorder: Recorder

    def __init__(self, site: Site, database: Database, sessions: Sessions) -> None:
        self.database = database
        self.engine = database.engine
        self.sessions = sessions
        self.hold: Hold | None = None
        self.pin: Pin | None = None
        self.is_open = self.is_answered = self.has_server_side_cursor = False
        #: Whether writes that the view left uncommitted have gone, and whether by an error.
        self.has_lost_writes = self.has_failed_writes = False
        #: The connection of the request's own session to the main database.
        self.main: tuple[sa.Connection, PoolProxiedConnection] | None = None
        self.site = site
        self._enclosure: sa.RootTransaction | None = None
        self._context = current_context()
        self._connections: dict[int, WatchedConnection] = {}
        self._open_sessions: set[Session] = set()
        #: The unflushed changes that are the app's, and the sessions in which some are the view's.
        self._inherited: dict[Session, Changes] = {}
        self._owing: set[Session] = set()
        self._writer = Writer.APP
        self._flush_writer: Writer | None = None
        self._has_begun = self._is_deliberate = self._is_flushing = False
        self._doom: Exception | None = None

    def start(self, enclosing: sa.Connection | None) -> None:
        """A watch that is never started sees nothing, as suits a request with no key."""
        self.is_open = True
        self._enclosure = enclosing.get_transaction() if enclosing else None
        session = self.sessions.in_transaction()
        if session is not None and session.is_active:
            # It was open before the request, or before we knew that the route is guarded.
            self.session_began(session, session.connection({"bind": enclosing or self.engine}))

    def begin(self, recorder: Recorder) -> None:
        """The gate has let the request through."""
        self.recorder, self._has_begun = recorder, True

    def close(self) -> None:
        self.is_open = False
        for connection in self._connections.values():
            connection.release()
        self._connections.clear()
        if self._has_begun:
            # It refers to this watch, and the cycle would keep the request's body.
            self._has_begun = False
            del self.recorder

    def end_hold(self) -> None:
        hold, self.hold = self.hold, None
        if hold:
            hold.close()

    def roll_back_sessions(self) -> None:
        for session in list(self._open_sessions):
            session.rollback()

    def forget_main_writes(self) -> None:
        """They have been rolled back to a savepoint, which the database's counters do not show."""
        if self.main is not None and self.main[1].is_valid:
            self.connection(self.site, self.main[1]).begin_afresh(has_earlier_writes=True)

    # Who is writing

    @property
    def is_in_view(self) -> bool:
        return self._writer is Writer.VIEW and not self._is_deliberate

    def hand_over(self, writer: Writer) -> None:
        earlier, self._writer = self._writer, writer
        if earlier is writer:
            return
        for session in self._open_sessions - self._owing:
            if not has_unflushed_changes(session):
                continue
            if earlier is Writer.APP:
                self._inherited[session] = unflushed_changes(session)
            elif earlier is Writer.VIEW and not self._is_inherited(session):
                self._owing.add(session)
        for connection in self._connections.values():
            connection.expect_unseen_writes()

    def check_decorators(self) -> None:
        self.raise_if_doomed()
        if self._writer is Writer.DECORATOR and self._has_own_changes():
            self.roll_back_sessions()  # Or a later hook would commit them.
            self.fail(UsageError(_DECORATOR_WROTE))

    @contextmanager
    def deliberately(self) -> Iterator[None]:
        """Writes on any connection but the session's main one are not the view's in this block."""
        earlier, self._is_deliberate = self._is_deliberate, True
        try:
            yield
        finally:
            self._is_deliberate = earlier

    def owns(self, session: Session) -> bool:
        """Whether this is the request's session, or its successor after ``remove()``."""
        return self._context is current_context() and session is self.sessions.existing()

    def is_main(self, pooled: PoolProxiedConnection) -> bool:
        return self.main is not None and self.main[1] is pooled

    def is_views(self, pooled: PoolProxiedConnection, statement: Statement) -> bool:
        writer = self._flush_writer or self._writer
        if writer is Writer.DECORATOR and statement.kind in WRITES:
            self.fail(UsageError(_DECORATOR_WROTE))
        return writer is Writer.VIEW and (not self._is_deliberate or self.is_main(pooled))

    def _is_inherited(self, session: Session) -> bool:
        return session in self._inherited and self._inherited[session] == unflushed_changes(session)

    def _has_own_changes(self) -> bool:
        return any(
            has_unflushed_changes(session) and not self._is_inherited(session)
            for session in self._open_sessions
        )

    # What SQLAlchemy's events tell us

    def connection(self, site: Site, pooled: PoolProxiedConnection) -> WatchedConnection:
        raw = pooled.dbapi_connection
        connection = self._connections.get(id(raw))
        if connection is None:
            connection = self._connections[id(raw)] = WatchedConnection(self, site, raw)
        connection.adopt(pooled)
        return connection

    def session_opened(self, session: Session) -> None:
        self._open_sessions.add(session)

    def session_began(self, session: Session, connection: sa.Connection) -> None:
        self._open_sessions.add(session)
        if connection.dialect is self.engine.dialect and self.owns(session):
            self.main = connection, connection.connection
            self.connection(self.site, connection.connection)

    def flush_began(self, session: Session) -> None:
        self._is_flushing = True
        if session in self._owing:
            self._flush_writer = Writer.VIEW
        elif self._is_inherited(session):
            self._flush_writer = Writer.APP

    def subtransaction_ended(self, session: Session) -> None:
        """A flush runs in one. So does a bulk save, which leaves the session's changes pending."""
        if self._is_flushing:
            self._forget_changes(session)

    def _forget_changes(self, session: Session) -> None:
        self.has_failed_writes |= session in self._owing and not session.is_active
        self._flush_writer, self._is_flushing = None, False
        self._inherited.pop(session, None)
        self._owing.discard(session)

    def session_committed(self, session: Session) -> None:
        if (enclosing := self.enclosing()) and not session.in_nested_transaction():
            pooled = enclosing.connection
            self.connection(self.site, pooled).commit(pooled, lambda: None)

    def session_ended(self, session: Session) -> None:
        if (enclosing := self.enclosing()) and self.owns(session):
            self.connection(self.site, enclosing.connection).roll_back(lambda: None)
        if session in self._owing:
            self.lose_writes()
        self._forget_changes(session)
        self._open_sessions.discard(session)

    def failed(self, connection: WatchedConnection, error: BaseException) -> None:
        if self._writer is not Writer.VIEW and (
            self._flush_writer is Writer.VIEW or connection.written is not None
        ):
            self.has_failed_writes = True
        if self.hold:
            self.hold.failed(connection, error)

    def lose_writes(self) -> None:
        self.has_lost_writes |= self._writer is not Writer.VIEW

    def committed_unseen(self, connection: WatchedConnection, written: Written) -> None:
        if self.hold:
            written = self.hold.committed_unseen(connection, written)
        self.recorder.after_commit(written)

    # What has been written

    @property
    def version(self) -> int:
        return self.recorder.version if self._has_begun else 0

    @property
    def has_written(self) -> bool:
        """Whether the view has committed a write, for real or not."""
        return (self.hold is not None and self.hold.is_holding) or self.is_recorded

    @property
    def is_recorded(self) -> bool:
        """Whether a write has really committed, and with it a record that keeps the key."""
        return self._has_begun and self.recorder.has_written

    @property
    def is_all_or_nothing(self) -> bool:
        return self.hold is not None and self.hold.is_strict

    def has_uncommitted_writes(
        self, *, ask: bool = True, besides: WatchedConnection | None = None
    ) -> bool:
        # Every connection is looked at, since that is how we learn of commits made unseen.
        on_connections = [
            connection.has_written(ask=ask)
            for connection in list(self._connections.values())
            if connection is not besides
        ]
        is_unflushed = self._owing or (self._writer is Writer.VIEW and self._has_own_changes())
        return any(on_connections) or bool(is_unflushed)

    def enclosing(self) -> sa.Connection | None:
        """The connection of a test's transaction, for as long as that encloses the request."""
        return self._enclosure.connection if self._enclosure and self._enclosure.is_active else None

    # Where our own statements go

    def via(self) -> Via:
        """A connection whose transaction our statements must join, if they cannot use our pool."""
        if enclosing := self.enclosing():
            return enclosing.connection
        # On SQLite, its lock would shut a connection of ours out.
        return self._open_transaction() if self.site.dialect.single_writer else None

    @property
    def holds_a_connection_we_need(self) -> bool:
        """Whether a statement that can wait had better wait for the request's teardown."""
        return bool(self.via() or (self.database.is_behind_pooler and self._open_transaction()))

    def run(self, work: Work[T]) -> T:
        """For the gate's statements, which cannot wait, and which are safe in any transaction."""
        database, via = self.database, self.via()
        if via or not database.is_behind_pooler or not (held := self._open_transaction()):
            return database.run(work, via)

        def beside_or_inside(pooled: PoolProxiedConnection) -> T:
            if pooled is held:
                self.connection(self.site, held).begin_afresh(has_earlier_writes=True)
            return work(pooled)

        return database.run_beside(beside_or_inside, held)

    def _open_transaction(self) -> Via:
        driver = self.site.dialect.driver
        for connection in self._connections.values():
            pooled = connection.pooled
            if connection.site is self.site and pooled and driver.in_transaction(connection.raw):
                return pooled
        return None

    # Mistakes

    def fail(self, error: Exception, cause: BaseException | None = None) -> NoReturn:
        """Raise ``error``, and again at each commit and at the end if the view swallows it."""
        self.doom(error)
        raise error from cause or error.__cause__

    def doom(self, error: Exception) -> None:
        self._doom = self._doom or error

    def raise_if_doomed(self) -> None:
        if self._doom is not None:
            raise self._doom
