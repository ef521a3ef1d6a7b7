"""The patches that keep a session on one connection while its commits are held."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ..signals import log
from .watch import Watch, current_watch


class Pin:
    def __init__(self, watch: Watch, refuse_to_end: Callable[[], object]) -> None:
        self._sessions = watch.sessions
        session = self._sessions.current()
        if watch.main is None or not watch.main[1].is_valid:
            session.connection(bind_arguments={"bind": watch.engine})
        assert watch.main is not None
        self.connection, self.pooled = watch.main
        self.watched = watch.connection(watch.site, self.pooled)
        self._watch = watch
        self._refuse_to_end = refuse_to_end
        self._deferred: dict[Session, DeferredListeners] = {}
        _follow_pins(cast(Any, type(session)))
        vars(self.connection).update(close=lambda: None, execution_options=self._set_options)
        watch.pin = self

    def defer_listeners(self, on_commit: Callable[[Session], None]) -> None:
        session = self._sessions.current()
        if session not in self._deferred:
            self._deferred[session] = DeferredListeners(session, on_commit)

    def release(self, *, is_committed: bool) -> None:
        try:
            if not is_committed:
                self._roll_back()
        finally:
            # Only now, or the session's rollback would check the connection in with its writes.
            self._watch.pin = None
            del vars(self.connection)["close"], vars(self.connection)["execution_options"]
            self.connection.close()
            for listeners in self._deferred.values():
                listeners.restore(is_committed=is_committed)

    def _roll_back(self) -> None:
        try:
            for session in {self._sessions.current(), *self._deferred}:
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

    def bind_for(
        self, session: Session, chosen: Any, choose: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        engine = self.connection.engine
        if self._watch.owns(session) and (
            chosen is engine or _is_replica_read(session, engine, choose, *args, **kwargs)
        ):
            return self.connection
        return chosen

    def _set_options(self, **options: Any) -> sa.Connection:
        # To change the isolation level, PyMySQL commits and psycopg2 rolls back.
        level = options.pop("isolation_level", None)
        if level and level != self.connection.get_execution_options().get("isolation_level"):
            self._refuse_to_end()
        return sa.Connection.execution_options(self.connection, **options)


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
        self._on_commit(session)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listeners, name)

    def restore(self, *, is_committed: bool) -> None:
        self._dispatch.after_commit = self._listeners
        for _ in range(self._commits if is_committed else 0):
            try:
                self._listeners(self._session)
            except Exception:
                log.exception("An after_commit listener failed. The commit stands.")


@cache
def _follow_pins(session_class: type[Session]) -> None:
    """Flask-SQLAlchemy ignores ``Session(bind=...)``, so the choice is made in ``get_bind``."""
    choose = session_class.get_bind

    @wraps(choose)
    def get_bind(session: Session, *args: Any, **kwargs: Any) -> Any:
        chosen, watch = choose(session, *args, **kwargs), current_watch.get()
        # App code expects an Engine, and only the session itself is told of the connection.
        if watch and watch.pin and sys._getframe(1).f_globals is vars(sa.orm.session):
            return watch.pin.bind_for(session, chosen, partial(choose, session), *args, **kwargs)
        return chosen

    session_class.get_bind = get_bind  # type: ignore[method-assign, assignment]


def _is_replica_read(
    session: Session,
    primary: sa.Engine,
    choose: Callable[..., object],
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
        return choose(mapper, clause=None) is primary
    finally:
        session._flushing = False
