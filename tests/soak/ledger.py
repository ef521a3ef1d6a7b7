"""The ledger's tables. Nothing in them stops a posting from being written twice."""

from typing import NamedTuple

import sqlalchemy as sa

ACCOUNTS = range(1, 5001)

metadata = sa.MetaData()

accounts = sa.Table(
    "accounts",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("balance", sa.BigInteger, nullable=False),
)

entries = sa.Table(
    "entries",
    metadata,
    # Random, so the receipt in an answer names the very attempt that wrote the entry.
    sa.Column("receipt", sa.String(32), primary_key=True),
    sa.Column("reference", sa.String(64), nullable=False),
    sa.Column("account", sa.Integer, nullable=False),
    sa.Column("amount", sa.BigInteger, nullable=False),
    # Who wrote it, by which a case is traced to the fault that caused it.
    sa.Column("request", sa.String(32), nullable=False),
    sa.Column("worker", sa.Integer, nullable=False),
)


class Ledger(NamedTuple):
    entries: list
    balances: dict


def open_accounts(session):
    session.execute(accounts.insert(), [{"id": number, "balance": 0} for number in ACCOUNTS])


def read_ledger(url):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return Ledger(
            entries=connection.execute(entries.select()).all(),
            balances=dict(connection.execute(accounts.select()).all()),
        )
