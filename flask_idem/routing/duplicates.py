"""Reserves a key, and builds the answer for a request whose key is already in use."""

import time
from collections.abc import Callable
from datetime import timedelta

from flask import Flask, Request, Response, has_request_context
from msgspec.structs import replace
from werkzeug.datastructures import Headers
from werkzeug.exceptions import RequestEntityTooLarge

from ..commits.router import StatementRouter
from ..config.terms import Mode, Terms
from ..errors import IdempotencyError, Reason
from ..lifecycle.runtime import Runtime
from ..policies import FormField, Policy
from ..storage.records import Finding, Operation, StoredResponse
from ..wire import receipts

IN_PROGRESS = Finding("in_progress")

_DETAILS = {
    "in_progress": "A request with this key is still running. Retry shortly.",
    "reused": "This key belongs to a different request. Use a new key for a new operation.",
    "outcome_unknown": (
        "An earlier attempt may or may not have taken effect, and will not be run again."
        " The API's operator has to resolve it."
    ),
    "not_stored": (
        "This key has been used, and its work discarded or its record erased. It may not have taken"
        " effect. Do not send it again."
    ),
    "unavailable": "A newer version of this server has used this key. Retry with the same key.",
}
_WITHHELD = "This request has already run, but its answer cannot be shown. Do not send it again."
_ALREADY_SENT = "This form has been sent and answered before. Nothing was repeated."
_PAGE_REDIRECTS = ("301", "302", "303")
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.01, 0.2
_OUTCOME_WAIT_SECONDS = 0.1

_LookUp = Callable[[], Finding | None]


def reserve(
    runtime: Runtime, router: StatementRouter, terms: Terms, operation: Operation
) -> Finding:
    """Reserve the key, or return what prevents that. Wait for a running attempt if allowed."""
    runtime.start()

    def try_to_reserve() -> Finding:
        return runtime.leases.reserve(operation, router.run_at_gate)

    finding = _look(runtime, terms, try_to_reserve) or IN_PROGRESS
    if finding.verdict == "reused":
        for redirect_id in runtime.store.fingerprints.redirect_ids(operation):
            redirected = replace(operation, id=redirect_id)
            if redirect := router.run_at_gate(runtime.store.reservations.finding(redirected)):
                return redirect
    if finding.verdict != "in_progress" or not terms.wait_seconds:
        return finding
    # If waiting ends a transaction, and with it any SET LOCAL or lock that authentication set up,
    # this request may still replay but must not run.
    may_run = runtime.sessions.in_transaction() is None
    finding = _wait_for_attempt(runtime, terms, try_to_reserve) or IN_PROGRESS
    if finding.verdict == "reserved" and not may_run:
        runtime.leases.release(operation, router.run)
        return IN_PROGRESS
    return finding


def find(
    runtime: Runtime, router: StatementRouter, terms: Terms, operation: Operation
) -> Finding | None:
    """Look the key up without reserving it. Return ``None`` if nothing would stop a request."""

    def look() -> Finding | None:
        return router.run_at_gate(runtime.store.reservations.finding(operation))

    finding = _look(runtime, terms, look)
    is_running = finding and finding.verdict == "in_progress"
    if is_running and terms.wait_seconds and has_request_context():
        return _wait_for_attempt(runtime, terms, look)
    return finding


def _look(runtime: Runtime, terms: Terms, look: _LookUp) -> Finding | None:
    """Look the key up, and poll briefly for an outcome whose response may have been sent."""
    finding = look()
    may_follow = finding and finding.has_just_committed and terms.mode is not Mode.AT_MOST_ONCE
    if may_follow and runtime.store.database.sends_without_waiting:
        return _poll(look, _OUTCOME_WAIT_SECONDS, _FIRST_POLL_SECONDS / 10) or finding
    return finding


