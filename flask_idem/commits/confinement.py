"""Refuses work that leaves changes outside the session with which we would commit it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Self
from weakref import WeakKeyDictionary, ref

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ..database.dialects import UNKNOWN_DIALECT, Detector, assume_a_write, dialect_of
from ..errors import UsageError
from .changes import (
    Changes,
    connections_of,
    has_unflushed_changes,
    other_open_sessions,
    unflushed_changes,
)
from .threads import owning_thread

#: The execution option by which an app leaves an engine out.
IGNORE = "idempotency_ignore"

#: The work that each thread is running, from the outermost in.
confinements: dict[object, list["Confinement"]] = {}
#: The innermost ``with`` block's work, which threads that copy its context also see.
_entered: ContextVar["Confinement | None"] = ContextVar("flask_idem.confinement", default=None)


class Confinement:
    """Follows one piece of work: a view with ``commit=True``, a step, a task or a domain key's.

    We store its key or its result with the commit of one session. Changes that it leaves in another
    would be lost, or would commit without the key. Those that were there before are not its own.
    """

    #: Is told of each write before it is sent, and may refuse it.
    before_write: Callable[[sa.Connection], None] | None = None
    _has_closed_a_session_with_changes = False

    def __init__(self, what: str, advice: str, session: Callable[[], Session | None]) -> None:
        self._what, self._advice, self._session = what, advice, session
        self._thread = owning_thread()
        #: The open transactions in which it may have written, each with a way to find out.
        self._transactions: dict[sa.RootTransaction, Detector] = {}
        #: The same for those that another session began, where a raw cursor may have written.
        self._begun: WeakKeyDictionary[sa.RootTransaction, Detector] = WeakKeyDictionary()
        #: Sessions with no connection, which the garbage collector would take with their changes.
        self.unconnected: set[Session] = set()
        self._earlier = self._unflushed_elsewhere()
        confinements.setdefault(self._thread, []).append(self)

    def __enter__(self) -> Self:
        self._token = _entered.set(self)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        _entered.reset(self._token)
        try:
            if error is None:
                self.check()
        finally:
            self.close()

    def close(self) -> None:
        self._transactions.clear()
        self.unconnected.clear()
        if self in (running := confinements.get(self._thread, [])):
            running.remove(self)
            if not running:
                del confinements[self._thread]

    def _unflushed_elsewhere(self) -> dict[ref[Session], Changes]:
        others = other_open_sessions(self._session())
        return {ref(session): unflushed_changes(session) for session in others}

    def excuse_changes_since(self, before: dict[ref[Session], Changes]) -> None:
        """Excuse the objects that have changed since ``before``, unless they counted then."""
        for session, now in self._unflushed_elsewhere().items():
            earlier, then = self._earlier.setdefault(session, {}), before.get(session, {})
            counted = _newer(earlier, then)
            earlier.update((state, edits) for state, edits in now.items() if state not in counted)

    def note_begin(self, session: Session, connection: sa.Connection) -> None:
        """Note that a session has taken a connection."""
        self.unconnected.discard(session)
        is_other = isinstance(session.bind, sa.Engine) and session is not self._session()
        if not is_other or is_ignored(connection):
            return
        transaction = connection.get_transaction()
        if transaction and (detector := _detector_for(connection, has_other_writes=False)):
            self._begun[transaction] = lambda _: detector(True)

    def note_close(self, session: Session) -> None:
        """Note whether closing another session drops changes that it has not rolled back."""
        self.unconnected.discard(session)
        # On an exception's way up, a close is the usual way to roll back.
        if session is (own := self._session()) or not session.is_active or sys.exception():
            return
        taken = connections_of(session)
        if self._has_new_changes(session) or self._left_open(own, taken.__contains__):
            self._has_closed_a_session_with_changes = True

    def note_statement(self, connection: sa.Connection, *, is_write: bool) -> None:
        """Note a write, or else a query that calls a function, before it is sent."""
        if is_write and self.before_write:
            self.before_write(connection)
        transaction, session = connection.get_transaction(), self._session()
        if transaction is None or (session is not None and connection in connections_of(session)):
            return
        if is_new := transaction not in self._transactions:
            self._transactions = {
                each: d for each, d in self._transactions.items() if each.is_active
            }
        if is_write:
            self._transactions[transaction] = assume_a_write
        elif is_new and (detector := _detector_for(connection, has_other_writes=True)):
            self._transactions[transaction] = detector

    def check(self, *, may_flush: bool = True) -> None:
        """If the work has left changes elsewhere, roll them back and raise a ``UsageError``."""
        session = self._session()
        if may_flush and session is not None and self._sessions_with_changes(session):
            session.flush()  # A library that listens to this one may flush its own session then.
        sessions, left = self._sessions_with_changes(session), self._left_open(session)
        if left:
            where = f"uncommitted on another connection to {left[0].connection.engine.url!r}"
        elif sessions:
            where = "unflushed in another session"
        elif self._has_closed_a_session_with_changes:
            where = "in another session, which it closed with no commit or rollback"
        else:
            return
        for other in other_open_sessions(session):
            if other in sessions or any(each.connection in connections_of(other) for each in left):
                other.rollback()  # Or a teardown function might commit them.
        for transaction in left:
            transaction.close()
        raise UsageError(f"{self._what} has left changes {where}. {self._advice}")

    def _left_open(
        self, own: Session | None, is_asked: Callable[[sa.Connection], bool] = bool
    ) -> list[sa.RootTransaction]:
        owned = connections_of(own) if own else {}
        return [
            transaction
            for transaction, detector in {**self._begun, **self._transactions}.items()
            if transaction.connection not in owned
            and is_asked(transaction.connection)
            and _holds_a_write(transaction, detector)
        ]

    def _sessions_with_changes(self, own: Session | None) -> list[Session]:
        return list(filter(self._has_new_changes, other_open_sessions(own)))

    def _has_new_changes(self, session: Session) -> bool:
        if not has_unflushed_changes(session) or is_ignored(session.bind):
            return False
        return bool(_newer(self._earlier.get(ref(session), {}), unflushed_changes(session)))


def _newer(earlier: Changes, now: Changes) -> set[object]:
    return {state for state, edits in now.items() if earlier.get(state, ...) != edits}


def _detector_for(connection: sa.Connection, *, has_other_writes: bool) -> Detector | None:
    """Return a way to ask whether the connection writes from now on, if its database has one."""
    if (dialect := dialect_of(connection.engine)) is not UNKNOWN_DIALECT:
        with suppress(Exception):  # The app's own statement will meet the same error.
            return dialect.detector(connection.connection.dbapi_connection, has_other_writes)
    return None


def _holds_a_write(transaction: sa.RootTransaction, detector: Detector) -> bool:
    connection = transaction.connection
    if not transaction.is_active or connection.invalidated:
        return False
    driver, raw = dialect_of(connection.engine).driver, connection.connection.dbapi_connection
    # A connection cannot be asked while it streams a query's rows, or once it is aborted.
    can_tell = detector is assume_a_write or not (driver.is_busy(raw) or driver.has_failed(raw))
    return driver.in_transaction(raw) and can_tell and detector(False)


def is_ignored(bind: Any) -> bool:
    return bool(bind and bind.engine.get_execution_options().get(IGNORE))


def running_confinements() -> list[Confinement]:
    return confinements.get(owning_thread(), [])


def note_statement(connection: sa.Connection, *, is_write: bool) -> None:
    if is_ignored(connection):
        return
    for confinement in (running := running_confinements()):
        confinement.note_statement(connection, is_write=is_write)
    work = None if running or not is_write else _entered.get()
    if work and work.before_write and work in confinements.get(work._thread, ()):
        work.before_write(connection)


@contextmanager
def unconfined() -> Iterator[None]:
    """Let the block leave changes elsewhere, whatever work this thread is running."""
    running = confinements.pop(thread := owning_thread(), [])
    entered = _entered.get()
    _entered.set(None)
    earlier = [confinement._unflushed_elsewhere() for confinement in running]
    try:
        yield
    finally:
        _entered.set(entered)
        for confinement, before in zip(running, earlier, strict=True):
            confinement.excuse_changes_since(before)
            confinements.setdefault(thread, []).append(confinement)
