"""Keeping the reservations of this process's running attempts alive."""

import time
from typing import Any

from sqlalchemy.orm import scoped_session

from .records import Claim, Ticket
from .settings import Settings
from .signals import log
from .storage.reservations import Reservations


class Leases:
    def __init__(self, reservations: Reservations, settings: Settings, *, renewable: bool) -> None:
        self._reservations = reservations
        self._longest = settings.max_attempt_seconds
        self.seconds = min(settings.lease_seconds, self._longest) if renewable else self._longest
        self._running: dict[int, tuple[Ticket, float]] = {}

    def claim(self, ticket: Ticket, sessions: scoped_session[Any]) -> Claim:
        claim = self._reservations.claim(ticket, int(self.seconds * 1000), sessions)
        if claim.verdict == "reserved":
            self._running[ticket.owner] = ticket, time.monotonic()
        return claim

    def end(self, ticket: Ticket, *, release: bool) -> None:
        """After a completion the reservation is left to lapse, which saves a statement."""
        self._running.pop(ticket.owner, None)
        if release:
            try:
                self._reservations.release(ticket)
            except Exception as error:
                log.warning("Record %s is free when its lease ends: %r", ticket.id.hex(), error)

    def renew(self) -> None:
        for ticket, started in self._running.copy().values():
            age = time.monotonic() - started
            if not self.seconds / 3 <= age < self._longest:
                continue
            try:
                self._reservations.renew(ticket, int(min(self.seconds, self._longest - age) * 1000))
            except Exception as error:
                log.warning("The lease of record %s was not renewed: %r", ticket.id.hex(), error)
