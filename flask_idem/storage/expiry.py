"""Deletes expired rows to reclaim space.

Every read checks the expiry itself, so no guarantee depends on when this runs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from ..database.unflushed import Unflushed
from .records import State
from .tables import MainDatabase

BATCH = 250


def has_expired(database: MainDatabase) -> sa.ColumnElement[bool]:
    """Build the test for an expired record. Unfinished steps never pass it, even in format 1."""
    records = database.tables.records.c
    steps = sa.literal_column(f"'{State.STEPS}'", sa.String)
    return sa.and_(records.expires_at <= database.dialect.now, records.state != steps)


def purge_statements(
    database: MainDatabase, chosen: Callable[[sa.Column[bytes]], sa.ColumnElement[bool]]
) -> tuple[sa.Delete, sa.Delete]:
    """Build two statements that, run in order, delete the chosen records if they have expired.

    The first deletes the reservation that a completed attempt left, which would block the key. Each
    tests the expiry again, since a new request may have taken the key in the meantime.
    """
    records, reservations, _ = database.tables
    expired = has_expired(database)
    is_leftover = sa.exists().where(records.c.id == reservations.c.id, expired)
    return (
        sa.delete(reservations).where(chosen(reservations.c.id), is_leftover),
        sa.delete(records).where(chosen(records.c.id), expired),
    )


class Expiry:
    """Deletes expired records and lapsed reservations, in batches."""

    def __init__(self, database: MainDatabase) -> None:
        self._database = database
        records, self._reservations, _ = database.tables
        now = database.dialect.now
        self._is_lapsed = self._reservations.c.expires_at <= now
        self._lapsed = sa.select(self._reservations.c.id).where(self._is_lapsed)
        self._expired = sa.select(records.c.id).where(has_expired(database))
        self._oldest = self._expired.order_by(records.c.expires_at)

    def purge(self, ids: Sequence[bytes]) -> int:
        """Delete those of these records that have expired, and return how many there were."""
        database = self._database
        leftovers, records = purge_statements(
            database, lambda id_: database.dialect.among(id_, ids)
        )
        Unflushed(database, leftovers).execute()
        return Unflushed(database, records).execute()

    def sweep_records(self) -> Iterator[int]:
        """Delete expired records, and yield the count after each batch."""
        for ids in self._batches(self._oldest):
            yield self.purge(ids)

    def sweep_reservations(self) -> Iterator[int]:
        """Delete lapsed reservations, and yield the count after each batch."""
        for ids in self._batches(self._lapsed):
            chosen = self._database.dialect.among(self._reservations.c.id, ids)
            lapsed = sa.delete(self._reservations).where(chosen, self._is_lapsed)
            yield Unflushed(self._database, lapsed).execute()

    def backlog(self) -> int:
        """Count the rows that a sweep would delete."""
        counts = (
            sa.select(sa.func.count()).select_from(rows.subquery())
            for rows in (self._expired, self._lapsed)
        )
        return sum(self._database.rows(count, scans=True)[0][0] for count in counts)

    def _batches(self, query: sa.Select[Any]) -> Iterator[list[bytes]]:
        while ids := [row.id for row in self._database.rows(query.limit(BATCH))]:
            yield ids
            # Under load a few more are always due, so waiting for an empty batch would never end.
            if len(ids) < BATCH:
                return
