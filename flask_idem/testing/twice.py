"""Sends each guarded write twice, as a client does when its first response is lost."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from typing import Any
from unittest.mock import patch
from uuid import uuid4

from flask import Flask
from werkzeug.datastructures import Headers
from werkzeug.test import run_wsgi_app

from ..routing.routes import GUARDED_METHODS
from .keys import Environ, peek_body
from .send import Send, current_send, shared_globals, swapping_globals
from .timing import reporting_records

#: A function that is called with the first send, and the second if there was one.
Listener = Callable[[Send, Send | None], None]

#: The environ key through which ``with client:`` keeps a request's context.
_PRESERVE_CONTEXT = "werkzeug.debug.preserve_context"


@contextmanager
def sending_twice(listener: Listener) -> Iterator[None]:
    """Patch every Flask app so that a test client's guarded writes are sent twice.

    The patch is beneath the test client, so the client sees only the second response. It never
    stores the first one's cookies or follows its redirect.
    """
    call = Flask.__call__

    def call_twice(app: Flask, environ: Environ, start_response: Any) -> Iterable[bytes]:
        # Leave a real server's requests alone: reading the body early could block on its client.
        is_from_test_client = "SERVER_SOFTWARE" not in environ and current_send.get() is None
        if not is_from_test_client or environ.get("REQUEST_METHOD") not in GUARDED_METHODS:
            return call(app, environ, start_response)
        body, status, headers = _send_twice(app, partial(call, app), environ, listener)
        start_response(status, headers.to_wsgi_list())
        return body

    with patch.object(Flask, "__call__", call_twice), reporting_records(Send.note_record):
        yield


def _send_twice(
    app: Flask, wsgi_app: Any, environ: Environ, listener: Listener
) -> tuple[Iterable[bytes], str, Headers]:
    """Send a request, and send it again if it has a key. Return the last response."""
    key, body = str(uuid4()), peek_body(environ)
    shared = shared_globals(app)
    earlier = shared.copy()
    first, second = Send(app, key), None

    def run(send: Send, **changes: object) -> tuple[Iterable[bytes], str, Headers]:
        with send.watching():
            again = environ | changes | {"wsgi.input": BytesIO(body)}
            chunks, status, headers = run_wsgi_app(wsgi_app, again)
            send.status = int(status[:3])
            return _read_to_end(chunks) if send.is_keyed else chunks, status, headers

    def preserve_unless_resent(context: object) -> None:
        if not first.is_keyed:
            environ[_PRESERVE_CONTEXT](context)

    try:
        changes = (
            {_PRESERVE_CONTEXT: preserve_unless_resent} if _PRESERVE_CONTEXT in environ else {}
        )
        answer = run(first, **changes)
        if not first.is_keyed:
            return answer
        second = Send(app, key)
        with swapping_globals(shared, earlier):
            return run(second)
    finally:
        if first.name:
            listener(first, second)


def _read_to_end(chunks: Iterable[bytes]) -> list[bytes]:
    """Read and close a response's body, since a streamed view has not finished until then."""
    try:
        return list(chunks)
    finally:
        if close := getattr(chunks, "close", None):
            close()
