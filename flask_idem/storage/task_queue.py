"""Stores the tasks that have yet to finish.

A row only says when to try a task. It is the task's record that makes it take effect once. A row
with no due time is *parked*: its task has become a case, and no worker takes it.
"""

from collections.abc import Iterator, Mapping, Sequence
from heapq import nsmallest
from itertools import chain, takewhile
from time import monotonic
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection

from ..database.compiled import Compiled, Row
from ..database.database import Database
from .case_index import Position, comes_after
from .identity import random_number
from .records import State
from .tables import ROUTE_LENGTH, MainDatabase

#: How long before its commit a task's row is usually written, at most.
_COMMIT_MS = 250
#: Scans from the start take this share of the time, and are at most this far apart.
_FULL_SCANS_SHARE, _LONGEST_SECONDS = 0.01, 30


class DueTasks:
    """Remembers for each name its *floor*: the time before which no task was due when last polled.

    While any session holds an old snapshot, the database keeps the index entries of finished tasks,
    and a scan from the start reads them all. A scan from the floor does not. A task that commits
    late may be below the floor, so now and then a poll does scan from the start.
    """

    def __init__(self, database: Database, table: sa.Table) -> None:
        self._database = database
        self._table = table
        self._queries: dict[tuple[str, ...], Compiled] = {}
        self._floors: dict[str, int] = {}
        self._next_full_scan = 0.0
        #: Grows each time that the floors are lowered, so that a poll in flight cannot raise them.
        self._lowerings = 0

    def floor(self, name: str) -> int:
        return self._floors.get(name, 0)

    def look_back(self, seconds: float | None = None) -> None:
        """Lower the floors by ``seconds``, or with ``None`` have the next poll scan everything."""
        self._lowerings += 1
        floors = self._floors.copy().items() if seconds is not None else ()
        self._floors = {name: floor - int((seconds or 0) * 1000) for name, floor in floors}

    def due_names(self, names: tuple[str, ...]) -> list[str]:
        """Return the names that have a task due."""
        started, lowerings = monotonic(), self._lowerings
        floors = self._floors if started < self._next_full_scan else {}
        values = {f"floor_{place}": floors.get(name, 0) for place, name in enumerate(names)}
        ((now, *firsts),) = self._database.rows(self._query(names), values)
        if not floors:
            pause = (monotonic() - started) / _FULL_SCANS_SHARE
            self._next_full_scan = started + min(pause, _LONGEST_SECONDS)
        first_of = dict(zip(names, firsts, strict=True))
        found = {n: min(now - _COMMIT_MS, now if at is None else at) for n, at in first_of.items()}
        if lowerings != self._lowerings:
            found = {name: min(floor, self.floor(name)) for name, floor in found.items()}
        self._floors = found
        return [name for name, first in first_of.items() if first is not None]

    def _query(self, names: tuple[str, ...]) -> Compiled:
        if names not in self._queries:  # It is asked many times a second, so compiled once.
            columns, now = self._table.c, self._database.dialect.now
            firsts = (
                sa.select(columns.due_at)
                .where(columns.name == name)
                .where(
                    columns.due_at.between(sa.bindparam(f"floor_{place}", 0, sa.BigInteger), now)
                )
                .order_by(columns.due_at)
                .limit(1)
                .scalar_subquery()
                for place, name in enumerate(names)
            )
            self._queries[names] = self._database.compile(sa.select(now, *firsts))
        return self._queries[names]


#: The ``owner`` of the row that a keyed call adds in case it does not finish. No worker uses it.
#: A defer that meets such a row leaves it due soon, and puts its own due time there, negated.
_CALL = -1
#: The ``error`` of a task that has run for longer than an attempt should.
OVERDUE = "overdue"


class ExistingRow(NamedTuple):
    """Holds what a keyed call or defer needs to know of the row that is under its key."""

    payload: bytes
    is_for_a_call: bool
    is_case: bool


