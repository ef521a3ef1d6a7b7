"""Following the view's writes across all the connections and sessions of one request."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, NoReturn, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from ..storage.database import Database, Via
from ..storage.pool import Work
from ..storage.records import Written
from .authors import Authors, Writer
from .connection import WatchedConnection
from .pin import pin_of
from .real import Recorder
from .sessions import RequestSession, Sessions
from .site import Site
from .statements import WRITES, Statement

if TYPE_CHECKING:
    from .held import Hold

T = TypeVar("T")

current_watch: ContextVar["Watch | None"] = ContextVar("watch", default=None)

_DECORATOR_WROTE = (
    "A decorator of this view writes to the database. Under protect() decorators run on replays"
    " too, so each retry would repeat that write. Put @idempotent on the view by hand, above that"
    " decorator, or pass repeat_decorators=True if the write is bookkeeping that may repeat."
)


class Watch:
    """Hears SQLAlchemy's events for one attempt, and knows what the view has yet to commit.

    ``authors`` says whose each statement is, and a ``WatchedConnection`` what has come of it. The
    ``recorder`` is told of every commit of the view's writes, unless a ``hold`` keeps that back.
    """

    #: Set when the key is reserved. Until then nothing is the view's.
    recorder: Recorder
    #: For a reservation that has joined a transaction. It raises if the key is no longer ours.
    renew_lease: Callable[[Via], None] | None = None
    #: Set before decorators run. With no key, they may write.
    is_keyed: Callable[[], bool]
    hold: "Hold | None" = None
    #: The connection of the request's own session to the main database.
    main: tuple[sa.Connection, PoolProxiedConnection] | None = None
    is_open = is_answered = has_server_side_cursor = False
    #: Whether writes that the view left uncommitted have gone, and whether by an error.
    has_lost_writes = has_failed_writes = False
    _has_begun = False
    _enclosure: sa.RootTransaction | None = None
    _doom: Exception | None = None

    def __init__(self, site: Site, database: Database, sessions: Sessions) -> None:
        self.site = site
        self.database = database
        self.engine = database.engine
        self.sessions = sessions
        self.authors = Authors()
        self.session = RequestSession(sessions)
        self._connections: dict[int, WatchedConnection] = {}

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
        for session in list(self.authors.open_sessions):
            session.rollback()

    def forget_main_writes(self) -> None:
        """They have been rolled back to a savepoint, which the database's counters do not show."""
        if self.main is not None and self.main[1].is_valid:
            self.connection(self.site, self.main[1]).begin_afresh(has_earlier_writes=True)

    # Who is writing

    def hand_over(self, writer: Writer) -> None:
        if self.authors.running is writer:
            return
        self.authors.hand_over(writer)
        if writer is Writer.VIEW:
            for connection in self._connections.values():
                connection.expect_unseen_writes()

    def check_decorators(self) -> None:
        self.raise_if_doomed()
        if self.authors.has_unflushed_changes(Writer.DECORATOR):
            self.roll_back_sessions()  # Or a later hook would commit them.
            self.fail(UsageError(_DECORATOR_WROTE))

    def owns(self, session: Session) -> bool:
        """Whether this is the request's session, or its successor after ``remove()``."""
        return self.session.is_this(session)

    def is_main(self, pooled: PoolProxiedConnection) -> bool:
        return self.main is not None and self.main[1] is pooled

    def is_views(self, pooled: PoolProxiedConnection, statement: Statement) -> bool:
        writer = self.authors.flushing or self.authors.running
        if writer is Writer.DECORATOR and statement.kind in WRITES and self.is_keyed():
            self.fail(UsageError(_DECORATOR_WROTE))
        return writer is Writer.VIEW and (not self.authors.is_deliberate or self.is_main(pooled))

    # What SQLAlchemy's events tell us

    def connection(self, site: Site, pooled: PoolProxiedConnection) -> WatchedConnection:
        raw = pooled.dbapi_connection
        connection = self._connections.get(id(raw))
        if connection is None:
            connection = self._connections[id(raw)] = WatchedConnection(self, site, raw)
        if pooled not in connection.shadows:
            connection.adopt(pooled)
        return connection

    def session_began(self, session: Session, connection: sa.Connection) -> None:
        self.authors.open_sessions.add(session)
        is_held = (pin := pin_of(session)) is not None and pin.connection is not connection
        if connection.dialect is self.engine.dialect and self.owns(session) and not is_held:
            self.main = connection, connection.connection
            self.connection(self.site, connection.connection)

    def subtransaction_ended(self, session: Session) -> None:
        """A flush runs in one. So does a bulk save, which leaves the session's changes pending."""
        if self.authors.is_in_flush:
            self._forget_changes(session)

    def _forget_changes(self, session: Session) -> None:
        self.has_failed_writes |= session in self.authors.owing and not session.is_active
        self.authors.forget_changes(session)

    def session_committed(self, session: Session) -> None:
        if (enclosing := self.enclosing()) and not session.in_nested_transaction():
            pooled = enclosing.connection
            self.connection(self.site, pooled).commit(pooled, lambda: None)

    def session_ended(self, session: Session) -> None:
        if (enclosing := self.enclosing()) and self.owns(session):
            self.connection(self.site, enclosing.connection).roll_back(lambda: None)
        if session in self.authors.owing:
            self.lose_writes()
        self._forget_changes(session)
        self.authors.open_sessions.discard(session)

    def failed(self, connection: WatchedConnection, error: BaseException) -> None:
        is_views = self.authors.flushing is Writer.VIEW or connection.evidence.written is not None
        if is_views and self.authors.running is not Writer.VIEW:
            self.has_failed_writes = True
        if self.hold:
            self.hold.failed(connection, error)

    def lose_writes(self) -> None:
        self.has_lost_writes |= self.authors.running is not Writer.VIEW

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
        has_written = False
        for connection in list(self._connections.values()):
            has_written |= connection is not besides and connection.has_written(ask=ask)
        return has_written or self.authors.has_unflushed_changes(Writer.VIEW)

    # Where our own statements go

    def enclosing(self) -> sa.Connection | None:
        """The connection of a test's transaction, for as long as that encloses the request."""
        return self._enclosure.connection if self._enclosure and self._enclosure.is_active else None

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
                evidence = self.connection(self.site, held).evidence
                evidence.has_earlier_writes = evidence.has_reservation = True
            return work(pooled)

        return database.run_beside(beside_or_inside, held)

    def has_uncommitted_reservation(self) -> bool:
        return any(each.evidence.has_reservation for each in list(self._connections.values()))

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
