"""The view's transaction, whose commits are held back until the response can join them.

The session is left as it is. It is pinned to one pooled connection, and ``commit`` and
``rollback`` are replaced down there, so every road to a commit arrives at this class.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from .compiled import as_sqlalchemy_error
from .dialects import Dialect
from .effects import Control, Effect, changed_no_row

current_transaction: ContextVar["ViewTransaction | None"] = ContextVar("transaction", default=None)
_deliberate = ContextVar("deliberate", default=False)

_LAST_COMMIT = "flask_idem_last_commit"
_ROLLED_BACK = (
    "The database has already rolled back this request's transaction, so its writes are gone."
    " Let database errors propagate, or call db.session.rollback() after one. To survive an error"
    " that you expect, run the statement under db.session.begin_nested()."
)
_ESCAPED = (
    "This write would escape the request's transaction through another bind, connection or"
    " session, and a retry would repeat it. Write through db.session, move it to"
    " attempt.on_commit(), or mark it as deliberate: `with attempt.outside_transaction():`."
)
_ENDED = (
    "This would end the request's transaction before its response is stored. Use"
    " db.session.commit() and db.session.rollback(), choose an isolation level before the first"
    " commit, and on MySQL keep DDL out of protected views."
)
_PROCEDURE_ENDED = (
    "A stored procedure has committed or rolled back the request's transaction, and that cannot be"
    " undone. Take the transaction control out of it, or use atomic=False."
)


class ConnectionLost(Exception):
    """The view carried on after its connection, and so its transaction, was lost."""


class Site(NamedTuple):
    """What stays the same for all the transactions of one app."""

    engine: sa.Engine
    dialect: Dialect
    #: SQLAlchemy's dialect objects, one for each of the app's engines.
    watched: Collection[sa.Dialect]
    classify: Callable[[str, DefaultExecutionContext], Effect | Control]


class ViewTransaction:
    """With ``deferred=False`` the commits are real, and we only keep track of the writes."""

    def __init__(self, sessions: scoped_session[Any], site: Site, *, deferred: bool) -> None:
        self.engine, self._dialect, self._watched, self._classify = site
        self._sessions = sessions
        self._scope = sessions.registry.scopefunc()
        self._deferred = deferred
        #: The most that the view has done up to its last commit, and since.
        self._committed = self._pending = Effect.READ
        self._pending_at_savepoint: dict[str, Effect] = {}
        #: Whether a commit is being held back, and whether a savepoint marks that spot yet.
        self.is_holding = self._marked = False
        #: An error after which only a successful rollback shows that the transaction is alive.
        self._abort: BaseException | None = None
        #: Why this attempt must fail, even if the view has swallowed the exception.
        self._doom: Exception | None = None
        #: Whether nothing has happened since a real commit.
        self._settled = False
        self._guests: set[PoolProxiedConnection] = set()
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
        vars(self._pooled).update(
            commit=self._view_commits, rollback=self._view_rolls_back, cursor=self._open_cursor
        )
        vars(self.connection).update(close=_nothing, execution_options=self._view_sets_options)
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
        for guest in self._guests:
            del vars(guest)["commit"], vars(guest)["rollback"]
        # One real rollback at most: the session's and the pool's would each cost a round trip.
        vars(self._pooled).update(commit=_nothing, rollback=_nothing)
        del vars(self._pooled)["cursor"]
        if not self._settled or self._sessions().in_transaction():
            try:
                self._undo()
            except self.engine.dialect.loaded_dbapi.Error as error:
                # The server undoes the transaction of a connection that we drop.
                self._pooled.invalidate(error)
        # Only now, or the session's rollback would check the connection in with its writes.
        del vars(self.connection)["close"], vars(self.connection)["execution_options"]
        self.connection.close()

    def owns(self, session: Session) -> bool:
        """Whether this is the request's session, or its successor after ``remove()``."""
        return self.is_open and self._sessions.registry.registry.get(self._scope) is session

    def has_flushed_writes(self) -> bool:
        # The database cannot tell what came since the last commit from what came before it.
        can_ask = self._pending > self._committed
        return self._pending is Effect.WRITE or (can_ask and self._wrote(self._pending))

    def has_committed_writes(self) -> bool:
        if self._committed is Effect.OPAQUE:
            self.discard_uncommitted()
        return self._wrote(self._committed)

    def _wrote(self, effect: Effect, connection: sa.Connection | None = None) -> bool:
        if effect is not Effect.OPAQUE:
            return effect is Effect.WRITE
        # Where the database cannot tell us, we assume the worse.
        if self._dialect.has_written is None or not self._deferred:
            return self._dialect.in_transaction(self._raw)
        return bool((connection or self.connection).scalar(self._dialect.has_written))

    def discard_uncommitted(self) -> None:
        session: Session = self._sessions()
        if (root := session.get_transaction()) is not None:
            only_read = self._pending < Effect.OPAQUE and not has_unflushed_changes(session)
            if only_read and session.is_active and not session.in_nested_transaction():
                root.close()  # Unlike a rollback, this leaves the objects that were read loaded.
            else:
                session.rollback()
        self.connection.rollback()
        self.check()

    def commit(self, last_write: Callable[[PoolProxiedConnection], object] | None = None) -> None:
        """Really commit what the view has committed, together with ``last_write``."""
        self.discard_uncommitted()
        try:
            if last_write is not None:
                last_write(self._pooled)
            self._raw.commit()
        except self.engine.dialect.loaded_dbapi.Error as error:
            self.fail(as_sqlalchemy_error(error, self.engine.dialect, self._pooled))
        except Exception as error:
            self.fail(error)
        self._start_afresh()
        self._settled = True

    def rollback(self) -> None:
        """Really roll back, and stay open for more."""
        self._start_afresh()
        self._undo()

    def _undo(self) -> None:
        session: Session = self._sessions()
        session.rollback()
        session.expire_all()
        if self._pooled.is_valid:
            self._raw.rollback()

    def raise_if_doomed(self) -> None:
        if self._doom is not None:
            raise self._doom

    def check(self) -> None:
        self.raise_if_doomed()
        if not self._pooled.is_valid:
            self.fail(ConnectionLost("The database connection was lost during the view."))
        has_work = self.is_holding or self._pending is Effect.WRITE
        if has_work and not self._dialect.in_transaction(self._raw):
            self.fail(UsageError(_ROLLED_BACK))

    def fail(self, error: Exception) -> NoReturn:
        self._doom = self._doom or error
        raise error

    def execute(
        self, run: Callable[[], None], statement: str, context: DefaultExecutionContext
    ) -> None:
        """Run, or refuse, a statement that the view sent through any of the app's engines."""
        if context.dialect not in self._watched:
            run()
            return
        effect = self._classify(statement, context)
        if context.root_connection is not self.connection:
            self._run_elsewhere(run, effect, context)
        elif effect is Control.BEGIN:
            # SQLite apps send their own BEGIN, and ours may be open still.
            if not self._dialect.in_transaction(self._raw):
                run()
        else:
            self._prepare_for(effect)
            try:
                if effect is Control.PROCEDURE and self._deferred:
                    self._run_procedure(run)
                else:
                    run()
            except Exception as error:
                if self._dialect.aborts_transaction(error):
                    self._abort = error
                raise
            self._note(effect, statement, context)

    def _run_procedure(self, run: Callable[[], None]) -> None:
        """We cannot stop a procedure from ending the transaction, but a savepoint shows it."""
        self._send("SAVEPOINT flask_idem_procedure")
        run()
        try:
            self._send("RELEASE SAVEPOINT flask_idem_procedure")
        except self.engine.dialect.loaded_dbapi.Error:
            self.fail(UsageError(_PROCEDURE_ENDED))

    def _open_cursor(self, *args: Any, **options: Any) -> Any:
        # What runs on a cursor that the view took for itself passes none of SQLAlchemy's events.
        if called_by_the_app():
            self._prepare_for(Effect.OPAQUE)
            self._pending = max(self._pending, Effect.OPAQUE)
        return self._raw.cursor(*args, **options)

    def watch_raw_connection(self, other: PoolProxiedConnection) -> None:
        """We cannot see its statements, so we take a commit to mean that it wrote."""
        commit = other.commit

        def vetted_commit() -> None:
            if self.is_open and self._forbids_other_writes():
                self.fail(UsageError(_ESCAPED))
            commit()

        vars(other)["commit"] = vetted_commit

    def _forbids_other_writes(self) -> bool:
        return self._deferred and not _deliberate.get()

    def _run_elsewhere(
        self, run: Callable[[], None], effect: Effect | Control, context: DefaultExecutionContext
    ) -> None:
        forbidden = self._forbids_other_writes()
        if forbidden and effect in (Effect.WRITE, Control.PROCEDURE):
            self.fail(UsageError(_ESCAPED))
        other = context.root_connection.connection
        if other.dbapi_connection is self._raw:
            # SQLite in memory has one connection, and its other users must not end our work.
            vars(other).update(commit=self._view_commits_elsewhere, rollback=_nothing)
            self._guests.add(other)
        run()
        is_opaque = effect is Effect.OPAQUE and context.dialect is self.engine.dialect
        if forbidden and is_opaque and self._wrote(Effect.OPAQUE, context.root_connection):
            self.fail(UsageError(_ESCAPED))

    def _prepare_for(self, effect: Effect | Control) -> None:
        self._settled = False
        self.check()
        if self._abort is not None and effect is not Control.ROLLBACK_TO:
            raise UsageError(_ROLLED_BACK) from self._abort
        if effect is Control.END and self._deferred:
            self.fail(UsageError(_ENDED))
        if effect is Effect.WRITE or effect is Control.SAVEPOINT:
            self._dialect.begin(self._raw)
        # Most views only read after their commit, and a read leaves nothing to roll back.
        if self.is_holding and not self._marked and effect is not Effect.READ:
            self._send(f"SAVEPOINT {_LAST_COMMIT}")
            self._marked = True

    def _note(
        self, effect: Effect | Control, statement: str, context: DefaultExecutionContext
    ) -> None:
        self.has_server_side_cursor |= bool(context.execution_options.get("stream_results"))
        if effect is Control.PROCEDURE:
            self._pending = Effect.WRITE
        elif effect is Control.SAVEPOINT:
            self._pending = max(self._pending, Effect.MARK)
            self._pending_at_savepoint[statement.split()[-1]] = self._pending
        elif effect is Control.ROLLBACK_TO:
            self._pending = self._pending_at_savepoint.get(statement.split()[-1], self._pending)
            self._abort = None
        elif effect is Control.END:
            self._view_commits()
        elif effect is Effect.WRITE and changed_no_row(statement, context):
            self._pending = max(self._pending, Effect.MARK)
        elif isinstance(effect, Effect):
            self._pending = max(self._pending, effect)

    def _view_commits(self) -> None:
        self.check()
        if self._abort is not None:
            error = UsageError(_ROLLED_BACK)
            error.__cause__ = self._abort
            self.fail(error)
        if self._deferred:
            self.is_holding = self._dialect.in_transaction(self._raw)
        else:
            self._raw.commit()
        self._committed = max(self._committed, self._pending)
        self._pending, self._marked = Effect.READ, False

    def _view_commits_elsewhere(self) -> None:
        if not self.is_holding and self._pending is not Effect.WRITE:
            self._raw.commit()

    def _view_rolls_back(self) -> None:
        abort, self._abort = self._abort, None
        pending, self._pending = self._pending, Effect.READ
        if not self.is_holding:
            self._raw.rollback()
        elif self._marked and (abort or pending):
            try:
                self._send(f"ROLLBACK TO SAVEPOINT {_LAST_COMMIT}")
            except self.engine.dialect.loaded_dbapi.Error as error:
                self._lose_held_work(abort or error)
        elif abort:
            self._lose_held_work(abort)

    def _lose_held_work(self, cause: BaseException) -> None:
        # Not raised here, where it would hide the error that the view is rolling back from.
        lost = ConnectionLost if self._dialect.is_outage(cause) else UsageError
        self._doom = self._doom or lost(_ROLLED_BACK)
        self._doom.__cause__ = cause

    def _view_sets_options(self, **options: Any) -> sa.Connection:
        # To change the isolation level, PyMySQL commits and psycopg2 rolls back.
        level = options.get("isolation_level")
        if level and level == self.connection.get_execution_options().get("isolation_level"):
            del options["isolation_level"]
        elif level and self._deferred and (self.is_holding or level == "AUTOCOMMIT"):
            self.fail(UsageError(_ENDED))
        return sa.Connection.execution_options(self.connection, **options)

    def _start_afresh(self) -> None:
        self.is_holding = self._marked = False
        self._committed = self._pending = Effect.READ

    def _send(self, statement: str) -> None:
        # Below SQLAlchemy, which is in the middle of a statement or a rollback of its own.
        with closing(self._raw.cursor()) as cursor:
            cursor.execute(statement)


@contextmanager
def deliberate_writes() -> Iterator[None]:
    token = _deliberate.set(True)
    try:
        yield
    finally:
        _deliberate.reset(token)


def has_unflushed_changes(session: Session) -> bool:
    return session.in_transaction() and bool(
        session.new or session.deleted or any(map(session.is_modified, session.dirty))
    )


def called_by_the_app() -> bool:
    """Whether the function that asks was called from outside SQLAlchemy."""
    return not sys._getframe(2).f_globals.get("__name__", "").startswith("sqlalchemy.")


def in_transaction(sessions: scoped_session[Any]) -> bool:
    """Without making a session, which a replay has no other need of."""
    return sessions.registry.has() and sessions().in_transaction()


def _nothing() -> None:
    pass
