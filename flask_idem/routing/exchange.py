"""A guarded request's way through Flask."""

from contextlib import suppress
from functools import partial

from flask import Flask, Request, Response, after_this_request
from sqlalchemy.exc import DBAPIError
from werkzeug.exceptions import HTTPException

from ..commits.authors import Writer
from ..commits.watch import current_watch
from ..config.options import Options
from ..config.terms import Mode, Terms
from ..errors import IdempotencyError, UsageError
from ..lifecycle.attempt import Attempt
from ..lifecycle.runtime import runtime_of
from ..lifecycle.surroundings import Surroundings
from ..policies import Header
from ..signals import log
from ..storage.failures import first_line
from ..storage.fence import Overtaken
from ..storage.records import Finding, Operation
from ..wire.body import Body
from ..wire.keys import may_have_key
from ..wire.responses import Replay
from . import duplicates
from .admission import admit, has_caller, key_of
from .capture import Capture
from .reporting import Reporter
from .routes import GUARDED_METHODS, Route, describe

#: In the request's own ``vars``. ``g`` would not do, since tests share it between requests.
EXCHANGE = "idempotency_exchange"
#: What a check above the gate answers when the first attempt has used up what it looks for.
_REFUSALS_THAT_SUCCESS_CAUSES = frozenset({402, 404, 409, 410, 412, 422})


class TurnedBack(BaseException):
    """Carries the gate's own answer out, past the view's decorators and serialisers."""

    def __init__(self, response: Response) -> None:
        self.response = response