def _wait_for_attempt(runtime: Runtime, terms: Terms, look: _LookUp) -> Finding | None:
    if session := runtime.sessions.in_transaction():
        session.rollback()  # Give the connection back to the pool while we wait.
    return _poll(look, terms.wait_seconds, _FIRST_POLL_SECONDS)


def _poll(look: _LookUp, seconds: float, pause: float) -> Finding | None:
    """Poll at growing intervals, until the key is no longer in progress or the time is up."""
    finding: Finding | None = IN_PROGRESS
    deadline = time.monotonic() + seconds
    while (
        finding and finding.verdict == "in_progress" and (left := deadline - time.monotonic()) > 0
    ):
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_POLL_SECONDS)
        finding = look()
    return finding


def prepare_replay(
    runtime: Runtime, policy: Policy, operation: Operation, finding: Finding
) -> StoredResponse:
    """Return the response to replay and apply its session changes, or raise the policy's error."""
    assert finding.verdict != "reserved"
    if finding.verdict != "done":
        raise error_for(policy, finding.verdict)
    stored = stored_response(runtime, operation, finding)
    if _is_sent_again(policy, stored, finding.age_ms):
        location = Headers(stored.headers).get("Location")
        raise policy.error("already_sent", _ALREADY_SENT, location=location)
    return receipts.for_replay(stored, finding.age_ms)


def error_for(policy: Policy, reason: Reason) -> IdempotencyError:
    return policy.error(reason, _DETAILS[reason])


def _is_sent_again(policy: Policy, stored: StoredResponse, age_ms: int) -> bool:
    """Tell whether a form is resent so late that its redirect would look like a second success."""
    if policy.resend_window is None or not stored.status.startswith(_PAGE_REDIRECTS):
        return False
    is_late = timedelta(milliseconds=age_ms) > policy.resend_window
    return is_late and not receipts.was_missed(stored, age_ms)


def withhold(
    policy: Policy, stored: StoredResponse, method: str, refusal: int
) -> IdempotencyError | None:
    """Return an error if a retry that was refused above the gate may not see ``stored``."""
    # Apps answer 404 to hide what a caller may no longer see. Only a DELETE causes its own 404.
    # A 400 may be a validator's "name taken", or as well a bad signature.
    is_form = isinstance(policy.key, FormField)
    if (refusal == 404 and method != "DELETE") or (refusal == 400 and not is_form):
        return policy.error("not_stored", _WITHHELD, first_status=int(stored.status[:3]))
    # A form's view may clear the session, which makes its CSRF token stale. So does a logout.
    if refusal == 400 and not stored.status.startswith(_PAGE_REDIRECTS):
        return policy.error("already_sent", _ALREADY_SENT)
    return None


def stored_response(runtime: Runtime, operation: Operation, finding: Finding) -> StoredResponse:
    """Decrypt and return the stored response of a key whose verdict is "done"."""
    assert finding.record is not None
    stored = runtime.store.payloads.response(finding.record, operation.secret)
    assert stored is not None
    return stored


def render(app: Flask, request: Request, error: IdempotencyError) -> Response:
    """Build the response for one of our errors.

    Only a handler for ``IdempotencyError`` is used, or the app's 413 handler for a body that is too
    large. A framework's general handler is not.
    """
    cause: Exception = error
    handler = _handler(app, request, None, IdempotencyError)
    if handler is None and error.reason == "body_too_large":
        cause, handler = RequestEntityTooLarge(), _handler(app, request, 413, RequestEntityTooLarge)
    answer = app.ensure_sync(handler)(cause) if handler and has_request_context() else error
    if answer is error:
        return app.response_class(error.get_body(), error.code, error.get_headers())
    return app.make_response(answer)


def _handler(
    app: Flask, request: Request, status: int | None, kind: type[Exception]
) -> Callable[..., object] | None:
    for name in (*request.blueprints, None):
        if handler := app.error_handler_spec.get(name, {}).get(status, {}).get(kind):
            return handler
    return None
