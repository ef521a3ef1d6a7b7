"""One of our own connections, and the reply that may still be on its way over it."""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from sqlalchemy.pool import PoolProxiedConnection

from .compiled import OWN_SESSION
from .dialects import Dialect
from .senders import Result
from .watchdog import Watchdog

T = TypeVar("T")
Work = Callable[[PoolProxiedConnection], T]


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
