"""Gives a keyed attempt its response, either at once or as the server reads a stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flask import Response, request
from msgspec.structs import replace

from ..lifecycle.attempt import Attempt
from ..lifecycle.context import acting_for
from ..storage.records import SessionChange
from ..wire import cookies, receipts, streams
from ..wire.browser import SessionSnapshot
from ..wire.forms import SUBMISSION, Submission
from ..wire.responses import completed, copy_head


class Capture:
    """Copies the view's response for the attempt to store.

    It is created at the gate, so that it can note what ``flask.session`` holds before the view.
    """

    def __init__(self, attempt: Attempt, max_bytes: int) -> None:
        #: Whether the attempt is waiting for the end of a stream.
        self.is_streaming = False
        #: A streamed response, which must be closed even if it is never sent.
        self.streamed: Response | None = None
        self._attempt = attempt
        self._max_bytes = max_bytes
        self._session: SessionSnapshot | None = SessionSnapshot()

    def take(self, response: Response, *, on_stream_end: Callable[[], None] | None) -> None:
        """Give the attempt its response.

        If ``on_stream_end`` is given, a stream may be recorded as the server reads it. The attempt
        then gets the response at the stream's end, after which ``on_stream_end`` is called.
        """
        attempt, self._status = self._attempt, response.status_code
        if self._status >= 500:
            attempt.finish(self._status, None)
            return
        self._head = copy_head(response)
        changes = self._session.changes() if self._session else []
        if changes or self._head.cookies or self._policy_needs_receipt():
            self._give_receipt(response, changes)
        self.streamed = None if response.is_sequence else response
        if streams.runs_code(response) and on_stream_end and not attempt.commits_with_response:
            self.is_streaming, self._on_stream_end = True, on_stream_end
            streams.Recording(response, self._max_bytes, self)
            attempt.await_stream(self._status)
            return
        attempt.may_answer_before_reply = on_stream_end is not None and self.streamed is None
        body = streams.prefetch(response, self._max_bytes)
        if body is None and attempt.commits_with_response and attempt.watch.has_server_side_cursor:
            streams.spool(response)  # Our commit would close that cursor.
        attempt.finish(self._status, completed(self._head, body))

    def _policy_needs_receipt(self) -> bool:
        policy = self._attempt.terms.policy
        return policy.resend_window is not None or policy.changed_request_is_new

    def _give_receipt(self, response: Response, changes: list[SessionChange]) -> None:
        """Store the response's changes to cookies and session, and send a receipt with it."""
        submission: Submission | None = vars(request).get(SUBMISSION)
        receipt = submission.shown_on[-1] if submission else receipts.new_receipt()
        found = cookies.hash_request_values(self._head.cookies)
        self._head = replace(self._head, session=changes, receipt=receipt, found_cookies=found)
        response.headers.add("Set-Cookie", receipts.cookie_with(receipt))

    def undo_session(self) -> bool:
        """Undo the view's changes to ``flask.session``. Return false if that was done before."""
        session, self._session = self._session, None
        if session:
            session.restore()
        return session is not None

    @contextmanager
    def producing(self) -> Iterator[None]:
        """Count the block's statements as the view's, while its stream produces a chunk."""
        with acting_for(self._attempt):
            self._attempt.enter_view()
            try:
                yield
            finally:
                self._attempt.leave_view()

    def has_uncommitted_writes(self) -> bool:
        return self._attempt.writes.find_uncommitted()

    def stream_ended(self, body: bytes | None) -> None:
        self._end_stream(lambda: self._attempt.finish(self._status, completed(self._head, body)))

    def stream_failed(self) -> None:
        self._end_stream(self._attempt.note_exception)

    def _end_stream(self, tell_attempt: Callable[[], None]) -> None:
        self.is_streaming = False
        try:
            tell_attempt()
        finally:
            # Drop the callback, whose reference cycle would keep the request's body in memory.
            vars(self).pop("_on_stream_end")()
