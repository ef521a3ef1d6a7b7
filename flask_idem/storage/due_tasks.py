"""Finds which tasks are due, without scanning the deleted rows of those that have run."""

from time import monotonic

import sqlalchemy as sa

from ..database.compiled import Compiled
from ..database.database import Database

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
