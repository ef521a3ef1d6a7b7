"""The parts of the storage layer, put together for one app."""

from collections.abc import Sequence

import sqlalchemy as sa

from .database import Database
from .expiry import Expiry
from .fence import Fence
from .inventory import Inventory
from .payloads import Payloads
from .reservations import Reservations
from .tables import Tables, find_table
from .task_queue import TaskQueue


class Store:
    def __init__(self, engine: sa.Engine, tables: Tables, encryption_keys: Sequence[str]) -> None:
        self.database = database = Database(engine, tables)
        self.payloads = Payloads(encryption_keys)
        self.fence = Fence(database, self.payloads)
        self.reservations = Reservations(database)
        self.expiry = Expiry(database)
        self.inventory = Inventory(database)
        self._tasks: TaskQueue | None = None

    @property
    def tasks(self) -> TaskQueue | None:
        """``None`` until the app declares a task, which it may do after its set-up."""
        if self._tasks is None:
            table = find_table(self.database.tables.records.metadata, "tasks")
            self._tasks = None if table is None else TaskQueue(self.database, table)
        return self._tasks
