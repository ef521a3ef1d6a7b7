"""``attempt.on_commit``: functions that wait for the real commit."""

from collections.abc import Callable
from typing import Any

from flask import current_app
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from .signals import log


class Callbacks:
    def __init__(self) -> None:
        #: Each function, with the session transactions that must commit before it may run.
        self._waiting: list[tuple[Callable[[], object], set[SessionTransaction]]] = []
        self._due: list[Callable[[], object]] = []
        self._at_last_commit = 0
        self._flushed = False
        self.has_seen_commit = False

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, function: Callable[[], object], session: Session, has_writes: bool) -> None:
        """``function`` shares the fate of the writes, if any, that await a commit right now."""
        needs = set()
        transaction = _innermost(session) if has_writes or self._flushed else None
        while transaction is not None:
            needs.add(transaction)
            transaction = transaction.parent
        self._waiting.append((function, needs))

    def after_flush(self, session: Session, _context: object) -> None:
        self._flushed = True

    def after_commit(self, session: Session) -> None:
        for _, needs in self._waiting:
            needs.discard(_innermost(session))
        if not session.in_nested_transaction():
            self.has_seen_commit, self._flushed = True, False
            self._at_last_commit = len(self)

    def after_soft_rollback(self, session: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self._flushed = False
            self.take(self._at_last_commit)

    def take(self, start: int = 0) -> list[Callable[[], object]]:
        """Remove the waiting functions from ``start`` on, and return those still wanted."""
        taken, self._waiting = self._waiting[start:], self._waiting[:start]
        self._at_last_commit = min(self._at_last_commit, start)
        return [function for function, needs in taken if not needs]

    def confirm(self, functions: list[Callable[[], object]]) -> None:
        self._due += functions

    def run(self, sessions: scoped_session[Any]) -> None:
        for function in self._due:
            try:
                current_app.ensure_sync(function)()
            except Exception:
                log.exception("An on_commit function failed. The response stands.")
                if not sessions.is_active:
                    sessions.rollback()


def _innermost(session: Session) -> Any:
    return session.get_nested_transaction() or session.get_transaction()
