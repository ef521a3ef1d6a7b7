"""Draining the task queue, on the scheduler's threads or in ``flask idem work``."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from enum import Enum, auto

from ..errors import UsageError
from ..signals import log
from ..storage.compiled import Row
from ..storage.failures import first_line
from ..storage.task_queue import TaskQueue
from .scheduler import exiting, spawn

#: Quick tasks are taken by the batch, which spares statements. Slow ones are left to other workers.
_LARGEST_BATCH, _BATCH_SECONDS = 100, 0.25
_MOST_THREADS = 4


class Ending(Enum):
    #: A deferred task is done, and its record may begin to expire.
    DONE = auto()
    #: A view's task needs nothing more from us.
    DISMISSED = auto()
    #: These two have put the row back.
    POSTPONED = auto()
    FAILED = auto()


class Worker:
    def __init__(
        self, queue: TaskQueue, names: Collection[str], run: Callable[[Row], Ending], lease_ms: int
    ) -> None:
        self.is_stopping = False
        self.queue = queue
        self._names = names
        self._run = run
        self._lease_ms = lease_ms
        self._lock = threading.Lock()
        self._threads, self._is_woken = 0, False
        self._reported: set[str] = set()

    def wake(self) -> None:
        with self._lock:
            self._is_woken = True
            if self._threads == _MOST_THREADS:
                return
            self._threads += 1
        spawn(self._drain_while_woken, is_awaited=True)

    def _drain_while_woken(self) -> None:
        while True:
            with self._lock:
                is_woken, self._is_woken = self._is_woken, False
                if not is_woken:
                    self._threads -= 1
                    return
            try:
                self.drain()
            except UsageError as error:
                log.debug("%s", error)  # The tables are gone, as they are between an app's tests.
            except Exception as error:
                self.report_outage(error)

    def stop(self) -> None:
        """Takes no lock, so that a signal handler may call it."""
        self.is_stopping = True

    def pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_stopping and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))

    def report_outage(self, error: Exception) -> None:
        log.warning("Tasks cannot be run for now: %r", first_line(error))

    def drain(self) -> Counter[Ending]:
        """Run tasks until none is due. The names take turns, so that none holds up another."""
        endings: Counter[Ending] = Counter()
        sizes: dict[str, int] = {}
        while self._may_go_on and (names := self.queue.due_among(tuple(self._names))):
            batches = [self._run_batch(name, sizes, endings) for name in names if self._may_go_on]
            if not any(batches):
                break  # What is due is locked by someone's open transaction.
        return endings

    @property
    def _may_go_on(self) -> bool:
        return not (self.is_stopping or exiting.is_set())

    def _run_batch(self, name: str, sizes: dict[str, int], endings: Counter[Ending]) -> bool:
        rows = self.queue.take(name, sizes.get(name, 1), self._lease_ms)
        if rows is None:
            return False
        deadline = time.monotonic() + _BATCH_SECONDS
        ended: dict[bytes, Ending] = {}
        try:
            for row in rows:
                if not ended or (self._may_go_on and time.monotonic() < deadline):
                    ended[row.id] = self._run(row)
                else:
                    self.queue.put_back(row, 0, was_tried=False)
        finally:
            done = [id_ for id_, ending in ended.items() if ending is Ending.DONE]
            if over := done + [id_ for id_, ending in ended.items() if ending is Ending.DISMISSED]:
                self.queue.finish(over, with_records=done, taken_by=rows[0].owner)
        has_room = time.monotonic() < deadline - _BATCH_SECONDS / 2
        sizes[name] = min(2 * len(ended) if has_room else len(ended) // 2, _LARGEST_BATCH) or 1
        endings.update(ended.values())
        return True

    def report_unknown_names(self) -> None:
        for name in set(self.queue.names()) - set(self._names) - self._reported:
            self._reported.add(name)
            log.warning("Tasks named %r are waiting, and this process has no such task.", name)
