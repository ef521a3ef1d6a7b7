"""Capturing the view's response, and building a replay from it."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from tempfile import TemporaryFile

from flask import Flask, Response, got_request_exception, request, request_finished
from werkzeug.datastructures import Headers
from werkzeug.http import is_hop_by_hop_header
from werkzeug.wrappers import Response as BaseResponse
from werkzeug.wsgi import ClosingIterator, FileWrapper

from ..policies import Policy
from ..records import StoredResponse
from . import exact_json

REPLAY_HEADER = "Idempotent-Replayed"
#: How long a streamed body may keep the transaction open.
MAX_CAPTURE_SECONDS = 2.0

_STREAM = "flask_idem.stream"
_NEVER_STORED = frozenset(
    {"authorization", "content-length", "date", "set-cookie", "set-cookie2", "trailer"}
)
_DESCRIBE_THE_BYTES = frozenset({"content-digest", "content-md5", "digest", "etag", "repr-digest"})


def capture(response: BaseResponse, max_bytes: int) -> StoredResponse:
    """Copy ``response``, which can still be sent whole afterwards."""
    headers = [
        (name, value)
        for name, value in response.headers
        if name.lower() not in _NEVER_STORED and not is_hop_by_hop_header(name)
    ]
    body = _read(response, max_bytes)
    stored = StoredResponse(response.status, headers, body)
    return without_body(stored) if body is None else stored


@contextmanager
def closed_unless_sent(response: Response) -> Iterator[None]:
    """A half-read ``stream_with_context`` would leave its request on the thread, for the next."""
    try:
        yield
    except BaseException:
        response.close()
        raise
    if response.is_streamed:
        request.environ[_STREAM] = response
        got_request_exception.connect(_close_stream)
        request_finished.connect(_close_stream)


def _close_stream(_app: Flask, response: Response | None = None, **_: object) -> None:
    stream = request.environ.pop(_STREAM, None)
    if stream is None or stream is response:
        return
    if response is None:
        stream.close()
    else:
        response.call_on_close(stream.close)


def spool(response: BaseResponse) -> None:
    """Run a streamed body to its end, into a temporary file."""
    file = TemporaryFile()  # noqa: SIM115
    file.writelines(response.iter_encoded())
    file.seek(0)
    response.call_on_close(getattr(response.response, "close", file.close))
    response.response = FileWrapper(file)


def without_body(stored: StoredResponse) -> StoredResponse:
    return StoredResponse(stored.status, _only(stored.headers, "location"), None)


def with_body(stored: StoredResponse, body: bytes) -> StoredResponse:
    headers = [header for header in stored.headers if header[0].lower() not in _DESCRIBE_THE_BYTES]
    return StoredResponse(stored.status, headers, body)


def replay(app: Flask, stored: StoredResponse, policy: Policy) -> Response:
    if stored.body is None:
        raise policy.error(
            "not_stored",
            f"This request has already run and was answered with {stored.status}, but the response"
            " was too large or too slow to store. Do not send it again.",
            first_status=int(stored.status[:3]),
            location=Headers(stored.headers).get("Location"),
        )
    if policy.replay_field:
        with suppress(ValueError):
            if isinstance(document := exact_json.loads(stored.body), dict):
                stored = with_body(stored, exact_json.dumps(document | {policy.replay_field: True}))
    headers = [*stored.headers, (REPLAY_HEADER, "true")]
    response = app.response_class(stored.body, stored.status, headers)
    if not _only(headers, "content-type"):
        del response.headers["Content-Type"]
    return response


def _only(headers: list[tuple[str, str]], name: str) -> list[tuple[str, str]]:
    return [header for header in headers if header[0].lower() == name]


def _read(response: BaseResponse, max_bytes: int) -> bytes | None:
    if response.is_sequence:
        body = response.get_data()
        return body if len(body) <= max_bytes else None
    if (response.content_length or 0) > max_bytes:
        return None
    source: Iterable[object] = response.response
    rest = iter(response.iter_encoded())
    chunks: list[bytes] = []
    size, deadline = 0, time.monotonic() + MAX_CAPTURE_SECONDS
    response.direct_passthrough = False
    response.response = ClosingIterator(chain(chunks, rest), getattr(source, "close", None))
    for chunk in rest:
        chunks.append(chunk)
        size += len(chunk)
        if size > max_bytes or time.monotonic() > deadline:
            return None
    return b"".join(chunks)
