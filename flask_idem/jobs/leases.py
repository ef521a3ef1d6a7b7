"""Renews the reservations of this process's running attempts."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from msgspec import Struct
from sqlalchemy.exc import DBAPIError

from ..config.settings import Settings
from ..database.database import Via
from ..database.failures import first_line
from ..database.pool import Work
from ..signals import log
from ..storage.fence import Overtaken
from ..storage.records import Finding, Operation
from ..storage.store import Store
from .scheduler import later, spawn

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0


class KeepTask(Protocol):
    """Extends the lease on a running task's row, each time that its reservation is renewed."""

    def __call__(self, lease_ms: int, *, is_overdue: bool) -> None: ...


class _Lease(Struct):
    """A reservation that this process holds, with what is needed to renew it."""

    operation: Operation
    reserved_at: float
    #: A task's lease has no limit, and each renewal calls this too.
    keep_task: KeepTask | None = None
    is_overdue: bool = False
    is_paused: Callable[[], bool] = bool


class Leases:
    """Reserves keys for this process's attempts, and renews each lease until its attempt ends.

    It also retries in the background when an attempt's outcome could not be stored.
    """

    def __init__(self, store: Store, settings: Settings, *, are_renewed: bool) -> None:
        self._reservations = store.reservations
        self._database = store.database
        self._longest = settings.max_attempt_seconds
        self._renewed_seconds = min(settings.lease_seconds, self._longest)
        self.renew_in_background(are_renewed)
        #: The leases to renew, by the owner number of their attempts.
        self._running: dict[int, _Lease] = {}

    def renew_in_background(self, is_possible: bool) -> None:
        """Set the length of a lease. If no job renews it, it lasts as long as an attempt may."""
        self.are_renewed = is_possible
        self.seconds: float = self._renewed_seconds if is_possible else self._longest
        self.milliseconds = int(self.seconds * 1000)

    def reserve(
        self,
        operation: Operation,
        run: Callable[[Work[Finding]], Finding],
        keep_task: KeepTask | None = None,
    ) -> Finding:
        """Try to reserve the key, and keep renewing the lease if that succeeds."""
        self._database.used_at = time.monotonic()
        finding = run(self._reservations.reserving(operation, self.milliseconds))
        if finding.verdict == "reserved":
            self._running[operation.owner] = _Lease(operation, time.monotonic(), keep_task)
        return finding

    def is_new(self, operation: Operation, seconds: float) -> bool:
        """Tell whether the key was reserved within ``seconds``, and within half a lease."""
        lease = self._running.get(operation.owner)
        age = time.monotonic() - lease.reserved_at if lease else self.seconds
        return age < min(seconds, self.seconds / 2)

    def pause_while(self, operation: Operation, is_uncommitted: Callable[[], bool]) -> None:
        """Skip renewals while the reservation is uncommitted, since they would wait for it."""
        if lease := self._running.get(operation.owner):
            lease.is_paused = is_uncommitted

    def renew_now(self, operation: Operation, via: Via) -> None:
        """Renew an uncommitted reservation in the transaction ``via``, before that commits.

        With no ``via``, reserve the key again after a rollback, or raise ``Overtaken``.
        """
        if via is not None:
            self._reservations.renew_in(via, operation, self.milliseconds)
            return
        with suppress(DBAPIError):  # Then it is left to the next renewal.
            if not self._reservations.renew(operation, self.milliseconds):
                raise Overtaken

    def let_lapse(self, operation: Operation) -> None:
        """Stop renewing, but leave the row. It has no effect once there is an outcome."""
        self._running.pop(operation.owner, None)

    def release(self, operation: Operation, run: Callable[[Work[object]], object]) -> None:
        """Delete the reservation. If that fails, log it and let the lease run out."""
        self.let_lapse(operation)
        try:
            run(self._reservations.releasing(operation))
        except Exception as error:
            log.warning(
                "Record %s is reserved until its lease ends: %r",
                operation.id.hex(),
                first_line(error),
            )

    def give_up(self) -> None:
        """Stop renewing every lease."""
        self._running.clear()

    def keep_trying(
        self, operation: Operation, store: Callable[[], None], pause: float = _FIRST_PAUSE_SECONDS
    ) -> None:
        """Call ``store`` in the background until it succeeds, for as long as an attempt may run."""
        lease = self._running.get(operation.owner)
        if lease and lease.keep_task:  # The task has ended, so the limit applies from now.
            lease.keep_task, lease.reserved_at = None, time.monotonic()
        if self.are_renewed and lease and time.monotonic() - lease.reserved_at < self._longest:
            later(pause, partial(self._try, operation, store, pause))
        else:
            log.error("The outcome of record %s could not be stored.", operation.id.hex())
            self.let_lapse(operation)

    def try_now(self, operation: Operation, store: Callable[[], None]) -> None:
        """Call ``store`` in the background at once, and keep trying if that fails."""
        spawn(partial(self._try, operation, store, _FIRST_PAUSE_SECONDS), is_awaited=True)

    def _try(self, operation: Operation, store: Callable[[], None], pause: float) -> None:
        try:
            if operation.owner in self._running:
                store()
        except Overtaken:
            self.release(operation, self._database.run)
        except Exception:
            self.keep_trying(operation, store, min(2 * pause, _LONGEST_PAUSE_SECONDS))

    def renew(self) -> None:
        """Renew each lease that is due. Drop those of requests that have run for too long."""
        for lease in self._running.copy().values():
            operation, age = lease.operation, time.monotonic() - lease.reserved_at
            if age >= self._longest and lease.keep_task is None:
                self.let_lapse(operation)
                continue
            if age >= self._longest and not lease.is_overdue:
                lease.is_overdue = True
                log.warning(
                    "%s is overdue: record %s has been running for over %g s, and goes on.",
                    *(operation.route, operation.id.hex(), self._longest),
                )
            if age >= self.seconds / 3 and not lease.is_paused():
                seconds = (
                    self.seconds if lease.keep_task else min(self.seconds, self._longest - age)
                )
                # Each on a thread of its own, so that one that is stuck delays no other.
                spawn(partial(self._renew, lease, int(seconds * 1000)))

    def _renew(self, lease: _Lease, lease_ms: int) -> None:
        operation, keep_task = lease.operation, lease.keep_task
        try:
            is_ours = self._reservations.renew(operation, lease_ms)
            fault = "another attempt has taken it over"
            if is_ours and keep_task and operation.owner in self._running:
                keep_task(lease_ms, is_overdue=lease.is_overdue)
        except Exception as error:
            is_ours, fault = False, first_line(error)
        has_ended = operation.owner not in self._running
        if is_ours and has_ended:
            # We may have put back what its attempt had just freed.
            self.release(operation, self._database.run)
        elif not (is_ours or has_ended):
            log.warning("The lease of record %s was not renewed: %r", operation.id.hex(), fault)
