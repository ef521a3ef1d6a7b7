"""Commits each of an operator's changes with its history entry, and lists those entries."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransactionOrigin

from ..commits.changes import CALLS, connections_of, connections_with, has_uncommitted_changes
from ..commits.pending import expect_commit
from ..commits.pin import pin_of
from ..database.compiled import Row
from ..lifecycle.runtime import Runtime
from ..storage.history import Entry
from ..storage.identity import caller_prefix
from ..storage.tables import BY_LENGTH, REASON_LENGTH
from .arguments import PAGE, caller_of, checked_text, id_of, not_a_cursor
from .times import from_milliseconds, to_milliseconds

T = TypeVar("T")

Action = Literal["free", "answer", "discard", "run", "stop", "forget", "erase"]


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """Describes something that an operator has done. It holds no key, caller or body.

    :param id: The record's id, or ``None`` for the erasure of a caller.
    :param route: The record's route, or a domain key's name.
    :param action: ``"free"``, ``"answer"``, ``"discard"``, ``"forget"`` or ``"erase"``. For a
        waiting task it is ``"run"`` in place of ``"free"``, and ``"stop"`` if discarding it has
        made it a case.
    :param status: The status of a supplied answer.
    :param by: Who did it.
    :param reason: The reason that they gave.
    :param time: When they did it.
    :param caller_hash: The hash of the caller's scope, in hexadecimal.
    :param cursor: What to pass as ``after=`` for the entries that follow this one.
    """

    id: str | None
    route: str | None
    action: Action
    status: int | None
    by: str | None
    reason: str | None
    time: datetime
    caller_hash: str | None
    cursor: str


class Audit:
    """Runs one operator's changes in a transaction, and adds their entries to the history."""

    _connection: sa.Connection | None = None
    _has_entries = False

    def __init__(
        self, runtime: Runtime, by: str | None, reason: str | None, session: object = None
    ) -> None:
        self._runtime = runtime
        self._given = None if session is None else runtime.sessions.chosen(session)
        self._by = checked_text(by, "by", BY_LENGTH)
        self._reason = checked_text(reason, "reason", REASON_LENGTH)

    def transact(self, changes: Callable[[], T]) -> T:
        """Run ``changes`` in the app's transaction if it has one to commit, and else in our own."""
        runtime, database = self._runtime, self._runtime.store.database
        if (session := self._given or self._session_to_join()) is None:
            self._connection = None
            return database.transact(changes)
        connection = self._connection = runtime.main_connection(session)
        database.begin(connection)
        pooled = connection.connection
        is_autocommit = database.dialect.is_outside_transaction(pooled)
        # The app may catch an error, and commit.
        with nullcontext() if is_autocommit else connection.begin_nested():
            result = database.transact(changes, pooled)
        if self._has_entries and not is_autocommit:
            expect_commit(session, connection, "A resolve, forget or erase")
        return result

    def _session_to_join(self) -> Session | None:
        """Return the app's session if it has a transaction that it has yet to commit.

        Any other is left alone. Committing it would end its locks and any streamed result.
        """
        if (session := self._runtime.sessions.existing()) is None:
            return None
        transaction = session.get_transaction()
        is_explicit = transaction and transaction.origin is not SessionTransactionOrigin.AUTOBEGIN
        joins = is_explicit or pin_of(session) or has_uncommitted_changes(session)
        return session if joins or self._has_hidden_writes(session) else None

    def _has_hidden_writes(self, session: Session) -> bool:
        database, calling = self._runtime.store.database, connections_with(session, CALLS)
        # Beyond the session's own transaction, the database would report earlier writes too.
        return self._runtime.bound_connection(session) is None and any(
            database.has_written(each.connection, has_called=each in calling)
            for each in connections_of(session)
            if database.is_reached_by(each) and not each.invalidated
        )

    def enter(
        self,
        action: Action,
        record_id: bytes | None,
        route: str | None,
        prefix: bytes | None,
        status: int | None = None,
    ) -> None:
        """Add an entry. ``prefix`` is the caller's hash."""
        caller_hash = prefix.hex() if prefix else None
        entry = Entry(record_id, route, action, status, self._by, self._reason, caller_hash)
        self._runtime.store.history.add(entry, self._connection)
        self._has_entries = True


def entries(
    runtime: Runtime, record_id: str | None, caller: object, after: HistoryEntry | str | None
) -> Iterator[HistoryEntry]:
    """Yield the entries, newest first."""
    id_ = None if record_id is None else id_of(record_id)
    caller_hash = None if caller is None else caller_prefix(caller_of(caller)).hex()
    before = None if after is None else _number(getattr(after, "cursor", after))
    while rows := runtime.store.history.page(id_, caller_hash, before, PAGE):
        yield from map(_entry, rows)
        before = rows[-1].number


def about(runtime: Runtime, prefixes: Iterable[bytes]) -> list[HistoryEntry]:
    """List the newest entries about the records whose ids start with any of the prefixes."""
    rows = [row for each in prefixes for row in runtime.store.history.page(each, None, None, PAGE)]
    return [_entry(row) for row in sorted(rows, key=lambda row: -row.number)]


def _number(cursor: object) -> int:
    if not (isinstance(cursor, str) and cursor.isdecimal() and len(cursor) < 19):
        raise not_a_cursor()
    return int(cursor)


def _entry(row: Row) -> HistoryEntry:
    return HistoryEntry(
        id=row.record_id and row.record_id.hex(),
        route=row.route,
        action=row.action,
        status=row.status,
        by=row.operator,
        reason=row.reason,
        time=from_milliseconds(row.written_at),
        caller_hash=row.caller_hash,
        cursor=str(row.number),
    )


def prune(runtime: Runtime, before: datetime) -> int:
    return sum(runtime.store.history.prune(to_milliseconds(before)))
