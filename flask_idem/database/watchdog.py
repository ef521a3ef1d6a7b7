"""Gives statements a deadline. No driver has one for a statement, but all wait on a socket."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar

from msgspec import Struct
from sqlalchemy.pool import PoolProxiedConnection

from ..threads import start_thread

T = TypeVar("T")

_TICK_SECONDS = 0.05


class _Countdown(Struct, eq=False):
    """The time that is left for the work on one socket."""

    descriptor: int
    #: Counted down and not read off a clock, so that a process that is frozen uses none of it up.
    seconds_left: float


class Watchdog:
    """Shuts down the socket of work that is overdue, which wakes its driver with an error."""

    def __init__(self) -> None:
        self._watched: set[_Countdown] = set()
        self._lock = threading.Lock()
        start_thread(self._count_down, "watchdog")

    @staticmethod
    def of_process() -> "Watchdog":
        return _watchdog(os.getpid())

    def limit(
        self,
        pooled: PoolProxiedConnection,
        descriptor: int,
        work: Callable[[PoolProxiedConnection], T],
        seconds: float,
    ) -> T:
        """Run ``work``. After ``seconds``, shut down its socket and raise ``TimeoutError``."""
        countdown = _Countdown(descriptor, seconds + _TICK_SECONDS)
        self._watched.add(countdown)
        try:
            return work(pooled)
        except Exception as error:
            if countdown.seconds_left > 0:
                raise
            raise TimeoutError(f"The database did not answer within {seconds:g} s.") from error
        finally:
            with self._lock:  # From here on the descriptor may be closed, and be someone else's.
                self._watched.discard(countdown)
            if countdown.seconds_left <= 0 and pooled.is_valid:
                pooled.invalidate()

    def _count_down(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                for countdown in self._watched.copy():
                    countdown.seconds_left -= _TICK_SECONDS
                    if countdown.seconds_left <= 0:
                        self._watched.remove(countdown)
                        _shut_down(countdown.descriptor)


def _shut_down(descriptor: int) -> None:
    with suppress(OSError), socket.socket(fileno=socket.dup(descriptor)) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)


@cache
def _watchdog(pid: int) -> Watchdog:
    """Return the watchdog for a process id, since a thread does not survive a fork."""
    return Watchdog()
