"""The shop's ledger. Nothing in it stops an entry from being doubled."""

import sqlalchemy as sa

ORDER, SHIPMENT = "order", "shipment"
CLAIM, REWARD = "claim", "reward"
TOP_UP = "top-up"
PAYOUT_REQUEST, HOLD, SETTLEMENT, REFUND = "payout request", "hold", "settlement", "refund"

metadata = sa.MetaData()

entries = sa.Table(
    "entries",
    metadata,
    # Random, so it names the very run that wrote the entry.
    sa.Column("receipt", sa.String(32), primary_key=True),
    sa.Column("kind", sa.String(16), nullable=False),
    # A shipment's is the receipt of its order, and a reward's is its prize. The others have the
    # client's reference.
    sa.Column("reference", sa.String(64), nullable=False),
    sa.Column("amount", sa.BigInteger, nullable=False),
    sa.Column("in_request", sa.Boolean, nullable=False),
)


def read_entries(url):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.execute(entries.select()).all()
