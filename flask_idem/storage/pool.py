"""The connections that are ours. Sharing the app's pool would deadlock when it is full."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from time import monotonic, sleep
from typing import TypeVar
from weakref import WeakValueDictionary

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection

from .dialects import Dialect
from .failures import NO_ROOM
from .link import Link, PendingReply
from .link import Work as Work

T = TypeVar("T")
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
_REFUSAL_SECONDS = 5
#: How long a refused connect of the app's waits for our connections to close, and how it polls.
_GIVING_WAY_SECONDS, _GIVING_WAY_PAUSE_SECONDS = 1, 0.02
#: An idle connection is closed after this long, unless it is the last.
_SPARE_SECONDS = 10
#: A firewall forgets a quiet connection, and an old one may lead to a replaced server.
_LONGEST_REST_SECONDS, _LONGEST_LIFE_SECONDS = 60, 300

#: By process id and the id of the app's pool.
_own_pools: WeakValueDictionary[tuple[int, int], "OwnPool"] = WeakValueDictionary()


class NoConnection(TimeoutError):
    """No connection could be had in time, which says nothing against those that we have."""


class _Waiter:
    """A thread that is waiting for a connection."""

    link: Link | None = None
    error: BaseException | None = None

    def __init__(self, lock: threading.RLock, seconds: float) -> None:
        self.woken = threading.Condition(lock)
        self.deadline = monotonic() + seconds


class OwnPool:
    """Connects as the app's engine does, and holds at most as many connections as the app's pool.

    It adds a connection only when a thread would otherwise wait, and closes those that lie idle.
    When the server refuses more, threads take turns with those that there are, in order of arrival.
    """

    def __init__(
        self, engine: sa.Engine, dialect: Dialect, lock_seconds: float, isolated: Isolated
    ) -> None:
        #: The app's pool, as it was when this one was made.
        self.model = engine.pool
        self.is_open = True
        self._dialect = dialect
        self._lock_seconds = lock_seconds
        self._isolated = isolated
        self._source = engine.pool.recreate()
        self._keeps_idle = not isinstance(engine.pool, sa.NullPool)
        self._capacity = _capacity(engine.pool)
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
        _own_pools[os.getpid(), id(engine.pool)] = self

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
        with self._lock:
            self.is_open = self._keeps_idle = False
            while self._idle:
                self._discard(self._idle.pop())

    def close_unused(self) -> None:
        """Close the connections that have been idle for too long."""
        idle, now = self._idle, monotonic()
        with self._lock:
            while idle and now - idle[0].used_at > (
                _SPARE_SECONDS if len(idle) > 1 else _LONGEST_REST_SECONDS
            ):
                self._discard(idle.popleft())

    def give_way(self) -> bool:
        """Shrink to one connection. Return whether the server may soon have room because of it."""
        with self._lock:
            if self._size + self._count_connects() > 1:
                self._giving_way_until = monotonic() + _GIVING_WAY_SECONDS
            self._lower_capacity(1)
            while self._idle and self._size > 1:
                self._discard(self._idle.popleft())
            return monotonic() < self._giving_way_until

    # Taking turns

    def _take_idle(self) -> Link | None:
        idle = self._idle
        with self._lock:
            if idle and monotonic() - idle[0].used_at > _SPARE_SECONDS:
                self.close_unused()
            return idle.pop() if idle else None

    def _give_back(self, link: Link) -> None:
        link.used_at = now = monotonic()
        with self._lock:
            most = self._lowered_capacity if now < self._lowered_until else self._capacity
            is_unwanted = self._size > most or now - link.opened_at > _LONGEST_LIFE_SECONDS
            is_usable = link.pooled.is_valid and self._keeps_idle
            if not is_usable or (is_unwanted and not link.pending):
                self._discard(link)
            elif self._waiters:
                self._hand_over(link, self._waiters[0])
            else:
                self._idle.append(link)

    def _hand_over(self, link: Link, waiter: _Waiter) -> None:
        self._waiters.remove(waiter)
        waiter.link = link
        waiter.woken.notify()

    def _discard(self, link: Link) -> None:
        self._size -= 1
        self._wake_waiters()
        link.close()

    def _wake_waiters(self) -> None:
        for waiter in self._waiters:
            waiter.woken.notify()

    def _wait_for_link(self, seconds: float) -> Link:
        waiter = _Waiter(self._lock, seconds)
        with self._lock:
            if self._idle:
                return self._idle.pop()
            self._waiters.append(waiter)
            try:
                self._wait(waiter, seconds)
            except BaseException:
                if waiter.link:
                    self._give_back(waiter.link)
                raise
            finally:
                if waiter in self._waiters:
                    self._waiters.remove(waiter)
                    self._wake_waiters()
        return waiter.link or self._open_in_this_thread()

    def _wait(self, waiter: _Waiter, seconds: float) -> None:
        """Return once the waiter has a connection, or on SQLite has a place for a new one."""
        if self._size and self._keeps_idle:
            waiter.woken.wait(_SHARING_SECONDS)
        while waiter.link is None:
            if waiter.error:
                raise waiter.error
            if (left := waiter.deadline - monotonic()) <= 0:
                if waiter in self._connecting:
                    # A pool's first connect keeps all others out of it, for as long as it hangs.
                    self._source = self.model.recreate()
                raise NoConnection(f"No connection could be had within {seconds:g} s.")
            if waiter not in self._connecting and self._may_grow():
                if not self._dialect.is_remote:
                    self._size += 1
                    return
                self._start_connect(waiter)
            waiter.woken.wait(left)

    # Growing

    def _count_connects(self) -> int:
        """Count the connects that are under way and not yet overdue."""
        now = monotonic()
        return sum(waiter.deadline > now for waiter in self._connecting)

    def _lower_capacity(self, capacity: int) -> None:
        self._lowered_capacity, self._lowered_until = capacity, monotonic() + _REFUSAL_SECONDS

    def _may_grow(self) -> bool:
        now, connects = monotonic(), self._count_connects()
        if len(self._connecting) - connects >= _MOST_OVERDUE_CONNECTS and now < self._next_probe:
            if not self._size:
                raise NoConnection(f"{_MOST_OVERDUE_CONNECTS} earlier connects have yet to end.")
            return False
        most = self._lowered_capacity if now < self._lowered_until else self._capacity
        return self._size + connects < most

    def _start_connect(self, waiter: _Waiter) -> None:
        """Connect on a thread that we can leave behind, since the driver may never return."""
        threading.Thread(target=self._connect_for, args=(waiter,), daemon=True).start()
        self._connecting.add(waiter)
        self._next_probe = monotonic() + _PROBING_SECONDS

    def _connect_for(self, waiter: _Waiter) -> None:
        try:
            link = self._open()
        except BaseException as error:
            with self._lock:
                self._connecting.remove(waiter)
                self._note_failed_connect(error)
            return
        with self._lock:
            self._connecting.remove(waiter)
            self._size, self._next_probe = self._size + 1, 0.0
            if waiter in self._waiters:
                self._hand_over(link, waiter)
            else:
                self._give_back(link)  # Even a late one is kept, or a slow server is never reached.

    def _note_failed_connect(self, error: BaseException) -> None:
        """Make do with the connections that we have. With none, all who are waiting fail."""
        if others := self._size + self._count_connects():
            self._lower_capacity(others)
            return
        self._wake_waiters()
        self._lowered_until = 0.0
        while self._waiters:
            self._waiters.pop().error = error

    def _open_in_this_thread(self) -> Link:
        """Open a connection to SQLite, which may be tied to the thread that opens it."""
        try:
            return self._open()
        except BaseException:
            with self._lock:
                self._size -= 1
                self._wake_waiters()
            raise

    def _open(self) -> Link:
        return Link(self._isolated(self._source.connect), self._dialect, self._lock_seconds)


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
    sleep(_GIVING_WAY_PAUSE_SECONDS)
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
