"""Watches the connections and sessions of one attempt."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import ref

import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.pool import PoolProxiedConnection

from ..database.dialects import UNKNOWN_DIALECT, dialect_of
from ..storage.records import Written
from ..storage.store import Store
from .authors import Author
from .changes import (
    WRITES,
    connections_of,
    connections_with,
    has_uncommitted_changes,
    innermost,
    is_within,
    unflushed_changes,
)
from .confinement import is_ignored
from .connection import TrackedConnection
from .enclosure import EnclosedHold
from .hold import Hold
from .listeners import AheadListener, JoiningListener
from .main_connection import main_connection
from .pin import pin_of
from .pooled import Listener, can_report, listener_of, report_to, tell_cursors_apart
from .router import StatementRouter
from .savepoints import begin_savepoint
from .sessions import RequestSession, Sessions, current_context_id
from .threads import current_thread
from .writes import Loss, Writes

#: The ids of the process's open watches. While it is empty, no listener need look for an attempt.
open_watches: set[int] = set()


class Watch:
    """Ensures that no write of the view's commits before the key's record does.

    Each write takes one of two paths:

    - **Joined,** if it is in an ordinary transaction whose commit we see coming. The record commits
      in that transaction.
    - **Ahead,** if it is anything else that might write. The record commits first, and the write
      counts as made whether or not it then succeeds.

    Each connection that the request uses gets a listener, ``JoiningListener`` or ``AheadListener``,
    which chooses the path for its statements. They all report to ``writes``.
    """

    is_open = has_server_side_cursor = _is_enclosed = False
    _outer: "Watch | None" = None
    #: This separates the view's uncommitted writes from the earlier ones of a hook or a test.
    _savepoint: SessionTransaction | None = None

    def __init__(
        self, store: Store, sessions: Sessions, is_owned: Callable[[sa.Engine], bool]
    ) -> None:
        self.session = RequestSession(sessions)
        self.writes = writes = Writes()
        self.authors = writes.authors
        self.router = StatementRouter(store, writes.authors, writes.connections)
        self._database = store.database
        self._is_owned = is_owned

    def open(self, outer: "Watch | None") -> None:
        """Start to listen. A watch that is never opened sees nothing, as suits a run with no key.

        ``outer`` is the watch of a request that has made this one.
        """
        self.is_open, self._outer = True, outer
        open_watches.add(id(self))
        if enclosing := self._database.enclosing():
            self._is_enclosed = self.writes.has_earlier_writes = True
            self.router.enclose_in(enclosing)
        if outer:
            self._nest_in(outer)
        self._follow_open_session(has_only_other_writes=True)

    def _follow_open_session(self, *, has_only_other_writes: bool) -> None:
        """Follow a transaction that the request's session began while we were not listening."""
        session = self.session.sessions.in_transaction()
        if session is not None and session.is_active:
            self.authors.add_session(session)
            for connection in filter(self._database.is_reached_by, list(connections_of(session))):
                self.session_began(session, connection)
                if has_only_other_writes and connection in connections_with(session, WRITES):
                    self._follow(connection).connection.note_other_write()

    def _nest_in(self, outer: "Watch") -> None:
        self.writes.outer = outer.writes
        outer.router.include(self.writes.connections)
        if outer.session.is_shared_with(self.session):
            # The two share a session, so this request may commit what the other has pending.
            self._count_uncommitted_for_outer(outer.writes)

    def _count_uncommitted_for_outer(self, writes: Writes) -> None:
        writes.count_finished_statements()
        if writes.are_uncommitted() and writes.find_uncommitted():
            self.writes.count_for_outer()

    def close(self) -> None:
        """Stop listening, and give the connections back to any outer request's watch."""
        if not self.is_open:
            return
        self.is_open, outer, writes = False, self._outer, self.writes
        open_watches.discard(id(self))
        try:
            if outer:
                self._count_uncommitted_for_outer(writes)  # It may yet commit them.
        finally:
            for connection in list(writes.connections.values()):
                for pooled in connection.checkouts():
                    report_to(pooled, None)
                    if outer and outer.is_open:
                        outer.adopt(pooled, connection.engine)
            if outer:
                outer.router.exclude(writes.connections)
            writes.close()
            # The connection's listener leads back here, and that cycle would keep the session.
            self.session.connection = self.session.pooled = None
        if outer and outer.is_open and outer.session.context_id == current_context_id():
            outer._follow_open_session(has_only_other_writes=False)

    # Connections

    def adopt(self, pooled: PoolProxiedConnection, engine: sa.Engine | None) -> Listener | None:
        """Give a connection its listener, unless the app has left its engine out."""
        writes, main = self.writes, self._database.engine
        if engine is None:
            return report_to(pooled, AheadListener(writes, None, UNKNOWN_DIALECT, is_owned=True))
        if engine is main:
            dialect, is_owned = self._database.dialect, True
        elif is_ignored(engine):
            return report_to(pooled, None)
        else:
            dialect, is_owned = dialect_of(engine), self._is_owned(engine)
        tell_cursors_apart(engine.dialect.execution_ctx_cls)  # type: ignore[arg-type]
        if is_owned and dialect is not UNKNOWN_DIALECT and writes.authors.is_on_own_thread():
            return self._start_following(pooled, engine)
        return report_to(pooled, AheadListener(writes, engine, dialect, is_owned=is_owned))

    def before_statement(self, connection: sa.Connection, sql: str, context: Any) -> bool:
        """Pass on a statement that SQLAlchemy announces, and return whether to skip it."""
        pooled = connection.connection
        listener = listener_of(pooled)
        # A dialect inspects its engine's first connection through a proxy that cannot report.
        if (listener is None or listener.writes is not self.writes) and can_report(pooled):
            listener = self.adopt(pooled, connection.engine)
        if context.execution_options.get("stream_results"):
            self.has_server_side_cursor = True
        return listener is not None and listener.before_statement(pooled, sql, context)

    def _start_following(self, pooled: PoolProxiedConnection, engine: sa.Engine) -> JoiningListener:
        writes, raw = self.writes, pooled.dbapi_connection
        connection = writes.connections.get(id(raw))
        if connection is None:
            is_main = self._database.is_reached_by(engine)
            dialect = self._database.dialect if is_main else dialect_of(engine)
            connection = TrackedConnection(engine, dialect, raw, is_on_main_database=is_main)
            writes.connections[id(raw)] = connection
        else:
            writes.count_finished_statements(connection)
        if connection.check_out(pooled):
            writes.restart(connection)
        report_to(
            pooled, listener := JoiningListener(writes, connection, self.session, self.router)
        )
        return listener

    def _follow(self, connection: sa.Connection) -> JoiningListener:
        """Follow one of the request's own connections, whichever thread has checked it out."""
        listener = listener_of(connection.connection)
        if isinstance(listener, JoiningListener) and listener.writes is self.writes:
            return listener
        tell_cursors_apart(connection.dialect.execution_ctx_cls)  # type: ignore[arg-type]
        return self._start_following(connection.connection, connection.engine)

    # Sessions

    def owns(self, session: Session) -> bool:
        """Tell whether the session's events are the attempt's, and not another thread's."""
        return current_thread() in self.authors.threads or self.session.is_this(session)

    def transaction_created(self, session: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self.authors.add_session(session)
        elif not transaction.nested:
            self.authors.subtransaction_began()

    def session_began(self, session: Session, connection: sa.Connection) -> None:
        """Make this the main connection, unless the session has written on the present one."""
        if self._database.is_reached_by(connection) and self.session.is_this(session):
            pin, main = pin_of(session) if self.writes.hold else None, self.session.connection
            is_taken = main is not connection and main in connections_with(session, WRITES)
            if pin.connection is connection if pin else not is_taken:
                self.session.connection, self.session.pooled = connection, connection.connection
                self._follow(connection)

    def before_write(self, connection: sa.Connection) -> None:
        """Let the main connection be the one on which the session first writes."""
        session = self.session.known if connection is not self.session.connection else None
        if session is not None and connection in connections_of(session):
            self.session_began(session, connection)

    def session_committed(self, session: Session) -> None:
        """Inside a test's transaction, treat the session's commit as a real one."""
        if (enclosing := self.router.enclosing) and not session.in_nested_transaction():
            listener = self._follow(enclosing)
            # The session may have had no connection, so this is no commit of unseen statements.
            listener.connection.transaction.has_statements = True
            listener.commit(enclosing.connection, lambda: None)

    def session_ended(self, session: Session) -> None:
        writes = self.writes
        enclosing = self.router.enclosing
        if enclosing and self.session.is_this(session):
            self._follow(enclosing).rollback(enclosing.connection, lambda: None)
        if ref(session) in writes.authors.left_by_view:
            writes.note_loss(Loss.ROLLED_BACK)
        writes.authors.forget_session(session)

    def flush_ended(self, session: Session) -> None:
        authors = self.authors
        if not authors.flushing:
            return
        if ref(session) in authors.left_by_view and not session.is_active:
            self.writes.note_loss(Loss.FAILED)
        authors.forget_changes(session)

    def has_writes_only_outside(self, session: Session) -> bool:
        """Tell whether the view has uncommitted writes, and the session has none of them."""
        writes, own = (
            self.writes,
            [each.connection for each in connections_of(session) if not each.invalidated],
        )
        others = [each for each in list(writes.connections.values()) if each.pooled not in own]
        if others:
            writes.ask_the_database(*others)
        has_others = any(each.has_writes for each in others) or any(
            self.authors.has_new_changes(each)
            for each in self.authors.sessions
            if not (each is session or ref(each) in self.authors.left_out or is_ignored(each.bind))
        )
        if not has_others or self.authors.has_new_changes(session):
            return False
        writes.ask_the_database()
        return not any(
            each.has_writes for each in writes.connections.values() if each not in others
        )

    def check_decorators(self) -> None:
        """Raise if a decorator above the gate has written, or has changed an object."""
        self.writes.fatal.check()
        authors = self.authors
        if authors.running is Author.DECORATOR and authors.has_unflushed_changes(authors.running):
            changed: list[Any] = [s for each in authors.sessions for s in unflushed_changes(each)]
            tables = ", ".join(sorted({state.mapper.local_table.description for state in changed}))
            self.roll_back_sessions()  # Or a later hook would commit them.
            self.writes.refuse_if_decorator(Author.DECORATOR, tables, is_sent=False)

    def roll_back_sessions(self) -> None:
        for session in self.authors.sessions:
            session.rollback()

    def protect_earlier_writes(self, *, are_possible: bool = False) -> None:
        """Set a savepoint, if ``roll_back_view`` would else undo a hook's or a test's writes.

        With ``are_possible``, any open transaction may have some that we have not seen.
        """
        session = self.session.sessions.in_transaction()
        is_open = are_possible and self.router.has_open_transaction
        if self._is_enclosed or (session and (is_open or has_uncommitted_changes(session))):
            self._savepoint = begin_savepoint(self.session.get(), self._database)

    def end_step(self, *, is_in_task: bool) -> None:
        """End a step's hold. Inside a test's transaction, keep later rollbacks from ending that."""
        self.end_hold()
        if self._is_enclosed and (self._savepoint or is_in_task):
            self.protect_earlier_writes()

    def release_savepoint(self) -> None:
        """Leave the session as a task's caller had it."""
        if self._savepoint and self._savepoint is self._savepoint.session.get_nested_transaction():
            with suppress(sa.exc.DBAPIError):
                self._savepoint.commit()

    def commit_inside_a_test(self) -> None:
        """Inside a test's transaction, commit so that no teardown undoes our next statement."""
        if self.router.enclosing:
            self.session.get().commit()

    def roll_back_view(self) -> None:
        """Undo the view's uncommitted writes, as far as the savepoint if that is still open."""
        savepoint, session = self._savepoint, self.session.get()
        with suppress(sa.exc.DBAPIError):  # With its connection gone, so is the transaction.
            if savepoint is None or not is_within(innermost(session), savepoint):
                session.rollback()
            else:
                savepoint.rollback()
                self.authors.forget_changes(session)
                self._savepoint = session.begin_nested()  # The attempt may go on, or fail again.
        # The database's counters would still show what a savepoint has taken back.
        if self.session.connection and self.session.pooled and self.session.pooled.is_valid:
            self._follow(self.session.connection).connection.forget_writes()

    # Held commits

    def begin_hold(self, on_commit: Callable[[Session], None], *, is_strict: bool) -> None:
        """Hold the view's commits from now on, and call ``on_commit`` for each."""
        session, fatal = self.session, self.writes.fatal
        if (enclosing := self.router.enclosing) is None:
            self.writes.hold = Hold(session, fatal, on_commit, is_strict=is_strict)
            return

        def on_enclosed_commit(committed: Session) -> None:
            self.session_committed(committed)
            on_commit(committed)

        self.writes.hold = EnclosedHold(session, fatal, on_enclosed_commit, enclosing)

    def commit_held(self) -> None:
        """Really commit what is held, with the record."""
        hold, session = self.writes.hold, self.session
        assert hold is not None
        self.writes.count_finished_statements()
        hold.check()
        is_connected = hold.is_holding or (session.pooled and session.pooled.is_valid)
        main = session.connection if is_connected else None
        main = self.router.enclosing or main or main_connection(session.get(), self._database)
        listener, pooled = self._follow(main), main.connection

        def commit(written: Written, send_commit: Callable[[], None]) -> None:
            with self._database.translating(pooled):
                listener.commit_with_record(pooled, written, send_commit)

        hold.commit(listener.connection, commit)

    def end_hold(self) -> None:
        if hold := self.writes.hold:
            self.writes.hold = None
            hold.close()
