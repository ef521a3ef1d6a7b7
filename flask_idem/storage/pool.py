"""The few connections that are ours. Sharing the app's pool would deadlock when it is full."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection

from .dialects import Dialect
from .watchdog import Watchdog

T = TypeVar("T")
Work = Callable[[PoolProxiedConnection], T]
#: Makes a connection out of sight of the request. So no listener of the app's can pick a tenant for
#: it, and no attempt takes it for the view's.
Isolated = Callable[[Callable[[], PoolProxiedConnection]], PoolProxiedConnection]

_MOST_CONNECTIONS = 8
#: Connects that we have given up on, each of which keeps a thread for as long as it hangs.
#: With this many, we connect only now and then, in case they will never end.
_MOST_LATECOMERS, _PROBING_SECONDS = 32, 5
#: How long a thread waits for a connection that is in brief use, before it adds one.
_SHARING_SECONDS = 0.02
#: A firewall forgets a quiet connection, and an old one may lead to a replaced server.
_LONGEST_REST_SECONDS, _LONGEST_LIFE_SECONDS = 60, 300


class NoConnection(TimeoutError):
    """None could be had in time, which says nothing against those that we have."""


@dataclass(slots=True)
class _Link:
    pooled: PoolProxiedConnection
    raw: Any
    #: Its descriptor. SQLite has none.
    socket: int | None
    opened_at: float
    used_at: float = 0

    def close(self) -> None:
        with suppress(Exception):
            self.raw.close()


class OwnPool:
    """Connects as the app's engine does, and autocommits, so a frozen worker holds no lock of ours.

    It starts with one connection, adds one only when a thread would otherwise wait, and closes
    those that it no longer needs. Waiting for a turn, connecting and working each have a deadline.
    """

    def __init__(
        self,
        engine: sa.Engine,
        dialect: Dialect,
        lock_seconds: float,
        isolated: Isolated,
    ) -> None:
        #: The app's pool, as it was when this one was made.
        self.model = engine.pool
        self._dialect = dialect
        self._lock_seconds = lock_seconds
        self._isolated = isolated
        self._source = engine.pool.recreate()
        self._keeps_idle = not isinstance(engine.pool, sa.NullPool)
        self.is_open = True
        self._watchdog = Watchdog.of_process() if dialect.is_remote else None
        self._lock = threading.RLock()
        self._has_changed = threading.Condition(self._lock)
        #: The one that has rested longest is first, and the last is the next to be used.
        self._idle: deque[_Link] = deque()
        self._in_use = self._in_brief_use = self._latecomers = 0
        self._next_probe = 0.0

    def use(self, work: Work[T], seconds: float, is_brief: bool) -> T:
        """Raises ``TimeoutError`` if it takes too long, and otherwise what ``work`` raises."""
        link = self._take(seconds, is_brief) or self._open(seconds, is_brief)
        try:
            if self._watchdog is None or link.socket is None:
                return work(link.pooled)
            return self._watchdog.limit(link.pooled, link.socket, work, seconds)
        finally:
            self._give_back(link, is_brief)

    def close(self) -> None:
        """Connections that are in use are closed as they come back."""
        with self._lock:
            self.is_open = self._keeps_idle = False
            while self._idle:
                self._idle.pop().close()

    def _take(self, seconds: float, is_brief: bool) -> _Link | None:
        """With no idle connection, the caller has leave to open one."""
        idle, now = self._idle, monotonic()
        with self._lock:
            while idle and idle[0].used_at < now - _LONGEST_REST_SECONDS:
                idle.popleft().close()
            if not idle and self._in_use:
                self._wait_for_a_turn(seconds)
            self._in_use += 1
            self._in_brief_use += is_brief
            return idle.pop() if idle else None

    def _wait_for_a_turn(self, seconds: float) -> None:
        wait_for = self._has_changed.wait_for
        if self._keeps_idle and self._in_brief_use:
            wait_for(lambda: self._idle, _SHARING_SECONDS)
        if not wait_for(lambda: self._idle or self._in_use < _MOST_CONNECTIONS, seconds):
            raise NoConnection(f"All of our {_MOST_CONNECTIONS} connections were busy.")

    def _give_back(self, link: _Link | None, is_brief: bool) -> None:
        with self._lock:
            self._in_use -= 1
            self._in_brief_use -= is_brief
            is_spare = len(self._idle) + self._in_use >= _MOST_CONNECTIONS
            if link is None or not self._keep(link, is_spare):
                self._has_changed.notify_all()

    def _keep(self, link: _Link, is_spare: bool) -> bool:
        link.used_at = now = monotonic()
        is_fit = link.pooled.is_valid and link.opened_at > now - _LONGEST_LIFE_SECONDS
        if is_spare or not (is_fit and self._keeps_idle):
            link.close()
            return False
        self._idle.append(link)
        self._has_changed.notify()
        return True

    def _open(self, seconds: float, is_brief: bool) -> _Link:
        try:
            if self._dialect.is_remote:
                return self._connect_within(seconds)
            return self._connect()
        except BaseException:
            self._give_back(None, is_brief)
            raise

    def _connect_within(self, seconds: float) -> _Link:
        """On a thread that we can leave behind, since the app's way to connect is the app's own."""
        if self._latecomers >= _MOST_LATECOMERS and monotonic() < self._next_probe:
            raise NoConnection(f"{_MOST_LATECOMERS} earlier connects have yet to end.")
        self._next_probe = monotonic() + _PROBING_SECONDS
        opening: Future[_Link] = Future()

        def connect() -> None:
            try:
                opening.set_result(self._connect())
            except BaseException as error:
                opening.set_exception(error)
            with self._lock:
                self._has_changed.notify_all()

        threading.Thread(target=connect, daemon=True).start()
        with self._lock:
            self._has_changed.wait_for(lambda: opening.done() or self._idle, seconds)
            if opening.done():
                self._next_probe = 0.0
                return opening.result()
            self._latecomers += 1
            opening.add_done_callback(self._keep_late_connection)
            if self._idle:
                return self._idle.pop()
        # A pool's first connect keeps all others out of it, for as long as it hangs.
        self._source = self.model.recreate()
        raise NoConnection(f"No connection was made within {seconds:g} s.")

    def _keep_late_connection(self, opening: Future[_Link]) -> None:
        """Pool a connection that opened after its deadline, or a slow server is never reached."""
        with self._lock:
            self._latecomers -= 1
            if opening.exception() is None:
                self._keep(opening.result(), is_spare=bool(self._idle))

    def _connect(self) -> _Link:
        pooled = self._isolated(self._source.connect)
        pooled.detach()
        raw: Any = pooled.dbapi_connection
        self._dialect.driver.start_autocommit(raw)
        self._dialect.tune(raw, self._lock_seconds)
        return _Link(pooled, raw, self._dialect.driver.socket(raw), monotonic())


class SharedConnection:
    """For SQLite in memory, where a second connection would be a second database."""

    is_open = True

    def __init__(self, engine: sa.Engine, isolated: Isolated) -> None:
        self.model = engine.pool
        self._isolated = isolated

    def use(self, work: Work[T], seconds: float, is_brief: bool) -> T:
        with closing(self._isolated(self.model.connect)) as pooled:
            result = work(pooled)
            pooled.commit()
            return result

    def close(self) -> None:
        pass
