"""Refuses work that leaves changes outside the session with which we would commit it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self
from weakref import ref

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


class Confinement:
    """Follows one piece of work: a view with ``commit=True``, a step, a task or a domain key's.

    We store its key or its result with the commit of one session. Changes that it leaves in another
    would be lost, or would commit without the key. Those that were there before are not its own.
    """

    #: Is told of each write before it is sent, and may refuse it.
    before_write: Callable[[sa.Connection], None] | None = None

    def __init__(self, what: str, advice: str, session: Callable[[], Session | None]) -> None:
        self._what, self._advice, self._session = what, advice, session
        self._thread = owning_thread()
        #: The open transactions in which it may have written, each with a way to find out.
        self._transactions: dict[sa.RootTransaction, Detector] = {}
        self._note_earlier_changes()
        confinements.setdefault(self._thread, []).append(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self.check()
        finally:
            self.close()

    def close(self) -> None:
        self._transactions.clear()
        if self in (running := confinements.get(self._thread, [])):
            running.remove(self)
            if not running:
                del confinements[self._thread]

    def _note_earlier_changes(self) -> None:
        others = other_open_sessions(self._session())
        self._earlier = {ref(session): unflushed_changes(session) for session in others}

    def note_statement(self, connection: sa.Connection, *, is_write: bool) -> None:
        """Note a write, or else a query that calls a function, before it is sent."""
        if is_write and self.before_write:
            self.before_write(connection)
        transaction, session = connection.get_transaction(), self._session()
        if transaction is None or (session is not None and connection in connections_of(session)):
            return
        if transaction not in self._transactions:
            self._transactions = {
                each: d for each, d in self._transactions.items() if each.is_active
            }
        if is_write:
            self._transactions[transaction] = assume_a_write
        elif transaction not in self._transactions:
            dialect, raw = dialect_of(connection.engine), connection.connection.dbapi_connection
            with suppress(Exception):  # The app's own statement will meet the same error.
                if dialect is not UNKNOWN_DIALECT:
                    self._transactions[transaction] = dialect.detector(raw, True)

    def check(self) -> None:
        """If the work has left changes elsewhere, roll them back and raise a ``UsageError``."""
        session = self._session()
        if session is not None and self._sessions_with_changes(session):
            session.flush()  # A library that listens to this one may flush its own session then.
        sessions, own = (
            self._sessions_with_changes(session),
            connections_of(session) if session else {},
        )
        left = [
            transaction
            for transaction, detector in self._transactions.items()
            if transaction.connection not in own and _holds_a_write(transaction, detector)
        ]
        if not (sessions or left):
            return
        where = "unflushed in another session"
        if left:
            where = f"uncommitted on another connection to {left[0].connection.engine.url!r}"
        for other in other_open_sessions(session):
            if other in sessions or any(each.connection in connections_of(other) for each in left):
                other.rollback()  # Or a teardown function might commit them.
        for transaction in left:
            transaction.close()
        raise UsageError(f"{self._what} has left changes {where}. {self._advice}")

    def _sessions_with_changes(self, own: Session | None) -> list[Session]:
        return [
            session
            for session in other_open_sessions(own)
            if has_unflushed_changes(session)
            and not (session.bind and is_ignored(session.bind))
            and _has_grown(self._earlier.get(ref(session), {}), unflushed_changes(session))
        ]


def _has_grown(earlier: Changes, now: Changes) -> bool:
    return any(state not in earlier or earlier[state] != edits for state, edits in now.items())


def _holds_a_write(transaction: sa.RootTransaction, detector: Detector) -> bool:
    connection = transaction.connection
    if not transaction.is_active or connection.invalidated:
        return False
    driver, raw = dialect_of(connection.engine).driver, connection.connection.dbapi_connection
    return driver.in_transaction(raw) and (driver.is_busy(raw) or detector(False))


def is_ignored(bind: Any) -> bool:
    return bool(bind.engine.get_execution_options().get(IGNORE))


def note_statement(connection: sa.Connection, *, is_write: bool) -> None:
    if (running := confinements.get(owning_thread())) and not is_ignored(connection):
        for confinement in running:
            confinement.note_statement(connection, is_write=is_write)


@contextmanager
def unconfined() -> Iterator[None]:
    """Let the block leave changes elsewhere, whatever work this thread is running."""
    running = confinements.pop(thread := owning_thread(), [])
    try:
        yield
    finally:
        for confinement in running:
            confinement._note_earlier_changes()
            confinements.setdefault(thread, []).append(confinement)
