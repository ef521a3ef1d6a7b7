"""Passes the events of every SQLAlchemy engine and session to the attempt that they belong to.

With no attempt, each listener does little more than look for one. That is why these are dialect and
session events: one engine event would slow down every connection and statement of the process.
"""

from functools import cache, wraps
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.pool import PoolProxiedConnection

from ..commits import forks
from ..commits.changes import (
    AWAITING_COMMIT,
    CALLS,
    FAILURES,
    WRITES,
    add_one,
    forget_transaction,
    note_connection,
    note_transaction,
)
from ..commits.confinement import confinements, note_statement, running_confinements
from ..commits.pending import (
    announce_commit,
    check_commit,
    forget_committed,
    forget_rolled_back,
    report_dropped,
    take_pending,
)
from ..commits.pin import pin_of, pins
from ..commits.pooled import listener_of
from ..commits.statements import calls_a_function, may_write, text_of
from ..commits.watch import Watch, open_watches
from ..database.pool import make_room
from ..lifecycle.callbacks import CALLBACKS, HAS_COMMITTED, Callbacks
from ..lifecycle.context import current, current_watch
from ..lifecycle.domain_keys import RUNNING, refuse_the_functions_commit
from ..tasks.deferral import DEFERRED_AT
from ..tasks.outbox import wake_worker


@cache
def listen() -> None:
    """Add permanent listeners to all engines and sessions, including those that are made later."""
    _wrap_checkouts()
    _wrap_close()
    for name in ("do_execute", "do_executemany", "do_execute_no_params"):
        # First, since a listener that runs the statement itself silences those after it.
        sa.event.listen(sa.Engine, name, _before_statement, insert=True)
    sa.event.listen(sa.Engine, "handle_error", _statement_failed)
    sa.event.listen(Session, "after_transaction_create", _transaction_created)
    sa.event.listen(Session, "after_begin", _session_began)
    sa.event.listen(Session, "before_flush", _flush_announced)
    sa.event.listen(Session, "after_flush_postexec", _flush_done)
    sa.event.listen(Session, "before_commit", _commit_announced)
    sa.event.listen(Session, "after_commit", forget_committed, insert=True)
    sa.event.listen(Session, "after_commit", _session_committed)
    sa.event.listen(Session, "after_rollback", forget_rolled_back)
    sa.event.listen(Session, "after_soft_rollback", _session_rolled_back)
    sa.event.listen(Session, "after_transaction_end", _transaction_ended)


# Engines


def _wrap_checkouts() -> None:
    """Show the watch each connection at checkout. The pool's event does not name the engine."""
    connect, raw_connection = sa.Pool.connect, sa.Engine.raw_connection

    @wraps(connect)
    def connect_watched(pool: sa.Pool) -> PoolProxiedConnection:
        while True:
            try:
                pooled = connect(pool)
                break
            except Exception as error:
                if not make_room(pool, error):
                    raise
        if open_watches and (watch := current_watch()):
            watch.adopt(pooled, None)
        return pooled

    @wraps(raw_connection)
    def raw_connection_watched(engine: sa.Engine) -> PoolProxiedConnection:
        pooled = raw_connection(engine)
        if open_watches and (watch := current_watch()):
            watch.adopt(pooled, engine)
        return pooled

    sa.Pool.connect = connect_watched  # type: ignore[method-assign, assignment]
    sa.Engine.raw_connection = raw_connection_watched  # type: ignore[method-assign, assignment]


def _before_statement(cursor: object, sql: str, *rest: Any) -> bool:
    """Report a statement to the watch, and return whether SQLAlchemy should skip it."""
    if (context := rest[-1]) is None:
        return False
    connection: sa.Connection = context.root_connection
    if type(sql) is not str:
        sql = text_of(sql, cursor)
    watch = current_watch() if open_watches else None
    is_write = context.is_crud or (context.is_text and may_write(sql))
    if is_write or calls_a_function(sql):
        if confinements:
            note_statement(connection, is_write=is_write)
        if is_write and watch:
            watch.before_write(connection)
        add_one(connection, WRITES if is_write else CALLS)
    return watch is not None and watch.before_statement(connection, sql, context)


