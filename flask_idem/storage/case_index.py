"""Finds and counts recovery cases. A case is an unsettled record, a parked task's row, or both."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from ..database.compiled import Row
from ..database.dialects import Dialect
from .identity import last_with
from .records import TASK_ROUTE, UNSETTLED, CaseKind, State
from .tables import MainDatabase


class Position(NamedTuple):
    """Marks a place in a list that is ordered by a time in milliseconds, and then by id."""

    time: int
    id: bytes


class Selection(NamedTuple):
    """Filters cases in SQL.

    ``kind`` and ``caller_prefix`` also let through the cases that only a payload can tell apart, so
    whoever reads the payloads has to filter again.
    """

    route: str | None = None
    since: int | None = None
    until: int | None = None
    kind: CaseKind | None = None
    caller_prefix: bytes | None = None
    #: Whether any route will do that contains ``route``, in capitals or not.
    is_route_a_part: bool = False


class Stored(NamedTuple):
    """Holds the record and the task's row that are stored under one id."""

    id: bytes
    #: A record's columns, with ``expired``, ``running`` and ``is_case``.
    record: Row | None
    task: Row | None

    @property
    def unsettled(self) -> Row | None:
        """The record, if it has unfinished steps or an unknown outcome."""
        return self.record if self.record and self.record.state in UNSETTLED else None

    @property
    def parked(self) -> Row | None:
        """The task's row, if the task has become a case."""
        return self.task if self.task and self.task.due_at is None else None

    @property
    def is_waiting(self) -> bool:
        """Whether it is a task that a worker will try."""
        return bool(self.task) and not (
            self.parked or (self.record and self.record.state == State.UNKNOWN)
        )

    @property
    def is_case(self) -> bool:
        return bool(self.parked or (self.record and self.record.is_case))


