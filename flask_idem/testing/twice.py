"""Sending each guarded write twice, as does a client whose first answer was lost."""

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
from .send import Send, current_send, shared_globals, with_globals
from .timing import reporting_records

#: Gets the first send, and the second if there was one.
Listener = Callable[[Send, Send | None], None]

#: How ``with client:`` asks to keep a request's context.
_PRESERVE_CONTEXT = "werkzeug.debug.preserve_context"


@contextmanager
def sending_twice(listener: Listener) -> Iterator[None]:
    """Stands between every app and its test client, which keeps cookies and follows redirects."""
    call = Flask.__call__

    def call_twice(app: Flask, environ: Environ, start_response: Any) -> Iterable[bytes]:
        # A server names itself, and its client may be waiting for an answer before it sends a body.
        is_a_tests = "SERVER_SOFTWARE" not in environ and current_send.get() is None
        if not is_a_tests or environ.get("REQUEST_METHOD") not in GUARDED_METHODS:
            return call(app, environ, start_response)
        body, status, headers = _send_twice(app, partial(call, app), environ, listener)
        start_response(status, headers.to_wsgi_list())
        return body

    with patch.object(Flask, "__call__", call_twice), reporting_records(Send.note_record):
        yield


def _send_twice(
    app: Flask, wsgi_app: Any, environ: Environ, listener: Listener
) -> tuple[Iterable[bytes], str, Headers]:
    key, body = str(uuid4()), peek_body(environ)
    shared = shared_globals(app)
    earlier = shared.copy()
    first, second = Send(app, key), None

    def run(send: Send, **changes: object) -> tuple[Iterable[bytes], str, Headers]:
        with send.watching():
            again = environ | changes | {"wsgi.input": BytesIO(body)}
            chunks, status, headers = run_wsgi_app(wsgi_app, again)
            send.status = int(status[:3])
            return _read(chunks) if send.is_keyed else chunks, status, headers

    def preserve_unless_lost(context: object) -> None:
        if not first.is_keyed:
            environ[_PRESERVE_CONTEXT](context)

    try:
        changes = {_PRESERVE_CONTEXT: preserve_unless_lost} if _PRESERVE_CONTEXT in environ else {}
        answer = run(first, **changes)
        if not first.is_keyed:
            return answer
        second = Send(app, key)
        with with_globals(shared, earlier):
            return run(second)
    finally:
        if first.name:
            listener(first, second)


def _read(chunks: Iterable[bytes]) -> list[bytes]:
    """A streamed view has not finished until then."""
    try:
        return list(chunks)
    finally:
        if close := getattr(chunks, "close", None):
            close()
