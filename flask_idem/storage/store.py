"""Puts the parts of the storage layer together for one app."""

from collections.abc import Callable

import sqlalchemy as sa

from ..config.settings import Settings
from ..database.database import Deadlines
from ..database.pool import Isolated
from ..errors import UsageError
from .case_index import CaseIndex
from .expiry import Expiry
from .fence import Fence
from .fingerprints import Fingerprints
from .history import History
from .inventory import Inventory
from .markers import Markers
from .payloads import Payloads
from .reservations import Reservations
from .tables import MainDatabase, Tables, find_table
from .task_queue import TaskQueue

_SLOWEST_BYTES_A_SECOND = 1_000_000


class Store:
    """Gives the layers above it one object through which to reach an app's tables."""

    def __init__(
        self,
        engine: sa.Engine,
        tables: Tables,
        settings: Settings,
        enclosing: Callable[[], sa.Connection | None],
        isolated: Isolated,
    ) -> None:
        database = MainDatabase(engine, tables, _deadlines(settings), enclosing, isolated)
        self.database = database
        self.payloads = Payloads(settings.encryption_keys)
        self.fingerprints = Fingerprints(settings.encryption_keys)
        self.fence = Fence(database, self.payloads, self.fingerprints)
        is_file = database.dialect.single_writer and not database.in_memory
        self.markers = Markers(database, self.fence) if is_file else None
        self.reservations = Reservations(database, self.fingerprints, self.markers)
        self.expiry = Expiry(database)
        self._inventory = Inventory(database)
        self.history = History(database)
        #: How long steps wait for a retry, before a worker or an operator takes them over.
        self.resume_ms = int(settings.resume_seconds * 1000)
        self._tasks: TaskQueue | None = None
        self._cases: dict[sa.Table | None, CaseIndex] = {}

    @property
    def tasks(self) -> TaskQueue | None:
        """The task queue, or ``None`` until the app declares a task, which may be after set-up."""
        if self._tasks is None:
            table = find_table(self.database.tables.records.metadata, "tasks")
            self._tasks = None if table is None else TaskQueue(self.database, table)
        return self._tasks

    @property
    def inventory(self) -> Inventory:
        """The records as an operator sees them, with any that a dead worker has left as markers."""
        if self.markers:
            self.markers.restore_abandoned()
        return self._inventory

    @property
    def cases(self) -> CaseIndex:
        entries, tasks = self.inventory.entries, self.tasks.table if self.tasks else None
        if tasks not in self._cases:
            self._cases[tasks] = CaseIndex(self.database, entries, tasks, self.resume_ms)
        return self._cases[tasks]

    def task_queue(self) -> TaskQueue:
        """Return the task queue, or raise if this app's database has no table of tasks."""
        if (queue := self.tasks) is None:
            raise UsageError("This task belongs to the Idempotency of another app's database.")
        return queue


def _deadlines(settings: Settings) -> Deadlines:
    """Choose the deadlines for our statements.

    The first is short enough to leave time for renewing a lease on a new connection. The second is
    long enough to store the largest response.
    """
    first = min(max(settings.lease_seconds / 6, 0.25), 5)
    return Deadlines(first, max(5, settings.max_response_bytes / _SLOWEST_BYTES_A_SECOND))
