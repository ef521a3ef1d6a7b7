"""The shop's ledger and the provider's. Nothing in the shop's stops an entry from being doubled."""

import os
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa

ORDER, SHIPMENT, HOLD, SETTLEMENT = "order", "shipment", "hold", "settlement"

metadata = sa.MetaData()

entries = sa.Table(
    "entries",
    metadata,
    # Random, so it names the very run that wrote the entry.
    sa.Column("receipt", sa.String(32), primary_key=True),
    sa.Column("kind", sa.String(16), nullable=False),
    # A shipment's is the receipt of its order. The others have the client's reference.
    sa.Column("reference", sa.String(64), nullable=False),
    sa.Column("amount", sa.BigInteger, nullable=False),
    sa.Column("in_request", sa.Boolean, nullable=False),
)


def read_entries(url):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.execute(entries.select()).all()


class Provider:
    """Pays once for each key that it is given. No rollback or crash takes a payment back."""

    def __init__(self, directory):
        self._directory = Path(directory)

    def pay(self, key, reference):
        with suppress(FileExistsError):
            (self._directory / key).symlink_to(reference)  # One system call, so never half done.

    def payments(self):
        """The reference of each."""
        return [os.readlink(payment) for payment in self._directory.iterdir()]
