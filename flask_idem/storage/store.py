"""The parts of the storage layer, put together for one app."""

from collections.abc import Sequence

import sqlalchemy as sa

from .database import Database
from .expiry import Expiry
from .fence import Fence
from .inventory import Inventory
from .payloads import Payloads
from .reservations import Reservations
from .tables import Tables


class Store:
    def __init__(self, engine: sa.Engine, tables: Tables, encryption_keys: Sequence[str]) -> None:
        self.database = database = Database(engine, tables)
        self.payloads = Payloads(encryption_keys)
        self.fence = Fence(database, self.payloads)
        self.reservations = Reservations(database)
        self.expiry = Expiry(database)
        self.inventory = Inventory(database, self.expiry)