class CaseIndex:
    """Queries the cases. ``entries`` selects every record, with its ``expired`` and ``running``."""

    def __init__(
        self,
        database: MainDatabase,
        entries: sa.Select[Row],
        tasks: sa.Table | None,
        resume_ms: int,
    ) -> None:
        self._database = database
        self._records = database.tables.records
        self._entries = entries
        self._tasks = tasks
        self._now = database.dialect.now
        self._resume_ms = resume_ms
        #: The query of the records, and then that of the tasks if the app has any.
        self._sources = {
            self._records: entries.add_columns(self._record_is_case().label("is_case"))
        }
        self._sources |= {} if tasks is None else {tasks: sa.select(tasks)}
        self._by_id = [
            database.compile(query.where(table.c.id == sa.bindparam("id", None, table.c.id.type)))
            for table, query in self._sources.items()
        ]

    def now(self) -> int:
        return int(self._database.rows(sa.select(self._now))[0][0])

    def positions(self, filters: Selection, after: Position | None, limit: int) -> list[Position]:
        """List the oldest cases that come after a position."""
        case, dialect = self._cases().c, self._database.dialect
        query = sa.select(case.opened_at, case.id).order_by(case.opened_at, case.id).limit(limit)
        if filters.route is not None and filters.is_route_a_part:
            query = query.where(case.route.icontains(filters.route, autoescape=True))
        elif filters.route is not None:
            query = query.where(case.route == filters.route)
        if filters.since is not None:
            query = query.where(case.opened_at >= _big(filters.since))
        if filters.until is not None:
            query = query.where(case.opened_at < _big(filters.until))
        if filters.kind is not None:
            query = query.where(sa.or_(case.kind == _constant(filters.kind), case.kind.is_(None)))
        if (prefix := filters.caller_prefix) is not None:
            first, last = map(dialect.constant_id, (prefix, last_with(prefix)))
            is_callers = case.id.between(first, last)
            query = query.where(is_callers | case.route.startswith(TASK_ROUTE))
        if after:
            query = query.where(comes_after(dialect, after, case.opened_at, case.id))
        return [Position(*row) for row in self._database.rows(query, scans=True)]

    def census(self) -> list[Row]:
        """Count the cases of each kind and route, and give the age of the oldest."""
        case = self._cases().c
        kind = sa.func.coalesce(case.kind, _constant(CaseKind.OUTCOME_UNKNOWN))
        age = self._now - sa.func.min(case.opened_at)
        query = sa.select(kind, case.route, sa.func.count(), age).group_by(kind, case.route)
        return self._database.rows(query, scans=True)

    def read(self, ids: Sequence[bytes], *, lock: bool = False) -> list[Stored]:
        """Read what is stored under each id. ``lock`` locks the rows until the transaction ends."""

        def by_id(table: sa.Table, query: sa.Select[Row]) -> dict[bytes, Row]:
            query = query.where(self._database.dialect.among(table.c.id, ids)).order_by(table.c.id)
            rows = self._database.rows(query.with_for_update() if lock else query)
            return {row.id: row for row in rows}

        found = [by_id(*source) for source in self._sources.items()] + [{}]
        return [Stored(id_, found[0].get(id_), found[1].get(id_)) for id_ in ids]

    def read_one(self, id_: bytes) -> Stored:
        """Do as ``read`` does for one id, by statements that are compiled once."""
        found = [self._database.rows(query, {"id": id_}) for query in self._by_id] + [[]]
        return Stored(id_, *(rows[0] if rows else None for rows in found[:2]))

    def _cases(self) -> sa.Subquery:
        """Select each case's id, route, time and kind. A case of format 2 has no kind."""
        record, tasks = self._records.c, self._tasks
        is_steps = record.state == State.STEPS.value
        opened_at = record.written_at + sa.case((is_steps, _big(self._resume_ms)), else_=_big(0))
        kind = sa.case((is_steps, _constant(CaseKind.UNFINISHED_STEPS)), else_=record.status)
        columns = record.id, record.route, opened_at.label("opened_at"), kind.label("kind")
        of_records = sa.select(*columns).where(self._record_is_case())
        if tasks is None:
            return of_records.subquery()
        task, is_parked = tasks.c, tasks.c.due_at.is_(None)
        is_unknown = record.state == State.UNKNOWN.value
        of_tasks = sa.select(
            task.id,
            sa.func.coalesce(record.route, TASK_ROUTE + task.name),
            task.created_at,
            sa.case((is_unknown, record.status), else_=_constant(CaseKind.FAILED_TASK)),
        ).select_from(tasks.outerjoin(self._records, record.id == task.id))
        of_records = of_records.where(~sa.exists().where(task.id == record.id, is_parked))
        return sa.union_all(of_records, of_tasks.where(is_parked)).subquery()

    def _record_is_case(self) -> sa.ColumnElement[bool]:
        record, tasks = self._records.c, self._tasks
        # No case expires, and saying so lets the index pass over everything that does. Steps of
        # format 1 have an expiry, and are found once that has passed.
        is_kept = sa.or_(record.expires_at.is_(None), record.expires_at <= self._now)
        is_old = record.written_at <= self._now - _big(self._resume_ms)
        is_abandoned = (record.state == State.STEPS.value) & is_old
        if tasks is not None:
            is_abandoned &= ~sa.exists().where(tasks.c.id == record.id, tasks.c.due_at.is_not(None))
        is_open = (record.state == State.UNKNOWN.value) | is_abandoned
        return sa.and_(is_kept, is_open, ~self._entries.selected_columns.running.element)


def comes_after(
    dialect: Dialect, position: Position, time: sa.ColumnElement[int], id_: sa.ColumnElement[bytes]
) -> sa.ColumnElement[bool]:
    """Build the test for the rows that follow ``position``, in order of time and then id."""
    since = _big(position.time)
    return sa.and_(time >= since, sa.or_(time > since, id_ > dialect.constant_id(position.id)))


def _constant(kind: CaseKind) -> sa.ColumnElement[int]:
    return sa.literal_column(f"({kind.value})", sa.Integer)


def _big(number: int) -> sa.ColumnElement[int]:
    return sa.literal(number, sa.BigInteger)
