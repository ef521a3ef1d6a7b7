"""Brings the app's sessions and statements to the running attempt's transaction.

Outside an attempt each hook costs one context variable lookup. That is why these are dialect
events: one engine event would slow down every connection and statement of the app.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.pool import PoolProxiedConnection

from .transaction import ViewTransaction, called_by_the_app, current_transaction


def pin_sessions(session_class: type[Session]) -> None:
    """Make the request's session use its attempt's connection."""
    choose_bind = session_class.get_bind

    @wraps(choose_bind)
    def get_bind(session: Session, *args: Any, **kwargs: Any) -> sa.Engine | sa.Connection:
        bind = choose_bind(session, *args, **kwargs)
        transaction = current_transaction.get()
        if transaction is None or not transaction.owns(session):
            return bind
        if bind is transaction.engine or _is_replica_read(
            transaction, session, partial(choose_bind, session), *args, **kwargs
        ):
            return transaction.connection
        return bind

    session_class.get_bind = get_bind  # type: ignore[method-assign, assignment]


def _is_replica_read(
    transaction: ViewTransaction,
    session: Session,
    choose_bind: Callable[..., object],
    mapper: Any = None,
    clause: Any = None,
    bind: Any = None,
    **_: Any,
) -> bool:
    """Whether a write in this read's place would go to the primary.

    A replica cannot see commits that we hold back, so such a read goes to the primary too.
    """
    if bind is not None or session._flushing or isinstance(clause, sa.UpdateBase | sa.Table):
        return False
    # SQLAlchemy's recipe for routing sessions tells writes from reads by this flag.
    session._flushing = True
    try:
        return choose_bind(mapper, clause=None) is transaction.engine
    finally:
        session._flushing = False


def watch_statements(engine: sa.Engine) -> None:
    for name in ("do_execute", "do_executemany", "do_execute_no_params"):
        sa.event.listen(engine, name, _listener(name))
    check_out = engine.raw_connection

    def raw_connection() -> PoolProxiedConnection:
        pooled, transaction = check_out(), current_transaction.get()
        if transaction is not None and transaction.is_open and called_by_the_app():
            transaction.others.watch_raw(pooled)
        return pooled

    vars(engine)["raw_connection"] = raw_connection


def _listener(name: str) -> Callable[..., bool]:
    def intercept(cursor: Any, statement: str, *rest: Any) -> bool:
        transaction = current_transaction.get()
        context = rest[-1]
        if transaction is None or context is None or not transaction.is_open:
            return False
        run = partial(getattr(context.dialect, name), cursor, statement, *rest)
        transaction.execute(run, statement, context)
        return True

    return intercept
