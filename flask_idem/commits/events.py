"""Brings SQLAlchemy's events to the current watch.

With no watch each listener does little more than look up a context variable. That is why these are
dialect and pool events: one engine event would slow down every connection and statement of the app.
"""

from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.pool import PoolProxiedConnection

from ..storage.pool import is_own_work
from .pin import pin_transaction
from .sessions import end_trace, start_trace, trace_of
from .site import Site
from .statements import WRITES, read_statement
from .watch import Watch, current_watch


def _watch() -> Watch | None:
    watch = current_watch.get()
    return watch if watch is not None and watch.is_open and not is_own_work.get() else None


def _is_checked_out(connection: sa.Connection) -> bool:
    """Not so while a dialect inspects its engine's first connection, through a slotted proxy."""
    is_open = not (connection.closed or connection.invalidated)
    return is_open and "__dict__" in vars(type(connection.connection))


def watch_engine(engine: sa.Engine) -> Site:
    site = Site(engine)

    def before_statement(_cursor: object, sql: str, *rest: Any) -> bool:
        context = rest[-1]
        if context is None:
            return False
        is_write = context.is_crud or (
            context.is_text and read_statement(sql, site.dialect).kind in WRITES
        )
        if is_write and (trace := trace_of(context.root_connection)):
            trace.has_written = True
        if (watch := _watch()) and _is_checked_out(context.root_connection):
            pooled = context.root_connection.connection
            watch.has_server_side_cursor |= bool(context.execution_options.get("stream_results"))
            return watch.connection(site, pooled).before(pooled, sql, context)
        return False

    def on_checkout(_raw: object, _entry: object, pooled: PoolProxiedConnection) -> None:
        if watch := _watch():
            watch.connection(site, pooled)

    def on_error(context: ExceptionContext) -> None:
        connection = context.connection
        if (watch := _watch()) and connection and _is_checked_out(connection):
            watch.connection(site, connection.connection).failed(context.original_exception)

    for name in ("do_execute", "do_executemany", "do_execute_no_params"):
        # First, since a listener that runs the statement itself silences those after it.
        sa.event.listen(engine, name, before_statement, insert=True)
    sa.event.listen(engine, "checkout", on_checkout)
    sa.event.listen(engine, "handle_error", on_error)
    _watch_sessions()
    return site


@cache
def _watch_sessions() -> None:
    @sa.event.listens_for(Session, "after_transaction_create")
    def on_open(session: Session, transaction: SessionTransaction) -> None:
        if watch := _watch():
            watch.authors.open_sessions.add(session)
        pin_transaction(session, transaction)

    @sa.event.listens_for(Session, "after_begin")
    def on_begin(session: Session, _transaction: object, connection: sa.Connection) -> None:
        start_trace(session, connection)
        if watch := _watch():
            watch.session_began(session, connection)

    @sa.event.listens_for(Session, "before_flush")
    def on_flush(session: Session, _context: object, _instances: object) -> None:
        if watch := _watch():
            watch.authors.flush_began(session)

    @sa.event.listens_for(Session, "after_commit")
    def on_commit(session: Session) -> None:
        if watch := _watch():
            watch.session_committed(session)

    @sa.event.listens_for(Session, "after_transaction_end")
    def on_end(session: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            end_trace(session)
        if (watch := _watch()) and not transaction.nested:
            (watch.subtransaction_ended if transaction.parent else watch.session_ended)(session)
