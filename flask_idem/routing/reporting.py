"""Telling the listeners and the log how a guarded request ended."""

from contextlib import nullcontext
from time import perf_counter

from flask import Flask, Request, has_app_context

from ..errors import UsageError
from ..lifecycle.attempt import Attempt
from ..lifecycle.fate import Fate
from ..signals import Kind, Outcome, announce, has_audience, log
from .routes import describe


class Reporter:
    def __init__(self, app: Flask, request: Request) -> None:
        self._app = app
        self._request = request
        self._started = perf_counter()
        self._mistake: str | None = None
        self.record_id: bytes | None = None
        #: How it ended, once the guard has answered by itself or has let it run without a key.
        self.kind: Kind | None = None
        self.is_due = False

    def note(self, mistake: UsageError) -> None:
        if self._mistake is None:
            self._mistake, self.is_due = str(mistake), True
            # An error handler for Exception would keep Flask from logging it.
            log.error("%s: %s", describe(self._request), mistake)

    def announce(self, policy: str, status: int | None, attempt: Attempt | None) -> None:
        if self.is_due and has_audience():
            outcome = Outcome(
                kind=self._kind(status, attempt),
                route=describe(self._request),
                policy=policy,
                status=status,
                record_id=self.record_id.hex() if self.record_id else None,
                seconds=perf_counter() - self._started,
                mistake=self._mistake,
            )
            with nullcontext() if has_app_context() else self._app.app_context():
                announce(self._app, outcome)
        self.is_due = False

    def _kind(self, status: int | None, attempt: Attempt | None) -> Kind:
        if self._mistake or status is None:
            return "failed"
        if self.kind:
            return self.kind
        if attempt and attempt.fate is Fate.STORED:
            return "completed"
        return "refused" if status < 500 else "failed"