class TaskQueue:
    """Holds the statements on the table of tasks."""

    def __init__(self, database: MainDatabase, table: sa.Table) -> None:
        self.table = table
        self.database = self._database = database
        self._now = now = database.dialect.now
        columns, compile_ = table.c, database.compile
        # SQLAlchemy keeps the columns' own names for itself in an UPDATE.
        given = {n: sa.bindparam(f"its_{n}", None, columns[n].type) for n in columns.keys()}  # noqa: SIM118
        this_task = columns.id == given["id"]
        due_at = now + sa.bindparam("delay_ms", None, sa.BigInteger)
        row = {name: given[name] for name in ("id", "name", "payload", "owner", "error")}
        zero = sa.literal_column("0", sa.Integer)
        insert = database.dialect.insert_if_absent(table).inline()
        self._add = compile_(insert.values(**row, created_at=now, due_at=due_at, tries=zero))
        self._remove = compile_(sa.delete(table).where(this_task))
        read = sa.select(columns.payload, columns.owner, columns.due_at).where(this_task)
        self._peek = compile_(read)
        self._read = compile_(
            read.with_for_update(read=True) if database.dialect.stale_reads else read
        )
        is_calls = sa.and_(this_task, columns.owner == _CALL, columns.due_at.is_not(None))
        self._withdraw = compile_(sa.delete(table).where(is_calls))
        sooner = sa.case((columns.due_at > due_at, due_at), else_=columns.due_at)
        self._make_deferred = compile_(
            sa.update(table).where(is_calls).values(owner=zero - due_at, due_at=sooner)
        )
        is_promised = sa.and_(this_task, columns.owner < _CALL, columns.due_at.is_not(None))
        self._delay_again = compile_(
            sa.update(table)
            .where(is_promised)
            .ordered_values((columns.due_at, -columns.owner), (columns.owner, None))
        )
        payload = sa.func.coalesce(given["payload"], columns.payload)
        self._bring_forward = compile_(
            sa.update(table).where(this_task).values(due_at=sooner, payload=payload)
        )
        self._count_try = compile_(
            sa.update(table)
            .where(this_task, columns.tries == zero)
            .values(tries=sa.literal_column("1"))
        )
        parked = {name: given[name] for name in ("name", "payload", "error")}
        self._park = compile_(
            sa.update(table)
            .where(this_task)
            .values(**parked, created_at=now, due_at=None, owner=None)
        )
        later = sa.case((columns.due_at < due_at, due_at), else_=columns.due_at)
        self._extend_lease = compile_(
            sa.update(table)
            .where(this_task, columns.due_at.is_not(None))
            .values(due_at=later, error=sa.func.coalesce(given["error"], columns.error))
        )

    # Statements in the app's transaction, which count among its writes

    def add(
        self, connection: sa.Connection, task_id: bytes, name: str, payload: bytes, delay_ms: int
    ) -> bool:
        """Add a row, and return whether there was none."""
        with self._database.translating(connection.connection):
            return bool(self._add.execute(connection, _row(task_id, name, payload, delay_ms)))

    def remove(self, connection: sa.Connection, task_id: bytes) -> None:
        self._remove.execute(connection, {"its_id": task_id})

    def read(
        self, connection: sa.Connection, task_id: bytes, *, is_known: bool
    ) -> ExistingRow | None:
        """Read a task's row, if there is one.

        Pass ``is_known`` after an insert has met the row, so that an old snapshot cannot hide it.
        """
        with self._database.translating(pooled := connection.connection):
            found = (self._read if is_known else self._peek).run(pooled, {"its_id": task_id}).rows
        return _existing_row(*found[0]) if found else None

    def make_deferred(self, connection: sa.Connection, task_id: bytes, delay_ms: int) -> bool:
        """Turn a keyed call's row into a deferred task's, and return whether there was one."""
        return bool(
            self._make_deferred.execute(connection, {"its_id": task_id, "delay_ms": delay_ms})
        )

    # Statements for the attempt that holds the task's key

    def add_alone(
        self, pooled: PoolProxiedConnection, task_id: bytes, name: str, payload: bytes
    ) -> None:
        """Add a row that is due at once, without counting it among the app's writes."""
        self._add.run(pooled, _row(task_id, name, payload, 0))

    def add_for_call(
        self,
        pooled: PoolProxiedConnection,
        task_id: bytes,
        name: str,
        payload: bytes,
        delay_ms: int,
    ) -> ExistingRow | None:
        """Add the row for a keyed call and return ``None``, or mark and return the one there."""
        values = _row(task_id, name, payload, delay_ms) | {"its_owner": _CALL}
        while not self._add.run(pooled, values).count:
            if found := self._read.run(pooled, values).rows:
                self._count_try.run(pooled, values)
                return _existing_row(*found[0])
        return None

    def bring_forward(
        self,
        pooled: PoolProxiedConnection,
        task_id: bytes,
        delay_ms: int,
        payload: bytes | None = None,
    ) -> None:
        """Make a task due after ``delay_ms``, unless it is due sooner."""
        values = {"its_id": task_id, "delay_ms": delay_ms, "its_payload": payload}
        self._bring_forward.run(pooled, values)

    def withdraw_call(self, pooled: PoolProxiedConnection, task_id: bytes) -> None:
        """Delete a keyed call's row. If it has been deferred since, let it wait as that asked."""
        if not self._withdraw.run(pooled, {"its_id": task_id}).count:
            self._delay_again.run(pooled, {"its_id": task_id})

    def park(
        self, pooled: PoolProxiedConnection, task_id: bytes, name: str, payload: bytes, error: str
    ) -> None:
        """Make the task a case, whether or not it has a row yet."""
        values = _row(task_id, name, payload, 0) | {"its_error": error[:ROUTE_LENGTH]}
        while not self._park.run(pooled, values).count:
            self._add.run(pooled, values)

    def extend_lease(self, task_id: bytes, lease_ms: int, *, is_overdue: bool) -> None:
        """Put a running task off for one more lease, so that no other worker takes it."""
        values = {
            "its_id": task_id,
            "delay_ms": lease_ms,
            "its_error": OVERDUE if is_overdue else None,
        }
        self._database.run(lambda pooled: self._extend_lease.run(pooled, values))

    # Statements for workers

    def due_tasks(self) -> DueTasks:
        return DueTasks(self._database, self.table)

    def take(self, name: str, floor: int, most: int, lease_ms: int) -> list[Row]:
        """Claim up to ``most`` tasks that have come due since ``floor``, and count a try for each.

        Each is put off for a lease, so that it comes due again if this worker dies.
        """
        columns, database, owner = self.table.c, self._database, random_number()
        is_due = columns.due_at <= self._now
        query = sa.select(columns.id, columns.tries)
        query = query.where(columns.name == name, columns.due_at >= floor, is_due)
        query = query.order_by(columns.due_at).limit(most).with_for_update(skip_locked=True)
        while due := database.rows(query):
            # A task that has been tried before is taken alone, in case it kills its worker.
            ids = [row.id for row in takewhile(lambda row: not row.tries, due)] or [due[0].id]
            chosen = database.dialect.among(columns.id, ids)
            values = {
                "due_at": self._now + lease_ms,
                "tries": columns.tries + 1,
                "owner": owner,
                "error": sa.func.nullif(columns.error, OVERDUE),
            }
            database.execute(sa.update(self.table).where(chosen, is_due).values(values))
            if taken := database.rows(sa.select(self.table).where(chosen, columns.owner == owner)):
                return sorted(taken, key=lambda row: row.created_at)
        return []

    def put_back(
        self,
        rows: Sequence[Row],
        delay_ms: int | None,
        *,
        was_tried: bool,
        error: str | None = None,
        payload: bytes | None = None,
    ) -> None:
        """Release rows that were taken together, to be due after a delay. ``None`` parks them."""
        columns = self.table.c
        chosen = self._database.dialect.among(columns.id, [row.id for row in rows])
        self._database.execute(
            sa.update(self.table)
            .where(chosen, columns.owner == rows[0].owner)
            .values(
                created_at=self._now if delay_ms is None else columns.created_at,
                due_at=None if delay_ms is None else self._now + delay_ms,
                payload=payload or columns.payload,
                tries=rows[0].tries - (not was_tried),
                error=error[:ROUTE_LENGTH] if error else rows[0].error,
            )
        )

    def finish(self, retentions: Mapping[bytes, int | None]) -> None:
        """Remove finished tasks' rows, and only then let their records start to expire.

        ``retentions`` gives, by id, how long each record is kept. ``None`` is for ever.
        """
        database, records = self._database, self._database.tables.records
        among = database.dialect.among
        # A row with no outcome stays. Either the outcome has yet to be stored, or the key has
        # expired and the row is a new task's.
        # A join in place of this subquery gets a slow plan from stale statistics.
        is_kept = sa.or_(records.c.expires_at.is_(None), records.c.expires_at > self._now)
        state = sa.select(records.c.state).where(records.c.id == self.table.c.id, is_kept)
        has_outcome = state.scalar_subquery().in_([State.DONE.value, State.ERASED.value])
        chosen = among(self.table.c.id, [*retentions])
        database.execute(sa.delete(self.table).where(chosen, has_outcome))
        is_done = sa.and_(records.c.state == State.DONE.value, records.c.expires_at.is_(None))
        for retention_ms in {*retentions.values()} - {None}:
            ids = [id_ for id_, its in retentions.items() if its == retention_ms]
            update = sa.update(records).where(among(records.c.id, ids), is_done)
            database.execute(update.values(expires_at=self._now + retention_ms))

    def dismiss(self, ids: Sequence[bytes], *, taken_by: int | None = None) -> None:
        """Delete the rows of tasks that are not to run, without touching their records."""
        delete = sa.delete(self.table).where(self._database.dialect.among(self.table.c.id, ids))
        if taken_by is not None:  # A retry may since have put its view's next task under this id.
            delete = delete.where(self.table.c.owner == taken_by)
        self._database.execute(delete)

    # Statements for operators

    def names(self) -> Iterator[str]:
        """Yield each task name that has a row. Each takes only one lookup in the index."""
        column, name = self.table.c.name, ""
        first = sa.select(sa.func.min(column))
        while name := self._database.rows(first.where(column > name))[0][0]:
            yield name

    def pending(
        self, name: str | None, state: str | None, after: Position | None, limit: int
    ) -> list[Row]:
        """Read the rows that are due first, each with its ``state``."""
        columns = self.table.c
        its_state = _first_of(running=self._is_running(), retrying=columns.error.is_not(None))
        query = sa.select(self.table, its_state.label("state")).where(columns.due_at.is_not(None))
        query = query.order_by(columns.due_at, columns.id).limit(limit)
        if state:
            query = query.where(its_state == state)
        if after:
            query = query.where(
                comes_after(self._database.dialect, after, columns.due_at, columns.id)
            )
        # The index is by name first, so each name's rows are read by themselves.
        names = self.names() if name is None else [name]
        pages = (self._database.rows(query.where(columns.name == n), scans=True) for n in names)
        return nsmallest(limit, chain.from_iterable(pages), key=lambda row: (row.due_at, row.id))

    def census(self) -> list[Row]:
        """Count the pending tasks of each name and kind, and say how late the first of them is."""
        columns = self.table.c
        is_overdue = sa.and_(columns.error == OVERDUE, self._is_running())
        kind = _first_of(overdue=is_overdue, retrying=columns.error.is_not(None)).label("kind")
        pending = sa.select(columns.name, columns.due_at, kind).where(columns.due_at.is_not(None))
        task = pending.subquery().c
        late = (self._now - sa.func.min(task.due_at)).label("late_ms")
        query = sa.select(task.name, task.kind, sa.func.count().label("tasks"), late)
        return self._database.rows(query.group_by(task.name, task.kind), scans=True)

    def age_of_oldest(self) -> int | None:
        age = sa.select(self._now - sa.func.min(self.table.c.created_at))
        ((oldest,),) = self._database.rows(age, scans=True)
        return None if oldest is None else int(oldest)

    def _is_running(self) -> sa.ColumnElement[bool]:
        reservations = self._database.tables.reservations.c
        running = sa.select(reservations.id).where(reservations.expires_at > self._now)
        return self.table.c.id.in_(running)

    def try_again(self, task_id: bytes) -> None:
        """Make a task due now, with all of its tries."""
        chosen = sa.update(self.table).where(self.table.c.id == task_id)
        self._database.execute(chosen.values(due_at=self._now, tries=0, owner=None))

    def make_all_due(self) -> None:
        waiting = sa.update(self.table).where(self.table.c.due_at.is_not(None))
        self._database.execute(waiting.values(due_at=self._now))


def is_called(row: Row) -> bool:
    """Tell whether a keyed call has added this row, and so has run the task."""
    return row.owner is not None and row.owner <= _CALL


def _existing_row(payload: bytes, owner: int | None, due_at: int | None) -> ExistingRow:
    return ExistingRow(bytes(payload), owner == _CALL, due_at is None)


def _first_of(**tests: sa.ColumnElement[bool]) -> sa.ColumnElement[str]:
    """Select the name of the first test that holds, or else ``waiting``."""
    return sa.case(*((test, _text(name)) for name, test in tests.items()), else_=_text("waiting"))


def _text(constant: str) -> sa.ColumnElement[str]:
    return sa.literal_column(f"'{constant}'", sa.String)


def _row(task_id: bytes, name: str, payload: bytes, delay_ms: int) -> dict[str, Any]:
    values = {"id": task_id, "name": name, "payload": payload, "owner": None, "error": None}
    return {f"its_{column}": value for column, value in values.items()} | {"delay_ms": delay_ms}