def _statement_failed(context: ExceptionContext) -> None:
    connection = context.connection
    if connection and not (connection.closed or connection.invalidated):
        add_one(connection, FAILURES)
        listener = listener_of(connection.connection)
        if listener:
            listener.statement_failed(context.original_exception)


# Sessions


def _wrap_close() -> None:
    """Show confinements each session that closes. It drops its objects before any event."""
    close = Session.close

    @wraps(close)
    def close_watched(session: Session) -> None:
        try:
            for confinement in running_confinements() if confinements else ():
                confinement.note_close(session)
        finally:
            close(session)

    Session.close = close_watched  # type: ignore[method-assign, assignment]


def _watch_of(session: Session) -> Watch | None:
    """Return the watch for the session's events, or ``None`` if it is another thread's session."""
    attempt = current.get()
    if attempt is None or attempt.fork_depth != forks.depth or not (watch := attempt.active_watch):
        return None
    return watch if watch.owns(session) else None


def _callbacks_of(session: Session) -> Callbacks | None:
    """Return the attempt's callbacks if the session is the attempt's, and else the session's."""
    attempt = current.get()
    if attempt and attempt.active_callbacks is not None and attempt.fork_depth == forks.depth:
        return (
            attempt.active_callbacks
            if attempt.watch.owns(session)
            else vars(session).get(CALLBACKS)
        )
    return vars(session).get(CALLBACKS)


def _transaction_created(session: Session, transaction: SessionTransaction) -> None:
    if open_watches and (watch := _watch_of(session)):
        watch.transaction_created(session, transaction)
    if transaction.parent is None:
        note_transaction(session)
        for confinement in running_confinements() if confinements else ():
            confinement.unconnected.add(session)
        if (attempt := current.get()) and attempt.has_started:
            attempt.session.note_use(session)
        if pins and (pin := pin_of(session)):
            pin.hand_to(session)


def _session_began(session: Session, _transaction: object, connection: sa.Connection) -> None:
    note_connection(session, connection)
    for confinement in running_confinements() if confinements else ():
        confinement.note_begin(session, connection)
    if open_watches and (watch := _watch_of(session)):
        watch.session_began(session, connection)


def _flush_announced(session: Session, _context: object, _instances: object) -> None:
    if open_watches and (watch := _watch_of(session)):
        watch.authors.flush_announced(session)


def _flush_done(session: Session, _context: object) -> None:
    if AWAITING_COMMIT in vars(session):
        check_commit(session)


def _commit_announced(session: Session) -> None:
    if vars(session).get(RUNNING):
        refuse_the_functions_commit(session)
    announce_commit(session)


def _session_committed(session: Session) -> None:
    if not session.in_nested_transaction():
        vars(session)[HAS_COMMITTED] = True
        if open_watches and (watch := _watch_of(session)):
            watch.session_committed(session)
    if (callbacks := _callbacks_of(session)) is not None:
        callbacks.committed(session)
    if DEFERRED_AT in vars(session) and not session.in_nested_transaction():
        wake_worker(session)


def _session_rolled_back(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None and (callbacks := _callbacks_of(session)) is not None:
        callbacks.rolled_back()


def _transaction_ended(session: Session, transaction: SessionTransaction) -> None:
    watch, dropped = _watch_of(session) if open_watches else None, None
    if transaction.parent is None:
        forget_transaction(session)
        dropped = take_pending(session)
        if watch:
            watch.session_ended(session)
    elif not transaction.nested:
        if watch:
            watch.flush_ended(session)
        return
    if (callbacks := _callbacks_of(session)) is not None:
        callbacks.ended(session, transaction)
    if dropped:
        report_dropped(dropped)
