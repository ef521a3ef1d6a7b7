"""Keeps the request body, so that the app and the fingerprint can each read all of it."""

import io
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO, Any

from flask import Request
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.wsgi import get_content_length

from ..errors import IdempotencyError, UsageError
from ..policies import Policy
from ..signals import log
from .json_pieces import MAX_DEPTH, PIECE_BYTES

CHUNK = 256 * 1024
_IN_MEMORY = 1024 * 1024
_CUT_SHORT = "The body ended early. Send all of it again."
_NOT_KEPT = "The server could not take in the body. Retry with the same key."


class Body(io.RawIOBase):
    """Stands in for ``request.stream``, and fetches the whole body at the first read.

    Nothing is fetched for a caller that authentication refuses. If the body was cut short, each
    read raises the policy's error.
    """

    _is_fetched = _is_accepted = False

    def __init__(self, request: Request, policy: Policy, max_json_bytes: int) -> None:
        # Held weakly, since the reference cycle would keep a large body in memory.
        self._request = weakref.ref(request)
        self._policy = policy
        self._max_json_bytes = max_json_bytes
        self.is_json = request.is_json
        self.size = 0
        self._file: IO[bytes] = io.BytesIO()
        self._error: IdempotencyError | None = None
        self._source = _recover_opened_body(request) if "stream" in vars(request) else None

    @classmethod
    def of(cls, request: Request, policy: Policy, max_json_bytes: int) -> "Body":
        """Return the request's ``Body``. The first call installs it as ``request.stream``."""
        body: Body | None = vars(request).get("idempotency_body")
        if body is None:
            body = cls(request, policy, max_json_bytes)
            vars(request).update(stream=body, idempotency_body=body)
        return body

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        return self._within_limit().read(-1 if size is None else size)

    def readline(self, size: int | None = -1, /) -> bytes:
        return self._within_limit().readline(-1 if size is None else size)

    def readinto(self, buffer: Any, /) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        with suppress(OSError):  # A full disk refuses the last flush too.
            self._file.close()
        super().close()

    @contextmanager
    def rewound(self) -> Iterator[IO[bytes]]:
        """Yield the body from its start, and then restore the app's position in it."""
        file = self._whole()
        place = file.tell()
        file.seek(0)
        try:
            yield file
        finally:
            file.seek(place)

    def if_small(self) -> bytes | None:
        """Return the whole body, or ``None`` if it is large enough to be read in pieces."""
        file = self._whole()
        return (
            file.getvalue() if isinstance(file, io.BytesIO) and self.size <= PIECE_BYTES else None
        )

    def too_deep(self) -> IdempotencyError:
        """Return the error for JSON that is nested too deeply."""
        detail = f"The JSON is nested more than {MAX_DEPTH} levels deep."
        return self._policy.error("bad_body", detail)

    def _within_limit(self) -> IO[bytes]:
        """Return the body for the app, under the limit that applies when it first reads.

        That is when Werkzeug takes the limit, so a view may have lowered it since we fetched.
        """
        file = self._whole()
        if not self._is_accepted and (request := self._request()) is not None:
            if (limit := request.max_content_length) is not None and self.size > limit:
                raise RequestEntityTooLarge
            self._is_accepted = True
        return file

    def _whole(self) -> IO[bytes]:
        if not self._is_fetched and (request := self._request()) is not None:
            self._is_fetched = True
            try:
                self._error = self._fetch(request)
            except OSError:
                log.exception("A request's body could not be kept in the temporary folder.")
                self._error = self._policy.error("unavailable", _NOT_KEPT)
        if self._error is not None:
            raise self._error
        return self._file

    def _fetch(self, request: Request) -> IdempotencyError | None:
        environ, limit = request.environ, request.max_content_length
        ours = self._max_json_bytes if self.is_json else sys.maxsize
        limit = ours if limit is None or limit > ours else limit
        expected = get_content_length(environ) or 0
        # Werkzeug's own stream is not used, since it silently cuts a chunked body at the limit.
        readable = sys.maxsize if "wsgi.input_terminated" in environ else expected
        source = self._source or environ["wsgi.input"]
        while expected <= limit and self.size <= limit and self.size < readable:
            try:
                chunk = source.read(min(CHUNK, readable - self.size))
            except (ValueError, OSError):
                return self._policy.error("bad_body", _CUT_SHORT)
            if not chunk:
                break
            self._append(chunk)
        if expected > limit or self.size > limit:
            return self._policy.error("body_too_large", f"The body is over {limit} bytes.")
        if self.size < expected:
            return self._policy.error("bad_body", _CUT_SHORT)
        self._file.seek(0)
        environ["wsgi.input"] = self._file
        return None

    def _append(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self.size > _IN_MEMORY and isinstance(self._file, io.BytesIO):
            head, self._file = self._file.getvalue(), TemporaryFile()  # noqa: SIM115
            self._file.write(head)
        self._file.write(chunk)


def _recover_opened_body(request: Request) -> IO[bytes]:
    """Return the body of a request whose stream was opened before we knew it to be guarded."""
    data = request.get_data()
    if not data and (request.content_length or request.form or request.files):
        raise UsageError(
            "The request body was used up before flask_idem could see it. Give every decorator"
            " above @idempotent a functools.wraps, or call request.get_data() before reading it."
        )
    return io.BytesIO(data)
