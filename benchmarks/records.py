"""Fills PostgreSQL's table of stored responses in bulk."""

import sqlalchemy as sa

from benchmarks.client import Client, expect
from benchmarks.copies import HOUR_MS, add_copies
from benchmarks.guards import decorator
from benchmarks.ledger import create_app, pay


class Records:
    """The table `idempotency_records` in a new database on `server`."""

    def __init__(self, server):
        self.url = server.url(server.create_database())
        # This app only makes the tables and one real record.
        client = Client(create_app(self.url, decorator), pay)
        client.first()
        client.finish()
        self.engine = sa.create_engine(self.url, isolation_level="AUTOCOMMIT")
        self.table = sa.Table("idempotency_records", sa.MetaData(), autoload_with=self.engine)
        with self.engine.connect() as connection:
            self.real = connection.execute(self.table.select()).one()

    def fill(self, count, *, expired=False):
        """Add copies of the real record under scattered ids, as if written over an hour."""
        start = self.real.written_at - 2 * HOUR_MS if expired else self.real.expires_at
        add_copies(self.engine, self.table, count, "expires_at", start)
        expect("stored records", self._scalar(sa.func.count(self.table.c.id)), count + 1)

    def count_expired(self):
        return self._scalar(sa.func.count(), self._expired)

    def oldest_expired(self):
        """Read from the index, so it is cheap to poll. None when no expired record is left."""
        return self._scalar(sa.func.min(self.table.c.expires_at), self._expired)

    def megabytes(self):
        return self._scalar(sa.func.pg_total_relation_size(self.table.name)) / 1e6

    @property
    def _expired(self):
        return self.table.c.expires_at < self.real.written_at

    def _scalar(self, column, *conditions):
        with self.engine.connect() as connection:
            return connection.scalar(sa.select(column).where(*conditions))
