"""Drains the task queue, in the background of a web process or in ``flask idem work``."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from ..database.compiled import Row
from ..database.failures import first_line
from ..errors import UsageError
from ..signals import log
from ..storage.task_queue import TaskQueue
from .scheduler import exiting, later, spawn

#: Quick tasks are taken by the batch, which spares statements. What has not started within this
#: time is given back, for other workers.
_LARGEST_BATCH, _BATCH_SECONDS = 100, 0.25


class Ending(Enum):
    """How one try of a task ended, which decides what happens to its row."""

    #: A task with a key of its own is done, and its record may begin to expire.
    DONE = auto()
    #: A view's task needs no more tries, so its row is deleted.
    DISMISSED = auto()
    #: In these two cases the try has already put the row back.
    POSTPONED = auto()
    FAILED = auto()


class TryResult(NamedTuple):
    """How one try of a task ended."""

    ending: Ending
    #: How long the record of a task that is done is kept. ``None`` is for ever.
    retention_ms: int | None = None


@dataclass(slots=True)
class _Lane:
    """Holds this worker's rows and counts for one task name."""

    #: Rows that we have taken, and that any of our threads may start.
    taken: deque[Row] = field(default_factory=deque)
    is_due: bool = False
    running: int = 0
    last_started: float = 0
    batch_size: int = 1


class Worker:
    """Shares its threads fairly between the names. Each thread calls ``drain``.

    A free thread goes to the due name with the fewest running. With several names, the last one
    goes only to a name that has nothing running, so a provider that hangs holds up only its own
    tasks.
    """

    is_stopping = False

    def __init__(
        self,
        queue: TaskQueue,
        names: Collection[str],
        run: Callable[[Row], TryResult],
        *,
        lease_ms: int,
        threads: int,
        may_batch: bool,
    ) -> None:
        self.queue = queue
        self._names = names
        self._run = run
        self._lease_ms = lease_ms
        self._threads = threads
        self._largest_batch = _LARGEST_BATCH if may_batch else 1
        self._due = queue.due_tasks()
        self._reported: set[str] = set()
        self._lock = threading.Lock()
        self._lanes: dict[str, _Lane] = {}
        #: The tasks that are done, whose rows we remove together.
        self._done: dict[bytes, int | None] = {}

    def stop(self) -> None:
        """Let running tasks finish, and start no more. A signal handler may call this."""
        self.is_stopping = True

    @property
    def _may_go_on(self) -> bool:
        return not (self.is_stopping or exiting.is_set())

    def pause(self, seconds: float) -> None:
        """Sleep for this long, or until the worker is stopped."""
        deadline = time.monotonic() + seconds
        while not self.is_stopping and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))

    def report_outage(self, error: Exception) -> None:
        log.warning("Tasks cannot be run for now: %r", first_line(error))

    def report_unknown_names(self, known: Collection[str]) -> None:
        """Warn, once for each name, of waiting tasks that this process has not declared."""
        for name in set(self.queue.names()) - set(known) - self._reported:
            self._reported.add(name)
            log.warning("Tasks named %r are waiting, and this process has no such task.", name)

    def drain(self) -> Counter[Ending]:
        """Run tasks on this thread until none is due that it may take."""
        endings: Counter[Ending] = Counter()
        try:
            while self._may_go_on and (next_up := self._start_next()):
                endings[self._finish(*next_up)] += 1
        finally:
            for lane in () if self._may_go_on else list(self._lanes.values()):
                self._give_back(lane, None)
            self._remove_done()
        return endings

    def drain_all(self) -> Counter[Ending]:
        """Run tasks until a search of the whole queue finds none that is due."""
        endings: Counter[Ending] = Counter()
        while True:
            self._due.look_back()
            if not (more := self.drain()):
                return endings
            endings += more

    # Choosing

    def _start_next(self) -> tuple[_Lane, Row] | None:
        """Return the next row to run and its lane, in which this thread now counts as running."""
        has_looked = False
        while True:
            with self._lock:
                name, lane = self._fairest()
                if lane and (lane.taken or has_looked):
                    lane.running, lane.last_started = lane.running + 1, time.monotonic()
                    if lane.taken:
                        return lane, lane.taken.popleft()
            if not has_looked:
                self._find_due_names()
                has_looked = True
            elif lane is None:
                return None
            elif row := self._take(name, lane):
                return lane, row

    def _fairest(self) -> tuple[str, _Lane | None]:
        """Pick the due name with the fewest running, and then the longest since a start."""
        free = self._threads - sum(lane.running for lane in self._lanes.values())
        may_share = free > (len(self._names) > 1)
        ready = [
            (lane.running, lane.last_started, name)
            for name, lane in self._lanes.items()
            if (lane.taken or lane.is_due) and (may_share or not lane.running)
        ]
        name = min(ready)[2] if ready else ""
        return name, self._lanes.get(name)

    def _find_due_names(self) -> None:
        self._remove_done()
        due = self._due.due_names(tuple(self._names))
        with self._lock:
            for name in {*due, *self._lanes}:
                self._lanes.setdefault(name, _Lane()).is_due = name in due

    def _take(self, name: str, lane: _Lane) -> Row | None:
        """Take a batch and return its first row. If it is empty, this thread leaves the lane."""
        rows, most = [], lane.batch_size
        try:
            rows = self.queue.take(name, self._due.floor(name), most, self._lease_ms)
        finally:
            with self._lock:
                lane.taken.extend(rows[1:])
                lane.running -= not rows
                # A task that has been tried before is taken alone, whatever else is due.
                lane.is_due = len(rows) == most or any(row.tries > 1 for row in rows)
                has_more = self._fairest()[1] is not None
        if len(rows) > 1:
            later(_BATCH_SECONDS, partial(self._end_batch, lane, rows[0].owner))
        if rows and has_more:
            self._on_work_found()
        return rows[0] if rows else None

    def _on_work_found(self) -> None:
        """Do nothing. A subclass starts another thread here, since more tasks are due."""

    # Finishing

    def _finish(self, lane: _Lane, row: Row) -> Ending:
        started = time.monotonic()
        try:
            result = self._run(row)
        finally:
            room = int(_BATCH_SECONDS / 2 / max(time.monotonic() - started, 1e-6))
            with self._lock:
                lane.running -= 1
                lane.batch_size = max(min(lane.batch_size + 1, room, self._largest_batch), 1)
        if result.ending is Ending.DISMISSED:
            self.queue.dismiss([row.id], taken_by=row.owner)
        elif result.ending is Ending.DONE:
            with self._lock:
                self._done[row.id] = result.retention_ms
        return result.ending

    def _remove_done(self) -> None:
        with self._lock:
            done, self._done = self._done, {}
        if done:
            self.queue.finish(done)

    def _end_batch(self, lane: _Lane, owner: int) -> None:
        with suppress(Exception):  # Their lease then ends by itself.
            self._give_back(lane, owner)
            self._remove_done()

    def _give_back(self, lane: _Lane, owner: int | None) -> None:
        """Put back the rows of one batch, or of all, that have not started."""
        with self._lock:
            rows = [row for row in lane.taken if owner in (None, row.owner)]
            lane.taken = deque(row for row in lane.taken if owner not in (None, row.owner))
        for its_owner in {row.owner for row in rows}:
            self.queue.put_back([r for r in rows if r.owner == its_owner], 0, was_tried=False)


