"""Tells the listeners and the log how a guarded request ended."""

from contextlib import nullcontext
from time import perf_counter

from flask import Flask, Request, has_app_context

from ..errors import UsageError
from ..lifecycle.attempt import Attempt
from ..lifecycle.fate import Fate
from ..signals import Kind, Outcome, announce, are_outcomes_wanted, log
from ..storage.records import Operation
from .routes import describe


class Reporter:
    """Collects how one request ended, and announces it once as an ``Outcome``."""

    #: How the request ended, once the guard has answered by itself or let it run with no key.
    kind: Kind | None = None
    #: Whether there is something to announce.
    is_due = False
    _mistake: str | None = None

    def __init__(self, app: Flask, request: Request) -> None:
        self._app = app
        self._request = request
        self._started = perf_counter()

    def reach_gate(self, *, is_write: bool) -> None:
        self.is_due = is_write

    def note_unguarded(self, *, has_key: bool) -> None:
        self.kind = "ignored" if has_key else "unprotected"

    def note_own_answer(self, kind: Kind) -> None:
        self.kind, self.is_due = kind, True

    def note_mistake(self, mistake: UsageError) -> None:
        if self._mistake is None:
            self._mistake, self.is_due = str(mistake), True
            # An error handler for Exception would keep Flask from logging it.
            log.error("%s: %s", describe(self._request), mistake)

    def announce(
        self, policy: str, status: int | None, operation: Operation | None, attempt: Attempt
    ) -> None:
        if self.is_due and are_outcomes_wanted():
            outcome = Outcome(
                kind=self._kind(status, attempt),
                route=describe(self._request),
                policy=policy,
                status=status,
                record_id=operation.id.hex() if operation else None,
                seconds=perf_counter() - self._started,
                mistake=self._mistake,
            )
            with nullcontext() if has_app_context() else self._app.app_context():
                announce(self._app, outcome)
        self.is_due = False

    def _kind(self, status: int | None, attempt: Attempt) -> Kind:
        if self._mistake or status is None:
            return "failed"
        if self.kind:
            return self.kind
        if attempt.fate is Fate.STORED:
            return "recovered" if attempt.state.is_recovery else "completed"
        return "refused" if status < 500 else "failed"
