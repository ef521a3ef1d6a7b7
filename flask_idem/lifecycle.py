"""The life of a guarded request: admit, reserve, run, then complete or free."""

import os
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any

from flask import Flask, Request, Response
from werkzeug.exceptions import HTTPException

from .admission import admit
from .attempts import BaseAttempt
from .errors import UsageError
from .keyed_attempt import KeyedAttempt
from .options import Route
from .records import Claim, StoredResponse, Ticket
from .reporting import UNPROTECTED, Reporter
from .runtime import runtime_of
from .signals import Kind
from .storage.escapes import deliberate_writes
from .storage.records import Superseded
from .storage.transaction import in_transaction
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

    def guard(self, view: Callable[[], Any]) -> Response:
        reporter = Reporter(self._app, self._request, self._route)
        try:
            ticket = admit(self._request, self._route, self._runtime.settings)
            reporter.record_id = ticket.id if ticket else None
            kind, response = self._answer(view, ticket)
        except Exception as error:
            reporter.fail(error)
        reporter.announce(kind, response.status_code)
        return response

    def _answer(self, view: Callable[[], Any], ticket: Ticket | None) -> tuple[Kind, Response]:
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
            status = error.code or 0  # None if abort() was given a response.
            if not 400 <= status < 500:
                return status < 400
        elif not self._route.atomic or isinstance(error, UsageError):
            return False
        route = self._route
        return (
            attempt.transaction.commits.is_holding
            or bool(route.policy.stored_refusals)
            or route.commit
            or not route.atomic
        )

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
        assert claim.verdict != "reserved"
        if claim.verdict != "done":
            raise self._route.policy.error(claim.verdict, _DUPLICATE_DETAILS[claim.verdict])
        record = claim.record
        assert record is not None
        stored = self._runtime.payloads.unpack(record.id, record.payload, StoredResponse)
        return replay(self._app, stored, self._route.policy)

    def run_without_key(self, view: Callable[[], Any]) -> Response:
        sessions = self._runtime.db.session
        attempt = BaseAttempt(self._runtime, self._request, self._route, os.urandom(16))
        self._request.environ[UNPROTECTED] = True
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
