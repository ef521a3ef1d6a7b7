"""The view's transaction, whose commits are held back until the response can join them.

The session is left as it is. It is pinned to one pooled connection, and ``commit`` and
``rollback`` are replaced down there, so every road to a commit arrives at this class.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from .dialects import Dialect
from .effects import Control, Effect, classify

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


class ConnectionLost(Exception):
    """The view carried on after its connection, and so its transaction, was lost."""


class ViewTransaction:
    """With ``deferred=False`` the commits are real, and we only keep track of the writes."""

    def __init__(
        self,
        sessions: scoped_session[Any],
        engine: sa.Engine,
        watched: Collection[sa.Dialect],
        dialect: Dialect,
        *,
        deferred: bool,
    ) -> None:
        self.engine = engine
        self._sessions = sessions
        self._scope = sessions.registry.scopefunc()
        self._watched = watched
        self._dialect = dialect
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
        self._finishing = False
        #: Whether nothing has happened since a real commit.
        self._settled = False
        self._guests: set[PoolProxiedConnection] = set()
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
        vars(self._pooled).update(commit=self._view_commits, rollback=self._view_rolls_back)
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
        if not self._settled:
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

    @property
    def has_flushed_writes(self) -> bool:
        return self._pending is Effect.WRITE

    def has_committed_writes(self) -> bool:
        if self._committed is Effect.CALL and self._dialect.has_written is not None:
            self.discard_uncommitted()
            with self._our_turn():
                return bool(self.connection.scalar(self._dialect.has_written))
        return self._committed is Effect.WRITE

    def discard_uncommitted(self) -> None:
        self._sessions().rollback()
        self.connection.rollback()
        self.check()

    def commit(self, last_write: Callable[[sa.Connection], object] = lambda _: None) -> None:
        """Really commit what the view has committed, together with ``last_write``."""
        self.discard_uncommitted()
        try:
            with self._our_turn(), self.connection.begin():
                last_write(self.connection)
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
        has_work = self.is_holding or self.has_flushed_writes
        if has_work and not self._dialect.in_transaction(self._raw):
            self.fail(UsageError(_ROLLED_BACK))

    def fail(self, error: Exception) -> NoReturn:
        self._doom = self._doom or error
        raise error

    def execute(
        self, run: Callable[[], None], statement: str, context: DefaultExecutionContext
    ) -> None:
        """Run, or refuse, a statement that the view sent through any of the app's engines."""
        effect = classify(statement, context, self._dialect)
        if context.root_connection is not self.connection:
            self._vet_other_connection(effect, context)
            run()
        elif effect is Control.BEGIN:
            # SQLite apps send their own BEGIN, and ours may be open still.
            if not self._dialect.in_transaction(self._raw):
                run()
        elif self._finishing:
            run()
        else:
            self._settled = False
            self._prepare_for(effect)
            try:
                run()
            except Exception as error:
                if self._dialect.aborts_transaction(error):
                    self._abort = error
                raise
            self._note(effect, statement, context)

    def _vet_other_connection(
        self, effect: Effect | Control, context: DefaultExecutionContext
    ) -> None:
        if context.dialect not in self._watched:
            return
        if effect is Effect.WRITE and self._deferred and not _deliberate.get():
            self.fail(UsageError(_ESCAPED))
        other = context.root_connection.connection
        if other.dbapi_connection is self._raw:
            # SQLite in memory has one connection, and its other users must not end our work.
            vars(other).update(commit=self._view_commits_elsewhere, rollback=_nothing)
            self._guests.add(other)

    def _prepare_for(self, effect: Effect | Control) -> None:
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
        if effect is Control.SAVEPOINT:
            self._pending = max(self._pending, Effect.MARK)
            self._pending_at_savepoint[statement.split()[-1]] = self._pending
        elif effect is Control.ROLLBACK_TO:
            self._pending = self._pending_at_savepoint.get(statement.split()[-1], self._pending)
            self._abort = None
        elif effect is Control.END:
            self._view_commits()
        elif effect is Effect.WRITE and _changed_no_row(statement, context):
            self._pending = max(self._pending, Effect.MARK)
        elif isinstance(effect, Effect):
            self._pending = max(self._pending, effect)

    def _view_commits(self) -> None:
        if self._finishing:
            self._raw.commit()
            return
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
        if not self.is_holding and not self.has_flushed_writes:
            self._raw.commit()

    def _view_rolls_back(self) -> None:
        if self._finishing:
            return  # Our own write has failed, and __exit__ undoes everything.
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
        cursor = self._raw.cursor()
        cursor.execute(statement)
        cursor.close()

    @contextmanager
    def _our_turn(self) -> Iterator[None]:
        self._finishing = True
        try:
            yield
        finally:
            self._finishing = False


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


def _changed_no_row(statement: str, context: DefaultExecutionContext) -> bool:
    cursor = context.cursor
    # SQLite counts the rows of a RETURNING only as they are fetched, and a CALL counts none.
    counted = context.is_crud or statement.lstrip()[:6].upper() in {"INSERT", "UPDATE", "DELETE"}
    return counted and cursor.rowcount == 0 and cursor.description is None


def _nothing() -> None:
    pass
