"""Telling the caller, the listeners and the log how a guarded request ended."""

from contextlib import suppress
from time import perf_counter
from typing import NoReturn

from flask import Flask, Request
from sqlalchemy.exc import DBAPIError
from werkzeug.exceptions import HTTPException

from .errors import IdempotencyError, UsageError
from .options import Route
from .routes import describe
from .runtime import runtime_of
from .signals import Kind, Outcome, announce, has_audience, log

#: In the WSGI environment once a view has begun to run with no key.
UNPROTECTED = "flask_idem.unprotected"


class Reporter:
    def __init__(self, app: Flask, request: Request, route: Route) -> None:
        self._app = app
        self._request = request
        self._policy = route.policy
        self._started = perf_counter()
        self.record_id: bytes | None = None

    def calls_for_retry(self, error: Exception) -> bool:
        # With no key a retry could repeat a write, so we must not invite one.
        is_protected = UNPROTECTED not in self._request.environ
        return is_protected and runtime_of(self._app).database.is_transient(error)

    def fail(self, error: Exception) -> NoReturn:
        """Announce ``error`` and raise it, or the policy's 503 if a retry may get past it."""
        if self.calls_for_retry(error):
            error = self._unavailable(error)
        if isinstance(error, IdempotencyError):
            self.announce(error.reason, error.code)
        elif isinstance(error, HTTPException):
            self.announce("refused" if (error.code or 0) < 500 else "failed", error.code)
        elif isinstance(error, UsageError):
            # An error handler for Exception would keep Flask from logging it.
            log.error("%s: %s", describe(self._request), error)
            self.announce("failed", None, str(error))
        else:
            self.announce("failed", None)
        raise error

    def _unavailable(self, cause: Exception) -> IdempotencyError:
        # Only the driver's first line: SQLAlchemy's text would add the statement's parameters.
        line = str(getattr(cause, "orig", cause)).partition("\n")[0]
        log.warning("%s: the database is unavailable: %r", describe(self._request), line)
        # Left to teardown, the rollback of a dead connection would raise over our answer.
        with suppress(DBAPIError):
            runtime_of(self._app).db.session.rollback()
        detail = "The database is unavailable. Retry with the same key."
        error = self._policy.error("unavailable", detail)
        error.__cause__ = cause
        return error

    def announce(self, kind: Kind, status: int | None, mistake: str | None = None) -> None:
        if has_audience():
            outcome = Outcome(
                kind=kind,
                route=describe(self._request),
                policy=self._policy.name,
                status=status,
                record_id=self.record_id.hex() if self.record_id else None,
                seconds=perf_counter() - self._started,
                mistake=mistake,
            )
            announce(self._app, outcome)
