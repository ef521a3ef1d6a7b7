"""What a key costs on disk: python -m tests.soak.row_sizes."""

import random

import sqlalchemy as sa
from tabulate import tabulate

from flask_idem.storage.tables import declare_tables
from tests.soak.app import create_tables, local_app
from tests.support.databases import MariaDB, PostgreSQL

ROWS = 200_000
BATCH = 10_000
BODY_BYTES = 200


def sample_rows(url, tables):
    """The record and the reservation of one real request, as if its body were BODY_BYTES long."""
    create_tables(url)
    with local_app(url) as app:
        response = app.test_client().post(
            "/deposits",
            json={"postings": [{"reference": "sample", "account": 1, "amount": 1}]},
            headers={"Caller": "1", "Idempotency-Key": "sample", "Request": "sample"},
        )
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        record, reservation = (connection.execute(t.select()).one()._asdict() for t in tables)
    record["payload"] += random.randbytes(BODY_BYTES - len(response.data))
    return record, reservation


def fill(url, table, sample):
    """Ids are random and expiry times rise, as they do with many callers."""
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        for start in range(0, ROWS, BATCH):
            rows = [
                sample | {"id": random.randbytes(32), "expires_at": sample["expires_at"] + number}
                for number in range(start, start + BATCH)
            ]
            connection.execute(table.insert(), rows)


def bytes_on_disk(server, name, table):
    if isinstance(server, PostgreSQL):
        return server.execute(f"SELECT pg_total_relation_size('{table}')", name)[0][0]
    server.execute(f"ANALYZE TABLE {table}", name)
    size = "SELECT data_length + index_length FROM information_schema.tables"
    return server.execute(f"{size} WHERE table_name = '{table}'", name)[0][0]


def measure(server):
    tables = declare_tables(sa.MetaData())
    name = server.create_database()
    for table, sample in zip(tables, sample_rows(server.url(name), tables), strict=True):
        fill(server.url(name), table, sample)
        yield round(bytes_on_disk(server, name, table) / ROWS)


def main():
    results = []
    for engine in (PostgreSQL, MariaDB):
        with engine() as server:
            results.append([engine.__name__, *measure(server)])
    print(tabulate(results, headers=["Bytes with indexes", "a record", "a reservation"]))


if __name__ == "__main__":
    main()
