"""The life of a guarded request: admit, reserve, run, then complete or free."""

import os
from collections.abc import Callable
from contextlib import suppress
from secrets import randbits
from time import monotonic, perf_counter, sleep
from typing import Any, NoReturn

from flask import Flask, Request, Response
from sqlalchemy.exc import DBAPIError
from werkzeug.exceptions import HTTPException

from . import identity
from .attempts import BaseAttempt
from .errors import IdempotencyError, UsageError
from .keyed_attempt import KeyedAttempt
from .options import Route
from .records import Claim, StoredResponse, Ticket
from .routes import describe
from .runtime import runtime_of
from .signals import Kind, Outcome, announce, has_audience, log
from .storage.escapes import deliberate_writes
from .storage.records import Superseded
from .storage.transaction import in_transaction
from .wire.body import Body
from .wire.fingerprint import fingerprint
from .wire.keys import read_key
from .wire.responses import closed_unless_sent, replay

_DUPLICATE_DETAILS = {
    "in_progress": "A request with this key is still running. Retry shortly.",
    "reused": "This key belongs to a different request. Use a new key for a new operation.",
    "outcome_unknown": (
        "An earlier attempt may or may not have taken effect, and will not be run again."
        " The API's operator has to resolve it."
    ),
}
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.01, 0.2


