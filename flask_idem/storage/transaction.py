"""The view's transaction, which stays open until the response can join it.

The session is left as it is. It is pinned to one pooled connection, and ``commit`` and
``rollback`` are replaced down there, where every road to a commit arrives.
"""

import sys
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from .commits import Commits
from .compiled import as_sqlalchemy_error
from .dialects import Dialect
from .effects import Control, Effect
from .escapes import OtherConnections, do_nothing

current_transaction: ContextVar["ViewTransaction | None"] = ContextVar("transaction", default=None)


class Site(NamedTuple):
    """What stays the same for all the transactions of one app."""

    engine: sa.Engine
    dialect: Dialect
    #: SQLAlchemy's dialect objects, one for each of the app's engines.
    watched: Collection[sa.Dialect]
    classify: Callable[[str, DefaultExecutionContext], Effect | Control]


class ViewTransaction:
    def __init__(self, sessions: scoped_session[Any], site: Site, *, deferred: bool) -> None:
        self.engine, self._dialect, self._watched, self._classify = site
        self._sessions = sessions
        self._scope = sessions.registry.scopefunc()
        self._deferred = deferred
        #: Whether nothing has been sent since a real commit.
        self._settled = False
        self.has_server_side_cursor = False
        self.is_open = False

    def __enter__(self) -> "ViewTransaction":
        session: Session = self._sessions()
        if (outer := current_transaction.get()) and outer.owns(session):
            raise UsageError("A protected request cannot run inside another on the same session.")
        if session.in_transaction():
            # What authentication changed is sent now, so that it never counts as the view's.
            session.flush()
            self.connection = session.connection(bind_arguments={"bind": self.engine})
        else:
            self.connection = self.engine.connect()
        self._pooled = self.connection.connection
        self._raw: Any = self._pooled.dbapi_connection
        self.commits = commits = Commits(self._pooled, self._dialect, deferred=self._deferred)
        self.others = OtherConnections(commits)
        vars(self._pooled).update(
            commit=commits.commit, rollback=commits.rollback, cursor=self._cursor
        )
        vars(self.connection).update(close=do_nothing, execution_options=self._set_options)
        self._token = current_transaction.set(self)
        self.is_open = True
        if self._deferred and self._dialect.autocommits(self.connection):
            self.__exit__()
            raise UsageError(
                "The engine is in AUTOCOMMIT mode, so the view's writes cannot wait for its"
                " response. Remove that isolation_level, or use atomic=False."
            )
        return self

    def __exit__(self, *exception: object) -> None:
        """Undo whatever has not really been committed, and give the connection back."""
        self.is_open = False
        current_transaction.reset(self._token)
        self.others.release()
        # One real rollback at most: the session's and the pool's would each cost a round trip.
        vars(self._pooled).update(commit=do_nothing, rollback=do_nothing)
        del vars(self._pooled)["cursor"]
        try:
            if not self._settled or self._sessions().in_transaction():
                self.rollback()
        except BaseException as error:
            # The server undoes the transaction of a connection that we drop.
            self.connection.invalidate(error)
            if not isinstance(error, sa.exc.DBAPIError | self.engine.dialect.loaded_dbapi.Error):
                raise
        finally:
            # Only now, or the session's rollback would check the connection in with its writes.
            del vars(self.connection)["close"], vars(self.connection)["execution_options"]
            self.connection.close()

    def owns(self, session: Session) -> bool:
        """Whether this is the request's session, or its successor after ``remove()``."""
        return self.is_open and self._sessions.registry.registry.get(self._scope) is session

    def commit(self, last_write: Callable[[PoolProxiedConnection], object] | None = None) -> None:
        """Really commit what the view has committed, together with ``last_write``."""
        self.discard_uncommitted()
        self._settled = False
        try:
            if last_write is not None:
                last_write(self._pooled)
            self._raw.commit()
        except self.engine.dialect.loaded_dbapi.Error as error:
            self.commits.fail(as_sqlalchemy_error(error, self.engine.dialect, self._pooled), error)
        except Exception as error:
            self.commits.fail(error)
        self.commits.start_afresh()
        self._settled = True

    def rollback(self) -> None:
        """Really roll back."""
        self.commits.start_afresh()
        session: Session = self._sessions()
        session.rollback()
        session.expire_all()
        if self._pooled.is_valid:
            self._raw.rollback()

    def discard_uncommitted(self) -> None:
        session: Session = self._sessions()
        if (root := session.get_transaction()) is not None:
            only_read = self.commits.pending < Effect.OPAQUE and not has_unflushed_changes(session)
            if only_read and session.is_active and not session.in_nested_transaction():
                root.close()  # Unlike a rollback, this leaves the objects that were read loaded.
            else:
                session.rollback()
        self.connection.rollback()
        if self.commits.pending:
            self.commits.rollback()  # For a raw cursor, of which SQLAlchemy knows nothing.
        self.commits.check()

    def has_flushed_writes(self) -> bool:
        pending = self.commits.pending
        # The database cannot tell what came since the last commit from what came before it.
        return pending is Effect.WRITE or (
            pending > self.commits.committed and self._wrote(pending)
        )

    def has_committed_writes(self) -> bool:
        if self.commits.committed is Effect.OPAQUE:
            self.discard_uncommitted()
        return self._wrote(self.commits.committed)

    def _wrote(self, effect: Effect, connection: sa.Connection | None = None) -> bool:
        if effect is not Effect.OPAQUE:
            return effect is Effect.WRITE
        # Where the database cannot tell us, we assume the worse.
        if self._dialect.has_written is None or not self._deferred:
            return self._dialect.in_transaction(self._raw)
        return bool((connection or self.connection).scalar(self._dialect.has_written))

    def execute(
        self, run: Callable[[], None], statement: str, context: DefaultExecutionContext
    ) -> None:
        """Run, or refuse, a statement that the view sent through any engine."""
        if context.dialect not in self._watched:
            run()
            return
        effect, connection = self._classify(statement, context), context.root_connection
        if connection is self.connection:
            self._settled = False
            self.commits.execute(run, effect, statement, context)
            self.has_server_side_cursor |= bool(context.execution_options.get("stream_results"))
            return
        if effect is Effect.WRITE or effect is Control.PROCEDURE:
            self.others.refuse_write()
        if connection.connection.dbapi_connection is self._raw:
            self.others.share_with(connection.connection)
        run()
        if effect is Effect.OPAQUE and context.dialect is self.engine.dialect:
            self.others.refuse_write(if_=lambda: self._wrote(Effect.OPAQUE, connection))

    def _cursor(self, *args: Any, **options: Any) -> Any:
        # What runs on a cursor that the view took for itself passes none of SQLAlchemy's events.
        if called_by_the_app():
            self._settled = False
            self.commits.prepare_for(Effect.OPAQUE)
        return self._raw.cursor(*args, **options)

    def _set_options(self, **options: Any) -> sa.Connection:
        # To change the isolation level, PyMySQL commits and psycopg2 rolls back.
        level = options.get("isolation_level")
        if level and level == self.connection.get_execution_options().get("isolation_level"):
            del options["isolation_level"]
        elif level and (self.commits.is_holding or level == "AUTOCOMMIT"):
            self.commits.refuse_to_end()
        return sa.Connection.execution_options(self.connection, **options)


def has_unflushed_changes(session: Session) -> bool:
    return session.in_transaction() and bool(
        session.new or session.deleted or any(map(session.is_modified, session.dirty))
    )


def in_transaction(sessions: scoped_session[Any]) -> bool:
    """Without making a session, which a replay has no other need of."""
    return sessions.registry.has() and sessions().in_transaction()


def called_by_the_app() -> bool:
    """Whether the function that asks was called from outside SQLAlchemy."""
    return not sys._getframe(2).f_globals.get("__name__", "").startswith("sqlalchemy.")
