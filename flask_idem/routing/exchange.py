"""Takes a guarded request through Flask."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial

from flask import Flask, Request, Response, after_this_request
from sqlalchemy.exc import DBAPIError
from werkzeug.exceptions import HTTPException

from ..config.options import Options
from ..config.terms import Mode, Terms
from ..database.failures import first_line
from ..errors import IdempotencyError, UsageError
from ..lifecycle.attempt import Attempt
from ..lifecycle.context import ATTEMPT, acting_for, current, find_attempt
from ..lifecycle.runtime import current_runtime
from ..policies import FormField, Header
from ..signals import log
from ..storage.fence import Overtaken
from ..storage.records import Finding, Operation
from ..wire.body import Body
from ..wire.forms import SUBMISSION
from ..wire.keys import may_have_key
from ..wire.negotiation import policy_for
from ..wire.responses import Replay
from . import duplicates, shown_again
from .admission import admit, has_caller, key_of
from .capture import Capture
from .placement import Endpoint
from .reporting import Reporter
from .routes import GUARDED_METHODS, Route, describe

#: The exchange's name in ``vars(request)``. It is not in ``g``, which tests share between requests.
EXCHANGE = "idempotency_exchange"
#: A check above the gate may refuse a retry with these, because the first attempt has succeeded.
_REFUSALS_THAT_SUCCESS_CAUSES = frozenset({400, 402, 404, 409, 410, 412, 422})


class TurnedBack(BaseException):
    """Carries the gate's own response past the view's decorators and serialisers.

    It is not an ``Exception``, so that their ``except Exception`` does not catch it.
    """

    def __init__(self, response: Response) -> None:
        self.response = response


class _Stage(IntEnum):
    """Says how far through Flask the request has come."""

    BEFORE_GATE = 0
    PAST_GATE = 1
    RESPONSE_TAKEN = 2
    TORN_DOWN = 3


class Exchange:
    """Takes one request through its gate, and its response to its attempt.

    Our hooks in Flask call, in order:

    1. ``begin``, before any ``before_request`` function.
    2. ``before_decorators``, before the view's decorators.
    3. ``pass_gate``, beneath them, where the key is reserved or the request is turned back.
    4. The attempt's ``leave_view`` when the decorators have returned, or ``answer_exception`` if
       they have raised.
    5. ``_take``, as the last ``after_this_request`` function, where the response is final.
    6. ``after_teardown``. With that, or with the end of a stream, the attempt ends.
    """

    capture: Capture | None = None
    _stage = _Stage.BEFORE_GATE
    _operation: Operation | None = None
    _replay: Replay | None = None
    _status: int | None = None
    #: Whether the client gets an error in the end, whatever the view answered.
    _went_wrong = False

    def __init__(self, app: Flask, request: Request, route: Route, *, is_served: bool) -> None:
        """Create the attempt. ``is_served`` says that a server will read and close the response."""
        self._request = request
        self._runtime = current_runtime()
        self.follow(route)
        self.is_served = is_served
        self._app = app
        self._reporter = Reporter(app, request)
        self._earlier = current.get()
        self.attempt = Attempt(self._runtime, find_attempt())

    def follow(self, route: Route) -> None:
        """Guard the request as ``route`` says, with the variant of its policy that suits it."""
        if route.terms.policy.for_forms:
            route = replace(route, terms=self._negotiated(route.terms))
        self.route = route

    def _negotiated(self, terms: Terms) -> Terms:
        policy = policy_for(self._request, terms.policy)
        return Terms(terms.options | {"policy": policy}, self._runtime.settings)

    def _may_be_keyed(self) -> bool:
        request, terms = self._request, self.route.terms
        is_write = request.method in GUARDED_METHODS
        return is_write and terms.stores and may_have_key(request, terms.policy)

    # On the way in

    def begin(self) -> None:
        """Make the attempt current. If there may be a key, keep the body and start the watch."""
        after_this_request(self._queue_take)
        vars(self._request)[ATTEMPT] = self.attempt
        current.set(self.attempt)
        if self._may_be_keyed():
            # Before the app's own hooks, since reading request.form would use the body up.
            Body.of(self._request, self.route.terms.policy, self._runtime.settings.max_json_bytes)
            if not (self.attempt.outer and self.attempt.is_inside_held_commits()):
                self.attempt.open_watch()  # Otherwise the gate refuses, if there is a key.

    def before_decorators(self) -> None:
        """Pass a gate that is outside the view, or watch the decorators above one for writes."""
        route, terms = self.route, self.route.terms
        if self.attempt.has_started:
            self.attempt.enter_view()  # An error handler is dispatching the request again.
        elif route.gate is None:
            if not route.decorations:
                self.pass_gate()
        elif self.attempt.watch.is_open and not terms.options.get("repeat_decorators"):
            # Read a key from the body only if a decorator writes, so authentication comes first.
            find_key = partial(key_of, self._request, terms, self._runtime.settings)
            is_keyed = terms.required or isinstance(terms.policy.key, Header)
            where = self._app, str(self._request.endpoint), self._request.method
            self.attempt.writes.enter_decorators(
                lambda: is_keyed or find_key() is not None,
                lambda: Endpoint(*where).running_decorators(),
            )

    def pass_gate(self) -> None:
        """Start the attempt, or raise ``TurnedBack`` with the answer to give in its place."""
        self._stage = max(self._stage, _Stage.PAST_GATE)
        is_write = self._request.method in GUARDED_METHODS
        self._reporter.reach_gate(is_write=is_write)
        try:
            reserved = self._reserve() if is_write else None
        except IdempotencyError as error:
            raise TurnedBack(self._render(error)) from None
        if reserved:
            self.capture = Capture(self.attempt, self._runtime.settings.max_response_bytes)
            after_this_request(self._resume_view)
        else:
            self._reporter.note_unguarded(has_key=is_write and self._has_ignored_key())
        self.attempt.start(self.route.terms, reserved)
        if reserved and shown_again.keeps_key(self.route.terms.policy):
            shown_again.offer_key(self._request, self.attempt)

    def _has_ignored_key(self) -> bool:
        request, terms = self._request, self.route.terms
        if terms.stores or not may_have_key(request, terms.policy):
            return False
        return not terms.reads_key or key_of(request, terms, self._runtime.settings) is not None

    def _reserve(self) -> tuple[Operation, Finding] | None:
        runtime, terms, attempt = self._runtime, self.route.terms, self.attempt
        if self.route.fault and (terms.required or key_of(self._request, terms, runtime.settings)):
            raise UsageError(self.route.fault)
        self._operation = operation = admit(self._request, terms, runtime.settings)
        if operation is None:
            return None
        if not attempt.watch.is_open:
            attempt.open_watch()
        if self.route.gate:
            attempt.watch.check_decorators()
        reserve = partial(duplicates.reserve, runtime, attempt.router, terms)
        operation, finding = self._find_try(operation, reserve)
        if finding.verdict != "reserved":
            raise TurnedBack(self._answer_duplicate(operation, finding))
        return operation, finding

    def _find_try(
        self, operation: Operation, look_up: Callable[[Operation], shown_again.Found]
    ) -> tuple[Operation, shown_again.Found]:
        policy = self.route.terms.policy
        found = shown_again.find_try(self._request, self._runtime, policy, operation, look_up)
        self._operation = found[0]
        return found

    def merge_inner_options(self, options: Options) -> None:
        """Add the ``secrets`` of an inner ``@idempotent``. Raise if its other options differ."""
        terms = self.route.terms
        inner = self._negotiated(Terms(terms.options | options, self._runtime.settings))
        if self._operation and not terms.agree_with(inner):
            raise UsageError(
                f"An inner @idempotent sets {', '.join(options)}, but this request is already"
                " guarded with other options. Give the outer guard the same ones."
            )
        self.attempt.results.add_secrets(options.get("secrets", ()))

    # Out of the view

    def answer_exception(self, error: BaseException) -> Response:
        """Return our answer to an exception, or raise it for the app's error handling."""
        self.attempt.leave_view()
        if isinstance(error, TurnedBack):
            return error.response
        if isinstance(error, Overtaken):
            return self.answer_overtaken()
        attempt = self.attempt
        is_transient = self._runtime.store.database.is_transient(error)
        if attempt.state.is_recovery and isinstance(error, Exception):
            return self._answer_unrecovered(error, is_transient=is_transient)
        if attempt.has_started:
            if isinstance(error, HTTPException) and (error.code or 0) < 500:
                attempt.undo_for(error.code or 0)  # It is None if abort() was given a response.
            elif is_transient or not self._error_handler_decides(error):
                attempt.note_exception()
            attempt.note_error(error)
            self._undo_session_with_the_writes()
        if isinstance(error, UsageError):
            self._reporter.note_mistake(error)
        elif isinstance(error, IdempotencyError):
            return self._render(error)
        elif is_transient and self._may_invite_a_retry():
            return self._answer_unavailable(error)
        raise error

    def _may_invite_a_retry(self) -> bool:
        """Tell whether a retry would be safe, which needs a key and no committed write."""
        attempt = self.attempt
        return attempt.has_left_no_write() if attempt.has_started else self._may_be_keyed()

    def _error_handler_decides(self, error: BaseException) -> bool:
        """Tell whether an error handler's answer to ``error`` may stand as the view's."""
        is_apps_own = not isinstance(error, HTTPException | UsageError)
        is_at_most_once = self.route.terms.mode is Mode.AT_MOST_ONCE
        return isinstance(error, Exception) and is_apps_own and not is_at_most_once

    def fail(self) -> None:
        """Note that an exception has found no handler, so the client will get an error."""
        self._went_wrong = True
        self.attempt.note_exception()
        self._undo_session_with_the_writes()

    def _undo_session_with_the_writes(self) -> bool:
        """Restore ``flask.session`` if the view's writes are undone. Return whether it just was."""
        is_undone = self.attempt.state.is_undone
        return is_undone and self.capture is not None and self.capture.undo_session()

    # The response

    def _queue_take(self, response: Response) -> Response:
        after_this_request(self._take)  # Added now, it runs after those that the view has added.
        return response

    def _resume_view(self, response: Response) -> Response:
        """Count the ``after_this_request`` functions that follow this one as the view's."""
        if self._stage < _Stage.RESPONSE_TAKEN:
            self.attempt.enter_view()
        return response

    def _take(self, response: Response) -> Response:
        """Give the final response to the attempt, and return the response to send."""
        if self._stage >= _Stage.RESPONSE_TAKEN:
            return response  # A hook has raised, and Flask is running them all again.
        has_reached_gate, self._stage = self._stage is _Stage.PAST_GATE, _Stage.RESPONSE_TAKEN
        try:
            response = self._settle(response, has_reached_gate=has_reached_gate)
        except BaseException as error:
            response.close()
            self.fail()
            response = self.answer_exception(error)
        if self._undo_session_with_the_writes():
            del response.headers["Set-Cookie"]
        self._status = response.status_code
        if headers := self.retry_headers(self._status, response.headers):
            response.headers.extend(headers)
        if not (self.capture and self.capture.is_streaming):
            self._announce()
        return response

    def _settle(self, response: Response, *, has_reached_gate: bool) -> Response:
        if self._replay:
            return self._replay.refreshed(response)
        if not self.attempt.has_started:
            if not has_reached_gate and response.status_code in _REFUSALS_THAT_SUCCESS_CAUSES:
                return self._answer_if_duplicate(response.status_code) or response
        elif self.capture and self._reporter.kind is None:
            on_stream_end = self._after_stream if self.is_served else None
            self.capture.take(response, on_stream_end=on_stream_end)
        else:
            self.attempt.finish(response.status_code, None)
        return response

    def retry_headers(
        self, status: int, headers: Iterable[tuple[str, str]]
    ) -> list[tuple[str, str]]:
        """Return what a response lacks to tell its client that a retry with the key is of use."""
        if status < 500 or self._reporter.kind or not self.attempt.invites_a_retry:
            return []
        sent, wanted = {name.lower() for name, _ in headers}, {"Retry-After": "1"}
        if name := self.route.terms.policy.error_format.retry_header:
            wanted[name] = "true"
        return [(name, value) for name, value in wanted.items() if name.lower() not in sent]

    def after_teardown(self, status: int | None) -> None:
        """End the attempt, unless it awaits a stream. ``status`` is ``None`` if the app raised."""
        self._went_wrong |= status is None or status >= 400
        self._stage = _Stage.TORN_DOWN
        try:
            if not (self.capture and self.capture.is_streaming):
                self._end()
        finally:
            current.set(self._earlier)

    def _after_stream(self) -> None:
        if self._stage is _Stage.TORN_DOWN:
            with acting_for(self.attempt):
                self._end()

    def _end(self) -> None:
        try:
            self.attempt.end(self._app, went_wrong=self._went_wrong)
        finally:
            state = vars(self._request)
            state.pop(EXCHANGE, None)
            state.pop(ATTEMPT, None)
            state.pop(SUBMISSION, None)
            if self._reporter.is_due:
                self._announce()

    def _announce(self) -> None:
        policy = self.route.terms.policy.name
        self._reporter.announce(policy, self._status, self._operation, self.attempt)

    # Our own answers

    def answer_overtaken(self) -> Response:
        """Undo an attempt that another has overtaken, and answer its request as a duplicate."""
        attempt, operation = self.attempt, self._operation
        if not self.attempt.has_started or operation is None:
            raise Overtaken  # It is an outer request's attempt that was overtaken.
        attempt.abandon()
        self._undo_session_with_the_writes()
        finding = Finding("outcome_unknown") if attempt.steps.has_diverged else None
        with suppress(DBAPIError):
            finding = finding or self._find(operation)
        return self._answer_duplicate(operation, finding or duplicates.IN_PROGRESS)

    def _answer_if_duplicate(self, status: int) -> Response | None:
        """Answer a request that was refused above the gate as a duplicate, if it is one."""
        if not self._may_be_keyed() or self._reporter.kind:
            return None
        request, terms = self._request, self.route.terms
        try:
            if has_caller(request, terms):
                self._operation = admit(request, terms, self._runtime.settings)
        except Exception:
            return None  # ``scope`` may need what a decorator further in would have set.
        if self._operation is None:
            return None
        operation, finding = self._find_try(self._operation, self._find)
        is_invalid = status == 400 and not isinstance(terms.policy.key, FormField)
        if finding is None or (is_invalid and finding.verdict != "done"):
            return None
        if finding.verdict == "done":
            stored = duplicates.stored_response(self._runtime, operation, finding)
            if error := duplicates.withhold(terms.policy, stored, request.method, status):
                return self._render(error)
        return self._answer_duplicate(operation, finding)

    def _find(self, operation: Operation) -> Finding | None:
        router = self.attempt.router
        return duplicates.find(self._runtime, router, self.route.terms, operation)

    def _answer_duplicate(self, operation: Operation, finding: Finding) -> Response:
        policy = self.route.terms.policy
        try:
            stored = duplicates.prepare_replay(self._runtime, policy, operation, finding)
            self._replay = Replay(self._app, stored, policy)
        except IdempotencyError as error:
            return self._render(error)
        self._reporter.note_own_answer("replayed")
        return self._replay.response

    def _answer_unrecovered(self, error: Exception, *, is_transient: bool) -> Response:
        """Leave the case open. An app's error handler could make the failure look final."""
        self.attempt.leave_case()
        if is_transient:
            return self._answer_unavailable(error)
        if not (isinstance(error, IdempotencyError) and error.reason == "outcome_unknown"):
            route = describe(self._request)
            log.error("%s: recover failed, so the case stays.", route, exc_info=error)
        return self._render(duplicates.error_for(self.route.terms.policy, "outcome_unknown"))

    def _answer_unavailable(self, cause: BaseException) -> Response:
        log.warning(
            "%s: the database is unavailable: %r", describe(self._request), first_line(cause)
        )
        # Left to teardown, the rollback of a dead connection would raise over our answer.
        with suppress(DBAPIError):
            self._runtime.sessions.current().rollback()
        detail = "The database is unavailable. Retry with the same key."
        return self._render(self.route.terms.policy.error("unavailable", detail))

    def _render(self, error: IdempotencyError) -> Response:
        # An error that the view has raised, as from ``idem.once``, may stand as its answer.
        if not self.attempt.has_started or error.retryable or self.attempt.state.is_undone:
            self._reporter.note_own_answer(error.reason)
        return duplicates.render(self._app, self._request, error)