class Lifecycle:
    def __init__(self, app: Flask, request: Request, route: Route) -> None:
        self._app = app
        self._request = request
        self._route = route
        self._runtime = runtime_of(app)
        self._ticket: Ticket | None = None
        self._started = perf_counter()

    def guard(self, view: Callable[[], Any]) -> Response:
        try:
            kind, response = self._answer(view)
        except Exception as error:
            self.fail(error)
        self._announce(kind, response.status_code)
        return response

    def _answer(self, view: Callable[[], Any]) -> tuple[Kind, Response]:
        ticket = self._ticket = self._admit()
        if ticket is None:
            return "unprotected", self.run_without_key(view)
        claim = self._reserve(ticket)
        if claim.verdict == "reserved":
            try:
                return self._run(view, ticket, claim)
            except Superseded:
                claim = self._runtime.reservations.outcome(ticket)
        return "replayed", self._answer_duplicate(claim)

    def _run(self, view: Callable[[], Any], ticket: Ticket, claim: Claim) -> tuple[Kind, Response]:
        attempt = None
        try:
            attempt = KeyedAttempt(self._runtime, self._request, self._route, ticket, claim.record)
            # Leaving the transaction undoes whatever _settle has not really committed.
            with attempt.transaction, attempt.running():
                attempt.begin()
                response = self._call(view, attempt)
                with closed_unless_sent(response):
                    return self._settle(attempt, response), response
        finally:
            self._runtime.leases.end(ticket, release=not (attempt and attempt.completed))
            if attempt:
                attempt.callbacks.run(self._runtime.db.session)

    def _settle(self, attempt: KeyedAttempt, response: Response) -> Kind:
        status = response.status_code
        if status >= 500:
            return "failed"
        attempt.transaction.commits.raise_if_doomed()
        if status < 400:
            attempt.require_commit()
        if (
            status < 300
            or (status < 400 and attempt.may_have_acted())
            or status in self._route.policy.stored_refusals
        ):
            attempt.complete(response)
            return "completed"
        attempt.refuse(status)
        return "refused"

    def _call(self, view: Callable[[], Any], attempt: KeyedAttempt) -> Response:
        try:
            result = view()
        except Exception as error:
            if self._runtime.database.is_transient(error):
                raise
            attempt.transaction.commits.raise_if_doomed()
            if not self._status_matters(attempt, error):
                raise
            with deliberate_writes():
                result = self._app.handle_user_exception(error)
        return self._app.make_response(result)

    def _status_matters(self, attempt: KeyedAttempt, error: Exception) -> bool:
        """If not, the app's error handler runs as usual, after the attempt and outside it."""
        if isinstance(error, HTTPException):
            if (error.code or 0) not in range(400, 500):
                return (error.code or 0) < 400
        elif not self._route.atomic or isinstance(error, UsageError):
            return False
        route = self._route
        return (
            attempt.transaction.commits.is_holding
            or bool(route.policy.stored_refusals)
            or route.commit
            or not route.atomic
        )

    def _admit(self) -> Ticket | None:
        """Check the caller, the key and the body. ``None`` means that there is no key to keep."""
        request, route, policy = self._request, self._route, self._route.policy
        # Under the hooks, scope may be all that authenticates, so it runs with no key too.
        caller = self._caller() if route.required or not route.decorations else None
        if not route.reads_key:
            return None
        body = Body.of(request, policy, self._runtime.settings.max_json_bytes)
        key = read_key(request, body, policy)
        if key is None and route.required:
            raise policy.error("missing", f"Send a key in {policy.key}: {policy.key_format}.")
        if key is None or not route.stores:
            return None
        caller = caller or self._caller()
        record_id = identity.request_id(caller, policy.key.source, key)
        return Ticket(record_id, fingerprint(request, body), randbits(63), caller, key)

    def _caller(self) -> tuple[str, ...]:
        scope = self._route.scope()
        parts = scope if isinstance(scope, tuple) else (scope,)
        if not parts or None in parts or "" in parts:
            raise self._route.policy.error("unauthenticated", "Authenticate, then try again.")
        return identity.as_parts(scope, "What scope returns")

    def _reserve(self, ticket: Ticket) -> Claim:
        self._runtime.start()
        leases, sessions = self._runtime.leases, self._runtime.db.session
        claim = leases.claim(ticket, sessions)
        if claim.verdict != "in_progress" or not self._route.wait_seconds:
            return claim
        # A sleeper holds no connection. If that ends a transaction, and with it any SET LOCAL
        # or lock that authentication set up, this request may still replay but must not run.
        may_run = not in_transaction(sessions)
        sessions.rollback()
        deadline, pause = monotonic() + self._route.wait_seconds, _FIRST_POLL_SECONDS
        while claim.verdict == "in_progress" and (left := deadline - monotonic()) > 0:
            sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)
            claim = leases.claim(ticket, sessions)
        if claim.verdict == "reserved" and not may_run:
            leases.end(ticket, release=True)
            return Claim("in_progress")
        return claim

    def _answer_duplicate(self, claim: Claim) -> Response:
        if claim.verdict == "done" or claim.verdict == "reserved":
            assert claim.record is not None
            record = claim.record
            stored = self._runtime.payloads.unpack(record.id, record.payload, StoredResponse)
            return replay(self._app, stored, self._route.policy)
        raise self._route.policy.error(claim.verdict, _DUPLICATE_DETAILS[claim.verdict])

    def run_without_key(self, view: Callable[[], Any]) -> Response:
        sessions = self._runtime.db.session
        attempt = BaseAttempt(self._runtime, self._request, self._route, os.urandom(16))
        succeeded = False
        try:
            with attempt.running():
                response = self._app.make_response(view())
                if response.status_code < 400 and self._route.commit:
                    sessions.commit()
            succeeded = response.status_code < 400
            return response
        finally:
            if succeeded or attempt.callbacks.has_seen_commit:
                attempt.callbacks.confirm(due := attempt.callbacks.take())
                if due and not succeeded:
                    sessions.rollback()  # Or a callback's commit would save what was half done.
                attempt.callbacks.run(sessions)

    def fail(self, error: Exception) -> NoReturn:
        """Announce ``error`` and raise it, or the policy's 503 if a retry may get past it."""
        if self._runtime.database.is_transient(error):
            # Only the driver's first line: SQLAlchemy's text would add the statement's parameters.
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            log.warning("%s: the database is unavailable: %r", describe(self._request), cause)
            # Left to teardown, the rollback of a dead connection would raise over our answer.
            with suppress(DBAPIError):
                self._runtime.db.session.rollback()
            detail = "The database is unavailable. Retry with the same key."
            unavailable = self._route.policy.error("unavailable", detail)
            unavailable.__cause__, error = error, unavailable
        if isinstance(error, IdempotencyError):
            self._announce(error.reason, error.code)
        elif isinstance(error, HTTPException):
            self._announce("refused" if (error.code or 0) < 500 else "failed", error.code)
        elif isinstance(error, UsageError):
            # An error handler for Exception would keep Flask from logging it.
            log.error("%s: %s", describe(self._request), error)
            self._announce("failed", None, str(error))
        else:
            self._announce("failed", None)
        raise error

    def _announce(self, kind: Kind, status: int | None, mistake: str | None = None) -> None:
        if has_audience():
            outcome = Outcome(
                kind=kind,
                route=describe(self._request),
                policy=self._route.policy.name,
                status=status,
                record_id=self._ticket.id.hex() if self._ticket else None,
                seconds=perf_counter() - self._started,
                mistake=mistake,
            )
            announce(self._app, outcome)
