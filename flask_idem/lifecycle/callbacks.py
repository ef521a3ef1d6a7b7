"""Keeps the functions of ``attempt.on_commit`` until the real commit."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from weakref import ref

from flask import current_app, has_app_context
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

from ..commits.changes import (
    commit_lone_tasks,
    has_uncommitted_changes,
    innermost,
    other_open_sessions,
    serial_numbers,
)
from ..commits.sessions import RequestSession, Sessions
from ..signals import log

#: These keys in a session's ``vars`` serve functions that are registered outside any attempt.
CALLBACKS, HAS_COMMITTED = "flask_idem.callbacks", "flask_idem.has_committed"


@dataclass(slots=True)
class _Callback:
    """A registered function, with a number that gives the order of registration."""

    function: Callable[[], object]
    number: int


class Callbacks:
    """Runs each ``on_commit`` function after the commit that it belongs to.

    A function that is added inside a savepoint, or after uncommitted writes, belongs to their
    commit. Any other belongs to the last commit, or to the next if there has been none. It is
    *waiting* until that commit, *held* while the commit is held, and then *due*.
    """

    _last_committed: ref[SessionTransaction] | None = None
    #: The serial number at which the attempt began. With no attempt, no other session counts.
    _began = sys.maxsize
    has_committed = _is_holding = _is_running = _is_paused = False

    def __init__(self, session: RequestSession) -> None:
        self._session = session
        self._sessions = session.sessions
        #: By the transaction or savepoint that they belong to. ``None`` is whichever ends next.
        self._waiting: dict[SessionTransaction | None, list[_Callback]] = {}
        self._held: list[_Callback] = []
        self._due: list[_Callback] = []

    @classmethod
    def of_session(cls, sessions: Sessions) -> "Callbacks":
        """Return the current session's own callbacks, for code that runs in no attempt."""
        info = vars(sessions.current())
        if CALLBACKS not in info:
            info[CALLBACKS] = callbacks = cls(RequestSession(sessions))
            callbacks.has_committed = HAS_COMMITTED in info
        found: Callbacks = info[CALLBACKS]
        return found

    @classmethod
    def for_attempt(cls, session: RequestSession) -> "Callbacks":
        """Return an attempt's callbacks, with any that hooks have added. They await ``release``."""
        existing = session.sessions.existing()
        callbacks = vars(existing).pop(CALLBACKS, None) if existing else None
        callbacks = cls(session) if callbacks is None else callbacks
        callbacks.has_committed, callbacks._is_paused = False, True
        callbacks._began = callbacks.mark()
        return callbacks

    def __bool__(self) -> bool:
        return bool(self._waiting or self._held or self._due)

    def add(self, function: Callable[[], object]) -> None:
        own = self._sessions.current()
        transaction = self._to_wait_for(own)
        if transaction is None:  # The view may be writing through a session that it has opened.
            others = reversed(other_open_sessions(own, since=self._began))
            transaction = next(filter(None, map(self._to_wait_for, others)), None)
        callback = _Callback(function, next(serial_numbers))
        if transaction is None and (self.has_committed or self._is_running):
            (self._held if self._is_holding else self._due).append(callback)
            self.run()
        else:
            self._waiting.setdefault(transaction, []).append(callback)

    def _to_wait_for(self, session: Session) -> SessionTransaction | None:
        transaction = innermost(session)
        # SQLAlchemy begins a transaction for a mere read, such as a refresh after the commit.
        is_implied = transaction and transaction.origin is SessionTransactionOrigin.AUTOBEGIN
        # Looking for changes takes longer with each of them, so one finding serves the transaction.
        if is_implied and not (transaction in self._waiting or has_uncommitted_changes(session)):
            return None
        return transaction

    def committed(self, session: Session, *, is_held: bool = False) -> None:
        """Note that the session has committed its innermost transaction or savepoint."""
        transaction = innermost(session)
        if transaction is not None and transaction.nested:
            if released := self._take(transaction):
                self._waiting.setdefault(transaction.parent, []).extend(released)
            return
        self._last_committed = ref(transaction) if transaction else None
        is_own = self._session.is_this(session)
        has_any = transaction and self._waiting
        done = self._take(transaction, *([None] if is_own else [])) if has_any else []
        if is_own:
            self.has_committed, self._is_holding = True, is_held
            self._held += done
            if not is_held:
                self._due += self._held
                self._held = []
        else:
            self._due += done

    def ended(self, session: Session, transaction: SessionTransaction) -> None:
        """Drop what was waiting for a transaction that has ended, and run what is due."""
        if self._waiting:
            self._take(transaction)
        is_ready = self._due and not self._is_paused
        if is_ready and self._last_committed and transaction is self._last_committed():
            # ``with session.begin()`` has yet to exit, and would refuse a function's statements.
            session._trans_context_manager = None
            self.run()

    def rolled_back(self) -> None:
        self._take(None)

    def mark(self) -> int:
        """Return a position from which ``undo`` can drop the functions that are added later."""
        return next(serial_numbers)

    def undo(self, since: int | None = None) -> None:
        """Drop the functions whose commits were only held, or all that came after a ``mark``."""
        if since is None:
            self._waiting, self._held = {}, []
        else:
            for group in (*self._waiting.values(), self._held, self._due):
                group[:] = [callback for callback in group if callback.number < since]
            self._waiting = {each: group for each, group in self._waiting.items() if group}
        self._is_holding = False

    def release(self, *, succeeded: bool) -> None:
        """Let functions run, now that the view has answered.

        If the view has succeeded and has nothing to commit, those that await a commit run too.
        """
        self._is_paused = False
        if succeeded and self._waiting and not self._has_uncommitted_changes():
            self._due += self._take(None)
        if self._due:
            self._session = RequestSession(self._sessions)  # The request's context may be gone.
            self.run()

    @property
    def has_due(self) -> bool:
        return bool(self._due)

    def run(self) -> None:
        """Run the functions that are due.

        Skip them while the session has uncommitted changes, which their commits would include.
        """
        is_ready = self._due and not (self._is_paused or self._is_running) and has_app_context()
        if not is_ready or self._has_uncommitted_changes():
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
            commit_lone_tasks(self._sessions.existing())
        except Exception:
            log.exception("An on_commit function failed. The commit stands.")
            if session := self._sessions.in_transaction():
                session.rollback()

    def _has_uncommitted_changes(self) -> bool:
        session = self._sessions.in_transaction() if has_app_context() else None
        return session is not None and has_uncommitted_changes(session)

    def _take(self, *transactions: SessionTransaction | None) -> list[_Callback]:
        return [callback for each in transactions for callback in self._waiting.pop(each, ())]
