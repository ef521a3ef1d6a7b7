"""Fills one of our tables on PostgreSQL in bulk."""

from contextlib import contextmanager

import sqlalchemy as sa
from sqlalchemy.schema import AddConstraint, CreateIndex, DropConstraint, DropIndex

HOUR_MS = 3_600_000


def add_copies(engine, table, count, time_column, start_ms):
    """Copy the table's one row under scattered ids, with times spread over an hour."""
    number = sa.func.generate_series(1, count).column_valued("number", joins_implicitly=True)
    number = sa.cast(number, sa.BigInteger)
    columns = {column.name: column for column in table.c} | {
        "id": sa.func.sha256(sa.func.int8send(number)),
        time_column: start_ms + number * HOUR_MS // count,
    }
    copies = table.insert().from_select(list(columns), sa.select(*columns.values()))
    with engine.connect() as connection:
        with _without_indexes(connection, table):
            connection.execute(copies)
        # Or the server would do both by itself in the middle of the measurement.
        connection.execute(sa.text(f"VACUUM ANALYZE {table.name}"))
        connection.execute(sa.text("CHECKPOINT"))


@contextmanager
def _without_indexes(connection, table):
    """Building an index afterwards is many times faster than inserting into it at random."""
    key, indexes = table.primary_key, table.indexes
    for statement in (DropConstraint(key), *map(DropIndex, indexes)):
        connection.execute(statement)
    yield
    connection.execute(sa.text("SET maintenance_work_mem = '1GB'"))  # this connection alone
    for statement in (AddConstraint(key), *map(CreateIndex, indexes)):
        connection.execute(statement)