class Exchange:
    """Takes one request through its gate, and its response to its attempt.

    In order:

    1. ``begin``, before any ``before_request`` function.
    2. ``approach``, before the view's decorators.
    3. ``pass_gate``, beneath them, where the key is reserved or the request is turned back.
    4. ``leave_view`` when the decorators have returned, or ``recover`` if they have raised.
    5. ``_take``, as the last ``after_this_request`` function, where the response is final.
    6. ``hand_over``, after the teardown. With that, or with the end of a stream, the attempt ends.
    """

    def __init__(self, app: Flask, request: Request, route: Route, *, is_served: bool) -> None:
        """``is_served`` says that a server will pull on the response, and close it."""
        self.route = route
        self.attempt: Attempt | None = None
        self.capture: Capture | None = None
        self._app = app
        self._request = request
        self.is_served = is_served
        self._runtime = runtime_of(app)
        self._watch = self._runtime.new_watch()
        self._reporter = Reporter(app, request)
        self._outer = Surroundings.now()
        self._operation: Operation | None = None
        self._replay: Replay | None = None
        self._status: int | None = None
        self._has_reached_gate = self._is_taken = self._is_handed_over = self._went_wrong = False

    @property
    def _terms(self) -> Terms:
        return self.route.terms

    @property
    def _may_be_keyed(self) -> bool:
        request, terms = self._request, self._terms
        is_write = request.method in GUARDED_METHODS
        return is_write and terms.stores and may_have_key(request, terms.policy)

    # On the way in

    def begin(self) -> None:
        after_this_request(self._queue_take)
        if self._may_be_keyed:
            # Before the app's own hooks, since reading request.form would use the body up.
            Body.of(self._request, self._terms.policy, self._runtime.settings.max_json_bytes)
            self._start_watch()

    def _start_watch(self) -> None:
        if not self._watch.is_open:
            current_watch.set(self._watch)
            self._runtime.store.database.look_around()
            self._watch.start(self._runtime.enclosing())

    def approach(self) -> None:
        route, terms = self.route, self._terms
        if route.gate is None:
            if not route.decorations:
                self.pass_gate()
        elif self._watch.is_open and not terms.options.get("repeat_decorators"):
            # A key in the body is sought only if a decorator writes, since one may authenticate.
            find_key = partial(key_of, self._request, terms, self._runtime.settings)
            is_keyed = terms.required or isinstance(terms.policy.key, Header)
            self._watch.is_keyed = lambda: is_keyed or find_key() is not None
            self._watch.hand_over(Writer.DECORATOR)

    def pass_gate(self) -> None:
        runtime, terms, watch = self._runtime, self._terms, self._watch
        self._has_reached_gate = True
        self._reporter.is_due = is_write = self._request.method in GUARDED_METHODS
        try:
            reserved = self._reserve() if is_write else None
        except IdempotencyError as error:
            raise TurnedBack(self._render(error)) from None
        self.attempt = attempt = Attempt(runtime, terms, watch, reserved)
        attempt.make_current()
        if reserved:
            self.capture = Capture(attempt, runtime.settings.max_response_bytes)
            after_this_request(self._resume_view)
        else:
            self._reporter.kind = "unprotected"
        attempt.begin()

    def _reserve(self) -> tuple[Operation, Finding] | None:
        runtime, terms, watch = self._runtime, self._terms, self._watch
        if self.route.fault and (terms.required or key_of(self._request, terms, runtime.settings)):
            raise UsageError(self.route.fault)
        if (operation := self._admit()) is None:
            watch.hand_over(Writer.APP)
            return None
        self._start_watch()
        watch.check_decorators()
        if (outer := self._outer.watch) and outer.hold and outer.owns(runtime.sessions.current()):
            raise UsageError("A keyed request cannot run inside one whose commits are held.")
        finding = duplicates.reserve(runtime, watch, terms, operation)
        if finding.verdict != "reserved":
            raise TurnedBack(self._answer_duplicate(operation, finding))
        return operation, finding

    def _admit(self) -> Operation | None:
        if operation := admit(self._request, self._terms, self._runtime.settings):
            self._operation, self._reporter.record_id = operation, operation.id
        return operation

    def absorb(self, attempt: Attempt, options: Options) -> None:
        """Take on an inner ``@idempotent``. It is too late for any option but ``secrets``."""
        inner = Terms(self._terms.options | options, self._runtime.settings)
        if self._operation and not self._terms.agree_with(inner):
            raise UsageError(
                f"An inner @idempotent sets {', '.join(options)}, but this request is already"
                " guarded with other options. Give the outer guard the same ones."
            )
        attempt.results.secrets |= frozenset(options.get("secrets", ()))

    # Out of the view

    def leave_view(self) -> None:
        self._watch.hand_over(Writer.APP)

    def recover(self, error: BaseException) -> Response:
        """Return our answer to an exception, or raise it for the app's error handling."""
        self.leave_view()
        if isinstance(error, TurnedBack):
            return error.response
        if isinstance(error, Overtaken):
            return self.answer_overtaken()
        is_transient = self._runtime.store.database.is_transient(error)
        if attempt := self.attempt:
            if isinstance(error, HTTPException) and (error.code or 0) < 500:
                attempt.expect(error.code or 0)  # It is None if abort() was given a response.
            elif is_transient or not self._is_for_its_handler_to_judge(error):
                attempt.fail()
            self._undo_session_with_the_writes()
        if isinstance(error, UsageError):
            self._reporter.note(error)
        elif isinstance(error, IdempotencyError):
            return self._render(error)
        # With no key, or with a write that stands, a retry must not be invited.
        elif is_transient and (attempt.may_be_retried() if attempt else self._may_be_keyed):
            return self._answer_unavailable(error)
        raise error

    def _is_for_its_handler_to_judge(self, error: BaseException) -> bool:
        is_apps_own = not isinstance(error, HTTPException | UsageError)
        return (
            isinstance(error, Exception)
            and is_apps_own
            and self._terms.mode is not Mode.AT_MOST_ONCE
        )

    def fail(self) -> None:
        """An exception has found no handler."""
        self._went_wrong = True
        if self.attempt:
            self.attempt.fail()
            self._undo_session_with_the_writes()

    def _undo_session_with_the_writes(self) -> bool:
        is_undone = self.attempt is not None and self.attempt.is_undone
        return is_undone and self.capture is not None and self.capture.undo_session()

    # The response

    def _queue_take(self, response: Response) -> Response:
        after_this_request(self._take)  # Only now is there an end of the queue to join.
        return response

    def _resume_view(self, response: Response) -> Response:
        """The ``after_this_request`` functions that follow this one are the view's."""
        if self.attempt and not self._is_taken:
            self.attempt.enter_view()
        return response

    def _take(self, response: Response) -> Response:
        if self._is_taken:
            return response  # A hook has raised, and Flask is running them all again.
        self._is_taken = True
        try:
            response = self._settle(response)
        except BaseException as error:
            response.close()
            self.fail()
            response = self.recover(error)
        if self._undo_session_with_the_writes():
            del response.headers["Set-Cookie"]
        self._status = response.status_code
        if not (self.capture and self.capture.is_streaming):
            self._announce()
        return response

    def _settle(self, response: Response) -> Response:
        if self._replay:
            return self._replay.refreshed(response)
        if self.capture and self._reporter.kind is None:
            self.capture.take(
                response, on_stream_end=self._after_stream if self.is_served else None
            )
        elif self.attempt:
            self.attempt.finish(response.status_code, None)
        elif not self._has_reached_gate and response.status_code in _REFUSALS_THAT_SUCCESS_CAUSES:
            return self._answer_if_duplicate() or response
        return response

    def hand_over(self, status: int | None) -> None:
        """The app has done with the request, and answered it with ``status`` in the end."""
        self._went_wrong |= status is None or status >= 400
        self._is_handed_over = True
        if self.capture and self.capture.is_streaming:
            self._outer.restore()
        else:
            self._end()

    def _after_stream(self) -> None:
        if self._is_handed_over:
            self._outer = Surroundings.now()
            self._end()

    def _end(self) -> None:
        try:
            if self.attempt:
                self.attempt.end(self._app, went_wrong=self._went_wrong)
        finally:
            self._watch.close()
            self._outer.restore()
            vars(self._request).pop(EXCHANGE, None)
            self._announce()

    def _announce(self) -> None:
        self._reporter.announce(self._terms.policy.name, self._status, self.attempt)

    # Our own answers

    def answer_overtaken(self) -> Response:
        """As a duplicate would be answered, which is what this attempt has turned out to be."""
        if self.attempt is None or self._operation is None:
            raise Overtaken  # It is the attempt of an outer request.
        self.attempt.abandon()
        self._undo_session_with_the_writes()
        finding = Finding("outcome_unknown") if self.attempt.steps.has_diverged else None
        with suppress(DBAPIError):
            finding = finding or duplicates.find(
                self._runtime, self._watch, self._terms, self._operation
            )
        return self._answer_duplicate(self._operation, finding or duplicates.IN_PROGRESS)

    def _answer_if_duplicate(self) -> Response | None:
        if not self._may_be_keyed or self._reporter.kind:
            return None
        try:
            operation = self._admit() if has_caller(self._request, self._terms) else None
        except Exception:
            return None  # ``scope`` may need what a decorator further in would have set.
        finding = operation and duplicates.find(self._runtime, self._watch, self._terms, operation)
        return self._answer_duplicate(operation, finding) if operation and finding else None

    def _answer_duplicate(self, operation: Operation, finding: Finding) -> Response:
        policy = self._terms.policy
        try:
            stored = duplicates.recall(self._runtime, policy, operation, finding)
            self._replay = Replay(self._app, stored, policy)
        except IdempotencyError as error:
            return self._render(error)
        self._reporter.kind, self._reporter.is_due = "replayed", True
        return self._replay.response

    def _answer_unavailable(self, cause: BaseException) -> Response:
        log.warning(
            "%s: the database is unavailable: %r", describe(self._request), first_line(cause)
        )
        # Left to teardown, the rollback of a dead connection would raise over our answer.
        with suppress(DBAPIError):
            self._runtime.sessions.current().rollback()
        detail = "The database is unavailable. Retry with the same key."
        return self._render(self._terms.policy.error("unavailable", detail))

    def _render(self, error: IdempotencyError) -> Response:
        if self.attempt is None or error.retryable or self.attempt.is_undone:
            self._reporter.kind, self._reporter.is_due = error.reason, True
        return duplicates.render(self._app, self._request, error)
