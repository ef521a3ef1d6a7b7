"""Reclaiming space. Expiry itself is judged on read, so nothing waits on this."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from .database import Database

BATCH = 500


class Expiry:
    def __init__(self, database: Database) -> None:
        self._database = database
        records, reservations = database.tables
        now = database.dialect.now
        ids = sa.bindparam("ids", type_=records.c.id.type, expanding=True)
        expired, lapsed = records.c.expires_at <= now, reservations.c.expires_at <= now

        self._expired = sa.select(records.c.id).where(expired).order_by(records.c.expires_at)
        self._lapsed = sa.select(reservations.c.id).where(lapsed)
        # Each delete checks again, since the key may have started a new life in the meantime.
        self._delete_records = sa.delete(records).where(records.c.id.in_(ids), expired)
        self._delete_lapsed = sa.delete(reservations).where(reservations.c.id.in_(ids), lapsed)
        self._delete_leftovers = sa.delete(reservations).where(
            reservations.c.id.in_(ids),
            sa.exists().where(records.c.id == reservations.c.id, expired),
        )

    def purge(self, connection: sa.Connection, ids: Sequence[bytes]) -> int:
        """Delete those of these records that have expired, and return how many there were."""
        # First the reservation that a completed attempt left behind, which would block the key.
        connection.execute(self._delete_leftovers, {"ids": ids})
        return connection.execute(self._delete_records, {"ids": ids}).rowcount

    def purge_now(self, ids: Sequence[bytes]) -> int:
        return self._database.run(lambda connection: self.purge(connection, ids))

    def sweep_records(self) -> Iterator[int]:
        """Delete expired records, and yield the count after each batch."""
        while ids := self._batch(self._expired):
            yield self.purge_now(ids)

    def sweep_reservations(self) -> Iterator[int]:
        while ids := self._batch(self._lapsed):
            yield self._database.execute(self._delete_lapsed, {"ids": ids})

    def backlog(self) -> int:
        """How many rows a sweep would delete."""
        counts = (
            sa.select(sa.func.count()).select_from(rows.order_by(None).subquery())
            for rows in (self._expired, self._lapsed)
        )
        return sum(self._database.rows(count)[0][0] for count in counts)

    def _batch(self, query: sa.Select[tuple[bytes]]) -> list[bytes]:
        return [row.id for row in self._database.rows(query.limit(BATCH))]
