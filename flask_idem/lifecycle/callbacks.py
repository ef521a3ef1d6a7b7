"""``attempt.on_commit``: functions that wait for the real commit."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import count

import sqlalchemy as sa
from flask import current_app, has_app_context
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

from ..commits.sessions import Sessions, current_context, has_uncommitted_changes, innermost
from ..signals import log

#: In a session's ``info``, for functions that are registered outside any attempt.
_CALLBACKS, _HAS_COMMITTED = "flask_idem.callbacks", "flask_idem.has_committed"

current_callbacks: ContextVar["Callbacks | None"] = ContextVar("callbacks", default=None)
_numbers = count()


@dataclass(slots=True)
class _Callback:
    function: Callable[[], object]
    number: int
    #: The transaction or savepoint whose fate it shares. ``None`` is whichever ends next.
    transaction: SessionTransaction | None


class Callbacks:
    """A function belongs to the savepoint or the uncommitted writes in whose midst it is added.

    With neither, it belongs to the last commit, or to the next if there has been none.
    """

    def __init__(self, sessions: Sessions, *, has_committed: bool = False) -> None:
        self._sessions = sessions
        self._context = current_context()
        self._waiting: list[_Callback] = []
        self._held: list[_Callback] = []
        self._due: list[_Callback] = []
        self._has_committed = has_committed
        self._last_committed: SessionTransaction | None = None
        self._is_holding = self._is_running = self._is_paused = False

    @classmethod
    def of_session(cls, sessions: Sessions) -> "Callbacks":
        info = sessions.current().info
        if _CALLBACKS not in info:
            info[_CALLBACKS] = cls(sessions, has_committed=_HAS_COMMITTED in info)
        callbacks: Callbacks = info[_CALLBACKS]
        return callbacks

    @classmethod
    def for_attempt(cls, sessions: Sessions) -> "Callbacks":
        """Takes over what hooks have registered. Nothing runs until ``release``."""
        session = sessions.existing()
        callbacks = session.info.pop(_CALLBACKS, None) if session else None
        callbacks = cls(sessions) if callbacks is None else callbacks
        callbacks._has_committed, callbacks._is_paused = False, True
        return callbacks

    def __len__(self) -> int:
        return len(self._waiting) + len(self._held) + len(self._due)

    def add(self, function: Callable[[], object]) -> None:
        session = self._sessions.current()
        transaction = innermost(session)
        # SQLAlchemy begins a transaction for a mere read, such as a refresh after the commit.
        is_implied = transaction and transaction.origin is SessionTransactionOrigin.AUTOBEGIN
        if is_implied and not has_uncommitted_changes(session):
            transaction = None
        callback = _Callback(function, next(_numbers), transaction)
        if transaction is None and (self._has_committed or self._is_running):
            (self._held if self._is_holding else self._due).append(callback)
            self.run()
        else:
            self._waiting.append(callback)

    def committed(self, session: Session, *, is_held: bool = False) -> None:
        transaction = innermost(session)
        if transaction is not None and transaction.nested:
            for callback in self._waiting:
                if callback.transaction is transaction:
                    callback.transaction = transaction.parent
            return
        self._last_committed = transaction
        is_own = self._context is current_context() and session is self._sessions.existing()
        done = self._take(transaction, *([None] if is_own else [])) if transaction else []
        if is_own:
            self._has_committed, self._is_holding = True, is_held
            self._held += done
            if not is_held:
                self._due, self._held = self._due + self._held, []
        else:
            self._due += done

    def ended(self, session: Session, transaction: SessionTransaction) -> None:
        self._take(transaction)
        if transaction is self._last_committed and self._due and not self._is_paused:
            # ``with session.begin()`` has yet to exit, and would refuse a function's statements.
            session._trans_context_manager = None
            self.run()

    def rolled_back(self) -> None:
        self._take(None)

    def mark(self) -> int:
        return next(_numbers)

    def undo(self, since: int | None = None) -> None:
        """Drop the functions whose commits were only held, or all that came after a ``mark``."""
        if since is None:
            self._waiting, self._held = [], []
        else:
            self._waiting, self._held, self._due = (
                [callback for callback in group if callback.number < since]
                for group in (self._waiting, self._held, self._due)
            )
        self._is_holding = False

    def release(self, *, succeeded: bool) -> None:
        """The view has answered. With no commit to come, its success stands for one."""
        self._is_paused, self._context = False, current_context()
        if succeeded and self._waiting and not self._has_work_in_hand():
            self._due += self._take(None)
        self.run()

    @property
    def has_due(self) -> bool:
        return bool(self._due)

    def run(self) -> None:
        """Unless a function's commit would take someone's half-done work along."""
        is_ready = self._due and not (self._is_paused or self._is_running) and has_app_context()
        if not is_ready or self._has_work_in_hand():
            return
        self._is_running = True
        try:
            while self._due:
                due, self._due = sorted(self._due, key=lambda callback: callback.number), []
                for callback in due:
                    self._call(callback.function)
        finally:
            self._is_running = False

    def _call(self, function: Callable[[], object]) -> None:
        try:
            current_app.ensure_sync(function)()
        except Exception:
            log.exception("An on_commit function failed. The commit stands.")
            if session := self._sessions.in_transaction():
                session.rollback()

    def _has_work_in_hand(self) -> bool:
        session = self._sessions.in_transaction() if has_app_context() else None
        return session is not None and has_uncommitted_changes(session)

    def _take(self, *transactions: SessionTransaction | None) -> list[_Callback]:
        taken = [c for c in self._waiting if c.transaction in transactions]
        if taken:
            self._waiting = [c for c in self._waiting if c.transaction not in transactions]
        return taken


def callbacks_of(session: Session) -> Callbacks | None:
    callbacks = current_callbacks.get()
    return session.info.get(_CALLBACKS) if callbacks is None else callbacks


@cache
def follow_sessions() -> None:
    """Tell the callbacks what becomes of each transaction."""

    @sa.event.listens_for(Session, "after_commit")
    def on_commit(session: Session) -> None:
        if not session.in_nested_transaction():
            session.info[_HAS_COMMITTED] = True
        if (callbacks := callbacks_of(session)) is not None:
            callbacks.committed(session)

    @sa.event.listens_for(Session, "after_transaction_end")
    def on_end(session: Session, transaction: SessionTransaction) -> None:
        if (callbacks := callbacks_of(session)) is not None:
            callbacks.ended(session, transaction)

    @sa.event.listens_for(Session, "after_soft_rollback")
    def on_rollback(session: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None and (callbacks := callbacks_of(session)) is not None:
            callbacks.rolled_back()
