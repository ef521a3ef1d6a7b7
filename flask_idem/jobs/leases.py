"""Keeping the reservations of this process's running attempts alive."""

import time
from collections.abc import Callable
from functools import partial

from ..config.settings import Settings
from ..signals import log
from ..storage.database import first_line
from ..storage.fence import Overtaken
from ..storage.records import Finding, Operation
from ..storage.reservations import Reservations, Via
from .scheduler import later

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0


class Leases:
    def __init__(self, reservations: Reservations, settings: Settings, *, renewable: bool) -> None:
        self._reservations = reservations
        self._renewable = renewable
        self._longest = settings.max_attempt_seconds
        self.seconds = min(settings.lease_seconds, self._longest) if renewable else self._longest
        #: By owner, each running operation and when it was reserved.
        self._running: dict[int, tuple[Operation, float]] = {}

    def reserve(self, operation: Operation, via: Via) -> Finding:
        finding = self._reservations.reserve(operation, int(self.seconds * 1000), via)
        if finding.verdict == "reserved":
            self._running[operation.owner] = operation, time.monotonic()
        return finding

    def let_lapse(self, operation: Operation) -> None:
        """Beside an outcome the reservation means nothing, and leaving it saves a statement."""
        self._running.pop(operation.owner, None)

    def release(self, operation: Operation, via: Via) -> None:
        self.let_lapse(operation)
        try:
            self._reservations.release(operation, via)
        except Exception as error:
            log.warning(
                "Record %s is reserved until its lease ends: %r",
                operation.id.hex(),
                first_line(error),
            )

    def give_up(self) -> None:
        self._running.clear()

    def keep_trying(
        self, operation: Operation, store: Callable[[], None], pause: float = _FIRST_PAUSE_SECONDS
    ) -> None:
        """Call ``store`` in the background until it succeeds, for as long as an attempt may run."""
        _, started = self._running.get(operation.owner, (None, float("-inf")))
        if self._renewable and time.monotonic() - started < self._longest:
            later(pause, partial(self._try, operation, store, pause), "outcome")
        else:
            log.error("The outcome of record %s could not be stored.", operation.id.hex())
            self.let_lapse(operation)

    def _try(self, operation: Operation, store: Callable[[], None], pause: float) -> None:
        try:
            if operation.owner in self._running:
                store()
        except Overtaken:
            self.release(operation, None)
        except Exception:
            self.keep_trying(operation, store, min(2 * pause, _LONGEST_PAUSE_SECONDS))

    def renew(self) -> None:
        for operation, started in self._running.copy().values():
            age = time.monotonic() - started
            if age >= self._longest:
                self.let_lapse(operation)
            elif age >= self.seconds / 3:
                self._renew(operation, min(self.seconds, self._longest - age))

    def _renew(self, operation: Operation, seconds: float) -> None:
        try:
            self._reservations.renew(operation, int(seconds * 1000))
        except Exception as error:
            log.warning(
                "The lease of record %s was not renewed: %r", operation.id.hex(), first_line(error)
            )
