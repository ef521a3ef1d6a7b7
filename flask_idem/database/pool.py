"""The connections that are ours. Sharing the app's pool would deadlock when it is full."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection

from ..threads import start_thread
from .compiled import OWN_SESSION
from .dialects import Dialect
from .failures import NO_ROOM
from .senders import Result
from .watchdog import Watchdog

T = TypeVar("T")
Work = Callable[[PoolProxiedConnection], T]
#: Makes a connection out of sight of the request. So no listener of the app's can pick a tenant for
#: it, and no attempt takes it for the view's.
Isolated = Callable[[Callable[[], PoolProxiedConnection]], PoolProxiedConnection]
#: Waits for a write's reply and returns its row count, or ``None`` if another thread has taken it.
Collect = Callable[[], int | None]

#: A connect that outlasts its deadline keeps a thread for as long as it hangs. With this many of
#: them we connect only now and then, in case they never end.
_MOST_OVERDUE_CONNECTS, _PROBING_SECONDS = 32, 5
#: How long a thread waits for a connection to come free, before it opens another.
_SHARING_SECONDS = 0.005
#: How long the pool stays small once the server has refused a connection.
_STAYING_SMALL_SECONDS = 5
#: How long a refused connect of the app's waits for our connections to close, and how it polls.
_GIVING_WAY_SECONDS, _GIVING_WAY_PAUSE_SECONDS = 1, 0.02
#: An idle connection is closed after this long, unless it is the last.
_SPARE_SECONDS = 10
#: A firewall forgets a quiet connection, and an old one may lead to a replaced server.
_LONGEST_REST_SECONDS, _LONGEST_LIFE_SECONDS = 60, 300

#: By process id and the id of the app's pool.
_own_pools: WeakValueDictionary[tuple[int, int], "OwnPool"] = WeakValueDictionary()


class PendingReply(NamedTuple):
    """The reply to a write that has been sent and not waited for."""

    receive: Callable[[], Result]
    #: Is given the row count if the sender is not the one to collect it. A failure counts as 0.
    tell_sender: Callable[[int], None]
    thread: int


class Link:
    """A connection that autocommits, so that a frozen worker holds no lock of ours."""

    pending: PendingReply | None = None

    def __init__(
        self,
        pooled: PoolProxiedConnection,
        dialect: Dialect,
        driver_error: type[Exception],
        lock_seconds: float,
    ) -> None:
        pooled.detach()
        self.pooled = pooled
        self._driver_error = driver_error
        self._raw: Any = pooled.dbapi_connection
        dialect.driver.start_autocommit(self._raw)
        pooled.info[OWN_SESSION] = dialect.tune(self._raw, lock_seconds)
        self._socket = dialect.driver.socket(self._raw)
        self._watchdog = Watchdog.of_process() if dialect.is_remote else None
        self.opened_at = self.used_at = monotonic()

    def run(self, work: Work[T], seconds: float) -> T:
        """Run ``work``, and raise ``TimeoutError`` if it takes longer than ``seconds``."""
        if pending := self.pending:
            pending.tell_sender(self.collect(seconds))
            if not self.pooled.is_valid:
                raise TimeoutError("An earlier statement on this connection has failed.")
        if self._watchdog is None or self._socket is None:
            return work(self.pooled)
        return self._watchdog.limit(self.pooled, self._socket, work, seconds)

    def collect(self, seconds: float) -> int:
        """Wait for the pending reply and return its row count, or 0 if the write has failed."""
        pending, self.pending = self.pending, None
        assert pending is not None
        try:
            return self.run(lambda _: pending.receive(), seconds).count
        except (self._driver_error, TimeoutError) as error:
            if self.pooled.is_valid:
                self.pooled.invalidate(error)
            return 0  # The sender writes again, and meets the error itself if it lasts.
        except BaseException:
            pending.tell_sender(0)  # The app has interrupted us, and gets its exception.
            raise

    def close(self) -> None:
        with suppress(Exception):
            self._raw.close()
        if self.pending:
            self.pending.tell_sender(0)


class NoConnection(TimeoutError):
    """No connection could be had in time, which says nothing against those that we have."""


class _Waiter:
    """A thread that is waiting for a connection."""

    link: Link | None = None
    error: Exception | None = None

    def __init__(self, seconds: float) -> None:
        self.woken = threading.Event()
        self.deadline = monotonic() + seconds


class OwnPool:
    """Connects as the app's engine does, and holds at most as many connections as the app's pool.

    It adds a connection only when a thread would otherwise wait, and closes those that lie idle.
    When the server refuses more, threads take turns with those that there are, in order of arrival.
    """

    def __init__(
        self,
        engine: sa.Engine,
        dialect: Dialect,
        lock_seconds: float,
        isolated: Isolated,
        is_resting: Callable[[], bool],
    ) -> None:
        self._is_resting = is_resting
        #: The app's pool, as it was when this one was made.
        self.model = engine.pool
        self.is_open = True
        self._dialect = dialect
        self._driver_error = engine.dialect.loaded_dbapi.Error
        self._lock_seconds = lock_seconds
        self._isolated = isolated
        self._source = _copy_of(engine.pool)
        self._keeps_idle = not isinstance(engine.pool, sa.NullPool)
        self._capacity = _capacity(engine.pool)
        #: Nothing that may block or yield is done under it, so no timeout strikes while taking it.
        self._lock = threading.RLock()
        #: The one that has rested longest is first, and the last is the next to be used.
        self._idle: deque[Link] = deque()
        #: The number of open connections, idle or in use.
        self._size = 0
        self._waiters: deque[_Waiter] = deque()
        #: Those for whom a connect is under way. They may have stopped waiting for it.
        self._connecting: set[_Waiter] = set()
        self._lowered_capacity = 0
        self._lowered_until = self._giving_way_until = self._next_probe = 0.0

    def use(self, work: Work[T], seconds: float) -> T:
        """Run ``work``. Waiting for a connection and working may each take ``seconds``."""
        link = self._take_idle() or self._wait_for_link(seconds)
        try:
            return link.run(work, seconds)
        finally:
            self._give_back(link)

    def send(self, send: Work[PendingReply | None], seconds: float) -> Collect | None:
        """Have ``send`` start a write on an idle connection. Return ``None`` if it has not."""
        if (link := self._take_idle()) is None:
            return None
        try:
            link.pending = pending = link.run(send, seconds)
        finally:
            self._give_back(link)
        return pending and partial(self._collect, link, pending, seconds)

    def _collect(self, link: Link, pending: PendingReply, seconds: float) -> int | None:
        with self._lock:
            if link.pending is not pending or link not in self._idle:
                return None
            self._idle.remove(link)
        try:
            return link.collect(seconds)
        finally:
            self._give_back(link)

    def close(self) -> None:
        """Close the idle connections now, and the others as they come back."""
        self.is_open = self._keeps_idle = False
        self._close_idle_while(lambda: True)

    def close_unused(self) -> None:
        """Close the connections that have been idle for too long."""

        def has_rested() -> bool:
            longest = _SPARE_SECONDS if len(self._idle) > 1 else _LONGEST_REST_SECONDS
            return monotonic() - self._idle[0].used_at > longest

        self._close_idle_while(has_rested)

    def give_way(self) -> bool:
        """Shrink to one connection. Return whether the server may soon have room because of it."""
        with self._lock:
            if self._size + self._count_connects() > 1:
                self._giving_way_until = monotonic() + _GIVING_WAY_SECONDS
            self._lower_capacity(1)
        self._close_idle_while(lambda: self._size > 1)
        return monotonic() < self._giving_way_until

    def _close_idle_while(self, is_due: Callable[[], bool]) -> None:
        while True:
            with self._lock:
                if not (self._idle and is_due()):
                    return
                link = self._idle.popleft()
                self._size -= 1
            link.close()

    # Taking turns

    def _take_idle(self) -> Link | None:
        idle = self._idle
        with self._lock:
            if not idle:
                return None
            link = idle[-1]
            if monotonic() - link.used_at > _LONGEST_REST_SECONDS:
                return None
            # A thread reads its own earlier reply first, so that it sees what it has stored.
            if link.pending and link.pending.thread != threading.get_ident():
                link = next((each for each in reversed(idle) if not each.pending), link)
            idle.remove(link)
            return link

    def _give_back(self, link: Link) -> None:
        link.used_at = now = monotonic()
        with self._lock:
            is_old = now - link.opened_at > _LONGEST_LIFE_SECONDS
            is_wanted = link.pending or not (
                is_old or self._size > self._capacity_at(now) or self._is_resting()
            )
            if is_wanted and self._keeps_idle and link.pooled.is_valid:
                if self._waiters:
                    self._hand_over(link, self._waiters[0])
                else:
                    self._idle.append(link)
                return
            self._size -= 1
            self._wake_waiters()
        link.close()

    def _hand_over(self, link: Link, waiter: _Waiter) -> None:
        self._waiters.remove(waiter)
        waiter.link = link
        waiter.woken.set()

    def _wake_waiters(self) -> None:
        for waiter in self._waiters:
            waiter.woken.set()

    def _wait_for_link(self, seconds: float) -> Link:
        self.close_unused()
        waiter = _Waiter(seconds)
        with self._lock:
            if self._idle:
                return self._idle.pop()
            self._waiters.append(waiter)
        try:
            return self._wait(waiter, seconds)
        except BaseException:
            with self._lock:
                if waiter in self._waiters:
                    self._waiters.remove(waiter)
                    self._wake_waiters()
            if waiter.link:
                self._give_back(waiter.link)
            raise

    def _wait(self, waiter: _Waiter, seconds: float) -> Link:
        if self._size and self._keeps_idle:
            waiter.woken.wait(_SHARING_SECONDS)
        while True:
            waiter.woken.clear()
            if waiter.link:
                return waiter.link
            if waiter.error:
                raise waiter.error
            if monotonic() >= waiter.deadline:
                if waiter in self._connecting:
                    self._source = _copy_of(self.model)  # A connect that hangs keeps its place.
                raise NoConnection(f"No connection could be had within {seconds:g} s.")
            if self._claim_connect(waiter):
                self._start_connect(waiter)
            waiter.woken.wait(waiter.deadline - monotonic())

    # Growing

    def _count_connects(self) -> int:
        """Count the connects that are under way and not yet overdue."""
        now = monotonic()
        return sum(waiter.deadline > now for waiter in self._connecting)

    def _capacity_at(self, now: float) -> int:
        return self._lowered_capacity if now < self._lowered_until else self._capacity

    def _lower_capacity(self, capacity: int) -> None:
        self._lowered_capacity, self._lowered_until = capacity, monotonic() + _STAYING_SMALL_SECONDS

    def _claim_connect(self, waiter: _Waiter) -> bool:
        """Count a connect as under way for ``waiter``, if it has none and the pool may grow."""
        with self._lock:
            now, connects = monotonic(), self._count_connects()
            overdue = len(self._connecting) - connects
            if waiter in self._connecting or waiter not in self._waiters:
                return False
            if overdue >= _MOST_OVERDUE_CONNECTS and now < self._next_probe:
                if not self._size:
                    raise NoConnection(f"{overdue} earlier connects have yet to end.")
                return False
            if self._size + connects >= self._capacity_at(now):
                return False
            self._connecting.add(waiter)
            self._next_probe = now + _PROBING_SECONDS
            return True

    def _start_connect(self, waiter: _Waiter) -> None:
        """Connect on a thread that we can leave behind, since the driver may never return.

        SQLite needs none, and may tie a connection to the thread that has opened it.
        """
        _own_pools[os.getpid(), id(self.model)] = self
        try:
            if self._dialect.is_remote:
                start_thread(partial(self._connect_for, waiter), "connect")
            else:
                self._connect_for(waiter)
        except BaseException:
            with self._lock:
                self._connecting.discard(waiter)
            raise

    def _connect_for(self, waiter: _Waiter) -> None:
        try:
            link = self._open()
        except Exception as error:
            with self._lock:
                self._connecting.discard(waiter)
                self._note_failed_connect(error)
            return
        with self._lock:
            self._connecting.discard(waiter)
            self._size, self._next_probe = self._size + 1, 0.0
            if waiter in self._waiters:
                self._hand_over(link, waiter)
                return
        self._give_back(link)  # Even a late one is kept, or a slow server is never reached.

    def _note_failed_connect(self, error: Exception) -> None:
        """Make do with the connections that we have. With none, all who are waiting fail."""
        if others := self._size + self._count_connects():
            self._lower_capacity(others)
            return
        self._lowered_until = 0.0
        while self._waiters:
            waiter = self._waiters.pop()
            waiter.error = error
            waiter.woken.set()

    def _open(self) -> Link:
        pooled = self._isolated(self._source.connect)
        return Link(pooled, self._dialect, self._driver_error, self._lock_seconds)


def _copy_of(pool: sa.Pool) -> sa.Pool:
    """Return a pool that connects as ``pool`` does, and shares its listeners and their lock.

    The first connection initialises the dialect under that lock. With a lock of its own, either
    pool could skip ahead of the other, and compile statements for a server that it does not know.
    """
    copy = pool.recreate()
    vars(copy)["dispatch"] = pool.dispatch
    return copy


def _capacity(pool: sa.Pool) -> int:
    """Return how far the app's pool can grow. Ours always has room for a renewal beside a gate."""
    # SQLAlchemy has no public name for the overflow's limit.
    if isinstance(pool, sa.QueuePool) and pool._max_overflow >= 0:
        return max(pool.size() + pool._max_overflow, 2)
    return sys.maxsize


def make_room(pool: sa.Pool, error: Exception) -> bool:
    """Close connections of ours if the server has none left for the app's ``pool``.

    Return whether the connect that failed with ``error`` should be tried again.
    """
    own = _own_pools.get((os.getpid(), id(pool)))
    if own is None or not NO_ROOM.search(str(error)) or not own.give_way():
        return False
    time.sleep(_GIVING_WAY_PAUSE_SECONDS)
    return True


class SharedConnection:
    """Stands in for a pool on SQLite in memory, where a second connection is a second database."""

    is_open = True

    def __init__(self, engine: sa.Engine, isolated: Isolated) -> None:
        self.model = engine.pool
        self._isolated = isolated

    def use(self, work: Work[T], seconds: float) -> T:
        with closing(self._isolated(self.model.connect)) as pooled:
            result = work(pooled)
            pooled.commit()
            return result

    def close(self) -> None:
        pass
