"""The tasks that wait. A row only says when to try: the task's record is what makes it run once."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from secrets import randbits

import sqlalchemy as sa

from .compiled import Compiled, Row
from .database import Database
from .records import State
from .tables import ROUTE_LENGTH

#: How long a finished task's record stays, to stop a frozen worker that took the task before.
_RETENTION_MS = 24 * 60 * 60 * 1000


class TaskQueue:
    def __init__(self, database: Database, table: sa.Table) -> None:
        self.table = table
        self._database = database
        self._now = now = database.dialect.now
        columns = table.c
        row = {n: sa.bindparam(n, None, columns[n].type) for n in ("id", "name", "payload")}
        due_at = now + sa.bindparam("delay_ms", None, sa.BigInteger)
        insert = database.dialect.insert_if_absent(table).inline()
        zero = sa.literal_column("0", sa.Integer)
        self._add = database.compile(
            insert.values(**row, created_at=now, due_at=due_at, tries=zero)
        )
        self._remove = database.compile(sa.delete(table).where(columns.id == row["id"]))
        self._are_due: dict[tuple[str, ...], Compiled] = {}

    # In the app's transaction

    def add(
        self, connection: sa.Connection, task_id: bytes, name: str, payload: bytes, delay_ms: int
    ) -> None:
        values = {"id": task_id, "name": name, "payload": payload, "delay_ms": delay_ms}
        with self._database.translating(connection.connection):
            self._add.execute(connection, values)

    def remove(self, connection: sa.Connection, task_id: bytes) -> None:
        self._remove.execute(connection, {"id": task_id})

    # For workers

    def due_among(self, names: tuple[str, ...]) -> list[str]:
        if names not in self._are_due:  # Asked many times a second, so compiled once.
            columns = self.table.c
            first = sa.select(sa.func.min(columns.due_at))
            tests = (first.where(columns.name == n).scalar_subquery() <= self._now for n in names)
            self._are_due[names] = self._database.compile(sa.select(*tests))
        (row,) = self._database.rows(self._are_due[names])
        return [name for name, is_due in zip(names, row, strict=True) if is_due]

    def take(self, name: str, most: int, lease_ms: int) -> list[Row] | None:
        """Put due tasks off for a lease, as ours to try. ``None`` if none is due."""
        columns, database, owner = self.table.c, self._database, randbits(63)
        is_due = columns.due_at <= self._now
        query = sa.select(columns.id, columns.tries).where(columns.name == name, is_due)
        due = database.rows(
            query.order_by(columns.due_at).limit(most).with_for_update(skip_locked=True)
        )
        if not due:
            return None
        # One that has been tried before goes alone, in case it is what kills its worker.
        ids = [row.id for row in takewhile(lambda row: not row.tries, due)] or [due[0].id]
        chosen = database.dialect.among(columns.id, ids)
        values = {"due_at": self._now + lease_ms, "tries": columns.tries + 1, "owner": owner}
        database.execute(sa.update(self.table).where(chosen, is_due).values(values))
        taken = database.rows(sa.select(self.table).where(chosen, columns.owner == owner))
        return sorted(taken, key=lambda row: row.created_at)

    def put_back(
        self, row: Row, delay_ms: int | None, *, was_tried: bool, error: str | None = None
    ) -> None:
        """With no delay it becomes a case."""
        columns = self.table.c
        self._database.execute(
            sa.update(self.table)
            .where(columns.id == row.id, columns.owner == row.owner)
            .values(
                due_at=None if delay_ms is None else self._now + delay_ms,
                tries=row.tries - (not was_tried),
                error=error[:ROUTE_LENGTH] if error else row.error,
            )
        )

    def finish(
        self,
        ids: Sequence[bytes],
        *,
        with_records: Sequence[bytes] = (),
        taken_by: int | None = None,
    ) -> int:
        """A deferred task's record may start to expire only once its row is gone."""
        database, records = self._database, self._database.tables.records
        among = database.dialect.among
        delete = sa.delete(self.table).where(among(self.table.c.id, ids))
        if taken_by is not None:
            # A retry may since have put its view's next task under the same id.
            is_done = among(self.table.c.id, with_records) if with_records else sa.false()
            delete = delete.where((self.table.c.owner == taken_by) | is_done)
        finished = database.execute(delete)
        if with_records:
            database.execute(
                sa.update(records)
                .where(among(records.c.id, with_records), records.c.state == State.DONE.value)
                .values(expires_at=self._now + _RETENTION_MS)
            )
        return finished

    # For operators

    def names(self) -> Iterator[str]:
        """One look in the index for each, however many rows there are."""
        column, name = self.table.c.name, ""
        first = sa.select(sa.func.min(column))
        while name := self._database.rows(first.where(column > name))[0][0]:
            yield name

    def entry(self, task_id: bytes) -> Row | None:
        rows = self._database.rows(sa.select(self.table).where(self.table.c.id == task_id))
        return rows[0] if rows else None

    def cases(self) -> list[Row]:
        columns = self.table.c
        parked = sa.and_(columns.name.in_(list(self.names())), columns.due_at.is_(None))
        return self._database.rows(sa.select(self.table).where(parked))

    def census(self) -> list[Row]:
        """For each name, how many tasks are waiting, and the age of its oldest row."""
        columns = self.table.c
        age = (self._now - sa.func.min(columns.created_at)).label("age_ms")
        waiting = sa.func.count(columns.due_at).label("waiting")
        query = sa.select(columns.name, waiting, age).group_by(columns.name)
        return self._database.rows(query, scans=True)

    def try_again(self, task_id: bytes) -> bool:
        chosen = sa.update(self.table).where(self.table.c.id == task_id)
        return bool(self._database.execute(chosen.values(due_at=self._now, tries=0, owner=None)))

    def make_all_due(self) -> None:
        waiting = sa.update(self.table).where(self.table.c.due_at.is_not(None))
        self._database.execute(waiting.values(due_at=self._now))
