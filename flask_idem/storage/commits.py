"""Commits and rollbacks as the view sees them, played inside one real transaction."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, NoReturn

from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from .dialects import Dialect
from .effects import Control, Effect, changed_no_row

_ROLLED_BACK = (
    "The database has already rolled back this request's transaction, so its writes are gone."
    " Let database errors propagate, or run a statement that may fail under"
    " db.session.begin_nested()."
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


class Commits:
    """With ``deferred=False`` the commits are real, and we only keep track of the writes."""

    def __init__(self, pooled: PoolProxiedConnection, dialect: Dialect, *, deferred: bool) -> None:
        self._pooled = pooled
        self._raw: Any = pooled.dbapi_connection
        self._dialect = dialect
        self.deferred = deferred
        #: An error after which only a successful rollback shows that the transaction is alive.
        self._abort: BaseException | None = None
        #: Why this attempt must fail, even if the view has swallowed the exception.
        self._doom: Exception | None = None
        self.start_afresh()

    def start_afresh(self) -> None:
        #: The most that the view has done up to its last commit, and since.
        self.committed = self.pending = Effect.READ
        self._pending_at_savepoint: dict[str, Effect] = {}
        #: Whether a commit is being held back, and whether a savepoint marks that spot yet.
        self.is_holding = self._marked = False

    @property
    def has_work(self) -> bool:
        return self.is_holding or self.pending is Effect.WRITE

    def commit(self) -> None:
        self.check()
        if self._abort is not None:
            self.fail(UsageError(_ROLLED_BACK), self._abort)
        if self.deferred:
            self.is_holding = self._dialect.in_transaction(self._raw)
        else:
            self._raw.commit()
        self.committed = max(self.committed, self.pending)
        self.pending, self._marked = Effect.READ, False

    def rollback(self) -> None:
        abort, self._abort = self._abort, None
        pending, self.pending = self.pending, Effect.READ
        if not self.is_holding:
            self._raw.rollback()
        elif self._marked and (abort or pending):
            try:
                self._send("ROLLBACK TO SAVEPOINT flask_idem_last_commit")
            except Exception as error:
                self._lose_held_work(abort or error)
        elif abort:
            self._lose_held_work(abort)

    def _lose_held_work(self, cause: BaseException) -> None:
        # Not raised here, where it would hide the error that the view is rolling back from.
        lost = ConnectionLost if self._dialect.is_outage(cause) else UsageError
        self._doom = self._doom or lost(_ROLLED_BACK)
        self._doom.__cause__ = cause

    def execute(
        self,
        run: Callable[[], None],
        effect: Effect | Control,
        statement: str,
        context: DefaultExecutionContext,
    ) -> None:
        # SQLite apps send their own BEGIN, and ours may be open still.
        if effect is Control.BEGIN and self._dialect.in_transaction(self._raw):
            return
        self.prepare_for(effect)
        try:
            if effect is Control.PROCEDURE and self.deferred:
                self._run_procedure(run)
            else:
                run()
        except Exception as error:
            if self._dialect.aborts_transaction(error):
                self._abort = error
            raise
        if effect is Control.SAVEPOINT:
            self._pending_at_savepoint[statement.split()[-1]] = self.pending
        elif effect is Control.ROLLBACK_TO:
            self.pending = self._pending_at_savepoint.get(statement.split()[-1], self.pending)
            self._abort = None
        elif effect is Control.END:
            self.commit()
        elif effect is Control.PROCEDURE or (
            effect is Effect.WRITE and not changed_no_row(statement, context)
        ):
            self.pending = Effect.WRITE

    def prepare_for(self, effect: Effect | Control) -> None:
        self.check()
        if self._abort is not None and effect is not Control.ROLLBACK_TO:
            raise UsageError(_ROLLED_BACK) from self._abort
        # Most views only read after their commit, and a read leaves nothing to roll back.
        if effect is Effect.READ:
            return
        if effect is Control.END:
            self.refuse_to_end()
        if effect is Effect.WRITE or effect is Control.SAVEPOINT:
            self._dialect.begin(self._raw)
        if self.is_holding and not self._marked:
            self._send("SAVEPOINT flask_idem_last_commit")
            self._marked = True
        # A write counts as one only when it has succeeded.
        self.pending = max(self.pending, Effect.OPAQUE if effect is Effect.OPAQUE else Effect.MARK)

    def _run_procedure(self, run: Callable[[], None]) -> None:
        """We cannot stop a procedure from ending the transaction, but a savepoint shows it."""
        self._send("SAVEPOINT flask_idem_procedure")
        run()
        try:
            self._send("RELEASE SAVEPOINT flask_idem_procedure")
        except Exception as error:
            lost = ConnectionLost if self._dialect.is_outage(error) else UsageError
            self.fail(lost(_PROCEDURE_ENDED), error)

    def refuse_to_end(self) -> None:
        if self.deferred:
            self.fail(UsageError(_ENDED))

    def check(self) -> None:
        self.raise_if_doomed()
        if not self._pooled.is_valid:
            self.fail(ConnectionLost("The database connection was lost during the view."))
        if self.has_work and not self._dialect.in_transaction(self._raw):
            self.fail(UsageError(_ROLLED_BACK))

    def raise_if_doomed(self) -> None:
        if self._doom is not None:
            raise self._doom

    def fail(self, error: Exception, cause: BaseException | None = None) -> NoReturn:
        """Raise ``error``, and again at the end if the view swallows it."""
        self._doom = self._doom or error
        raise error from cause or error.__cause__

    def _send(self, statement: str) -> None:
        # Below SQLAlchemy, which is in the middle of a statement or a rollback of its own.
        with closing(self._raw.cursor()) as cursor:
            cursor.execute(statement)