class BackgroundWorker(Worker):
    """Runs tasks in a web process. It has threads only while it has work."""

    THREADS = 4

    _busy_threads = _polls = 0
    _is_woken = False

    def poll(self) -> None:
        """Look for tasks, unless the app is one of many idle ones and it is not its turn."""
        self._polls += 1
        if self.queue.database.has_turn(self._polls):
            self.wake()

    def wake(self, due_since_seconds: float = 0) -> None:
        """Start a thread to look for tasks, unless all are busy.

        A task can be due before its transaction commits. ``due_since_seconds`` says how far back
        the search must reach to find it.
        """
        if due_since_seconds:
            self._due.look_back(due_since_seconds)
        with self._lock:
            self._is_woken = True
            if self._busy_threads == self._threads:
                return
            self._busy_threads += 1
        try:
            spawn(self._drain_while_woken, is_awaited=True)
        except RuntimeError as error:  # No thread can be started. The next poll tries again.
            with self._lock:
                self._busy_threads -= 1
            self.report_outage(error)

    def _on_work_found(self) -> None:
        self.wake()

    def _drain_while_woken(self) -> None:
        while True:
            with self._lock:
                is_woken, self._is_woken = self._is_woken, False
                if not is_woken:
                    self._busy_threads -= 1
                    return
            try:
                self.drain()
            except UsageError as error:
                log.debug("%s", error)  # The tables are gone, as they are between an app's tests.
            except Exception as error:
                self.report_outage(error)
