"""Stores the history: one entry for each thing that an operator has done."""

from collections.abc import Iterator
from typing import NamedTuple

import sqlalchemy as sa

from ..database.compiled import Row
from .expiry import BATCH
from .identity import last_with
from .tables import ROUTE_LENGTH, MainDatabase


class Entry(NamedTuple):
    """One thing that an operator has done."""

    record_id: bytes | None
    route: str | None
    action: str
    status: int | None
    operator: str | None
    reason: str | None
    caller_hash: str | None


class History:
    """Adds, reads and deletes the entries of the history."""

    def __init__(self, database: MainDatabase) -> None:
        self._database = database
        self._table = table = database.tables.history
        row = {name: sa.bindparam(name, None, table.c[name].type) for name in Entry._fields}
        insert = sa.insert(table).values(**row, written_at=database.dialect.now).inline()
        self._insert = database.compile(insert)

    def add(self, entry: Entry, connection: sa.Connection | None) -> None:
        """Add an entry. Through the app's ``connection``, it counts as one of the app's writes."""
        values = entry._replace(route=entry.route and entry.route[:ROUTE_LENGTH])._asdict()
        if connection is None:
            self._database.run(lambda pooled: self._insert.run(pooled, values))
        else:
            self._insert.execute(connection, values)

    def has_freed(self, record_id: bytes) -> bool:
        entry = self._table.c
        query = sa.select(entry.number).where(entry.record_id == record_id, entry.action == "free")
        return bool(self._database.rows(query.limit(1)))

    def page(
        self, id_prefix: bytes | None, caller_hash: str | None, before: int | None, limit: int
    ) -> list[Row]:
        """Read the newest entries whose numbers are below ``before``."""
        entry = self._table.c
        query = sa.select(self._table).order_by(entry.number.desc()).limit(limit)
        if id_prefix is not None:
            query = query.where(entry.record_id.between(id_prefix, last_with(id_prefix)))
        if caller_hash is not None:
            query = query.where(entry.caller_hash == caller_hash)
        if before is not None:
            query = query.where(entry.number < before)
        return self._database.rows(query, scans=True)

    def prune(self, before_ms: int) -> Iterator[int]:
        """Delete the entries from before a time, and yield the size of each batch."""
        entry, database = self._table.c, self._database
        old = sa.select(entry.number).where(entry.written_at < before_ms)
        while rows := database.rows(old.order_by(entry.number).limit(BATCH), scans=True):
            numbers = [row.number for row in rows]
            yield database.execute(sa.delete(self._table).where(entry.number.in_(numbers)))
