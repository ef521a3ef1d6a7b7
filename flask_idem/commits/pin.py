"""Keeps the request's session on one connection while its commits are held."""

import os
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, cast
from weakref import WeakSet

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ..signals import log
from .pending import forget_committed
from .sessions import RequestSession, current_context_id

#: These modules' ``get_bind`` sends a table's reads and writes to the same engine.
_STOCK_SESSIONS = frozenset({"sqlalchemy.orm.session", "flask_sqlalchemy.session"})

#: By the id of the app context, which a session's successor after ``remove()`` shares.
pins: dict[int, "Pin"] = {}
_wrapped_classes: WeakSet[type[Session]] = WeakSet()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pins.clear)


class Pin:
    """Hands ``connection`` to each new transaction of the session, and keeps it checked out.

    A session that has been given a connection uses it for every statement to that engine.
    ``refuse_to_end`` raises, and is called if the app asks for another isolation level.
    """

    def __init__(
        self,
        session: RequestSession,
        connection: sa.Connection,
        refuse_to_end: Callable[[], object],
    ) -> None:
        self.session = session
        self.connection = connection
        self.pooled = connection.connection
        self.raw = self.pooled.dbapi_connection
        self._refuse_to_end = refuse_to_end
        self._deferred: dict[Session, DeferredListeners] = {}
        _wrap_session_class(cast(Any, type(session.get())))
        # A session closes a connection that it opened itself at its first commit.
        vars(connection).update(close=lambda: None, execution_options=self._set_options)
        pins[session.context_id] = self

    def hand_to(self, session: Session) -> None:
        """Give the connection to the transaction that the session has just begun."""
        session.connection(bind_arguments={"bind": self.connection})

    def defer_listeners(self, on_commit: Callable[[Session], None]) -> None:
        """Call ``on_commit`` in place of the session's ``after_commit`` listeners, for now."""
        session = self.session.get()
        if session not in self._deferred:
            self._deferred[session] = DeferredListeners(session, on_commit)

    def release(self, *, is_committed: bool) -> None:
        """Give the connection back. Unless its transaction has committed, roll that back first."""
        try:
            if not is_committed:
                self._roll_back()
        finally:
            # Only now, or the session's rollback would check the connection in with its writes.
            del pins[self.session.context_id]
            del vars(self.connection)["close"], vars(self.connection)["execution_options"]
            self.connection.close()
            for listeners in self._deferred.values():
                listeners.restore(is_committed=is_committed)

    def _roll_back(self) -> None:
        try:
            for session in {self.session.get(), *self._deferred}:
                if not session.in_transaction():
                    session.begin()  # So that the app's listeners hear of the rollback.
                session.rollback()
                session.expire_all()
            if self.pooled.is_valid:
                self.pooled.rollback()
        except BaseException as error:
            # The server undoes the transaction of a connection that we drop.
            self.connection.invalidate(error)
            if not isinstance(
                error, sa.exc.DBAPIError | self.connection.dialect.loaded_dbapi.Error
            ):
                raise

    def _set_options(self, **options: Any) -> sa.Connection:
        # To change the isolation level, PyMySQL commits and psycopg2 rolls back.
        level = options.pop("isolation_level", None)
        if level and level != self.connection.get_execution_options().get("isolation_level"):
            self._refuse_to_end()
        return sa.Connection.execution_options(self.connection, **options)


def pin_of(session: Session) -> Pin | None:
    """Return the pin that holds ``session``, if there is one."""
    if (pin := pins.get(current_context_id()) if pins else None) and pin.session.is_this(session):
        return pin
    # A thread-local session is the same in a nested app context.
    return next((each for each in list(pins.values()) if each.session.known is session), None)


class DeferredListeners:
    """Stands in for one session's ``after_commit`` listeners, until the real commit."""

    def __init__(self, session: Session, on_commit: Callable[[Session], None]) -> None:
        self._session = session
        self._on_commit = on_commit
        self._dispatch = cast(Any, session.dispatch)
        self._listeners = self._dispatch.after_commit.for_modify(self._dispatch)
        self._commits = 0
        self._dispatch.after_commit = self

    def __call__(self, session: Session) -> None:
        self._commits += 1
        forget_committed(session)
        self._on_commit(session)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listeners, name)

    def restore(self, *, is_committed: bool) -> None:
        """Put the listeners back, and call them for each held commit if those became real."""
        self._dispatch.after_commit = self._listeners
        for _ in range(self._commits if is_committed else 0):
            try:
                self._listeners(self._session)
            except Exception:
                log.exception("An after_commit listener failed. The commit stands.")


def _wrap_session_class(session_class: type[Session]) -> None:
    """Wrap the session's class permanently, since ``remove()`` replaces the instance unseen."""
    if session_class in _wrapped_classes:
        return
    _wrapped_classes.add(session_class)
    _pass_on_execution_options(session_class)
    get_bind = session_class.get_bind
    if get_bind.__module__ not in _STOCK_SESSIONS or hasattr(get_bind, "__wrapped__"):
        _keep_reads_off_replicas(session_class)


def _pass_on_execution_options(session_class: type[Session]) -> None:
    """Apply options to the pinned connection. A session that already has it would ignore them."""
    connect = session_class.connection

    @wraps(connect)
    def connection(
        session: Session,
        bind_arguments: dict[str, Any] | None = None,
        execution_options: Mapping[str, Any] | None = None,
    ) -> sa.Connection:
        if execution_options and (pin := pin_of(session)):
            arguments = bind_arguments or {}
            if (arguments.get("bind") or session.get_bind(**arguments)) is pin.connection.engine:
                pin.connection.execution_options(**execution_options)
                execution_options = None
        return connect(session, bind_arguments=bind_arguments, execution_options=execution_options)

    session_class.connection = connection  # type: ignore[method-assign, assignment]


def _keep_reads_off_replicas(session_class: type[Session]) -> None:
    """Send a pinned session's reads where its writes go. No replica can see a held commit."""
    choose = session_class.get_bind

    @wraps(choose)
    def get_bind(session: Session, *args: Any, **kwargs: Any) -> Any:
        pin = pin_of(session)
        if pin and _bind_for_a_write(session, choose, *args, **kwargs) is pin.connection.engine:
            return pin.connection.engine
        return choose(session, *args, **kwargs)

    session_class.get_bind = get_bind  # type: ignore[method-assign, assignment]


def _bind_for_a_write(
    session: Session,
    choose: Callable[..., object],
    mapper: Any = None,
    clause: Any = None,
    bind: Any = None,
    **_: Any,
) -> object:
    """Return where a write would go in this read's place, or ``None`` if this is no read."""
    if bind is not None or session._flushing or isinstance(clause, sa.UpdateBase | sa.Table):
        return None
    # SQLAlchemy's recipe for routing sessions tells writes from reads by this flag.
    session._flushing = True
    try:
        return choose(session, mapper, clause=None)
    finally:
        session._flushing = False
