"""Fills PostgreSQL's table of stored responses in bulk."""

from contextlib import contextmanager

import sqlalchemy as sa
from sqlalchemy.schema import AddConstraint, CreateIndex, DropConstraint, DropIndex

from benchmarks.client import Client, expect
from benchmarks.guards import decorator
from benchmarks.ledger import create_app, pay

HOUR_MS = 3_600_000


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
        number = sa.func.generate_series(1, count).column_valued("number", joins_implicitly=True)
        number = sa.cast(number, sa.BigInteger)
        start = self.real.written_at - 2 * HOUR_MS if expired else self.real.expires_at
        columns = {column.name: column for column in self.table.c} | {
            "id": sa.func.sha256(sa.func.int8send(number)),
            "expires_at": start + number * HOUR_MS // count,
        }
        copies = self.table.insert().from_select(list(columns), sa.select(*columns.values()))
        with self.engine.connect() as connection:
            with self._without_indexes(connection):
                connection.execute(copies)
            # Or the server would do both by itself in the middle of the measurement.
            connection.execute(sa.text("VACUUM ANALYZE"))
            connection.execute(sa.text("CHECKPOINT"))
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

    @contextmanager
    def _without_indexes(self, connection):
        """Building an index afterwards is many times faster than inserting into it at random."""
        key, indexes = self.table.primary_key, self.table.indexes
        for statement in (DropConstraint(key), *map(DropIndex, indexes)):
            connection.execute(statement)
        yield
        connection.execute(sa.text("SET maintenance_work_mem = '1GB'"))  # this connection alone
        for statement in (AddConstraint(key), *map(CreateIndex, indexes)):
            connection.execute(statement)
