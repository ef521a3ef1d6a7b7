"""Copies a response's body, in a way that still lets the server send all of it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from io import BytesIO
from itertools import chain
from tempfile import TemporaryFile
from time import monotonic
from typing import Protocol

from werkzeug.wrappers import Response
from werkzeug.wsgi import ClosingIterator, FileWrapper

#: How long we read a stream ourselves, before the server reads it or after the client has gone.
PREFETCH_SECONDS = 2.0
#: A stream that lasts longer is a feed, and its outcome is that it started.
LONGEST_STREAM_SECONDS = 60.0


def runs_code(response: Response) -> bool:
    """Tell whether producing the body may run the app's code, and not just read a file."""
    return not (response.is_sequence or response.direct_passthrough or response.content_length)


def prefetch(response: Response, max_bytes: int) -> bytes | None:
    """Read the whole body now and return it, or ``None`` if it is too large or too slow."""
    if response.is_sequence:
        body = response.get_data()
        return body if len(body) <= max_bytes else None
    if (response.content_length or 0) > max_bytes:
        return None
    close, rest = getattr(response.response, "close", None), iter(response.iter_encoded())
    copy, deadline = BytesIO(), monotonic() + PREFETCH_SECONDS
    fetched: list[bytes] = []
    response.direct_passthrough = False
    response.response = ClosingIterator(chain(fetched, rest), close)
    try:
        for chunk in rest:
            copy.write(chunk)
            if copy.tell() > max_bytes or monotonic() > deadline:
                return None
        return copy.getvalue()
    finally:
        fetched.append(copy.getvalue())


def spool(response: Response) -> None:
    """Run a streamed body to its end, into a temporary file."""
    file = TemporaryFile()  # noqa: SIM115
    file.writelines(response.iter_encoded())
    file.seek(0)
    response.call_on_close(getattr(response.response, "close", file.close))
    response.response = FileWrapper(file)


class StreamObserver(Protocol):
    """A ``Recording`` tells this object how its stream goes."""

    def producing(self) -> AbstractContextManager[None]:
        """Return the context in which the stream produces each chunk."""

    def has_uncommitted_writes(self) -> bool:
        """Tell whether there are writes that the rest of the stream may commit."""

    def stream_ended(self, body: bytes | None) -> None:
        """Receive the body, which is ``None`` if the stream was too large or too long to copy."""

    def stream_failed(self) -> None:
        """Handle a stream that raised, or that was closed before it could end."""


class Recording(Iterator[bytes]):
    """Takes the place of a response's stream, and copies each chunk as the server pulls it."""

    def __init__(self, response: Response, max_bytes: int, observer: StreamObserver) -> None:
        self._close: Callable[[], object] = getattr(response.response, "close", lambda: None)
        self._source = iter(response.iter_encoded())
        self._room = max_bytes
        self._observer: StreamObserver | None = observer
        self._copy = BytesIO()
        self._started: float | None = None
        response.response = self

    def __next__(self) -> bytes:
        if (observer := self._observer) is None:
            return next(self._source)
        self._started = self._started or monotonic()
        try:
            with observer.producing():
                chunk = next(self._source, None)
        except BaseException:
            self._observer = None
            observer.stream_failed()
            raise
        if chunk is None:
            self._end(self._copy.getvalue() if self._room >= 0 else None)
            raise StopIteration
        self._room -= len(chunk)
        if self._room >= 0:
            self._copy.write(chunk)
        is_feed = self._room < 0 or monotonic() > self._started + LONGEST_STREAM_SECONDS
        if is_feed and not observer.has_uncommitted_writes():
            self._end(None)
        return chunk

    def close(self) -> None:
        try:
            if self._started is not None:
                # The client has gone, and will retry. A short stream is finished for that retry.
                with suppress(StopIteration):
                    while self._observer and monotonic() < self._started + PREFETCH_SECONDS:
                        next(self)
                if self._observer and not self._observer.has_uncommitted_writes():
                    self._end(None)
            if observer := self._observer:
                self._observer = None
                try:
                    with observer.producing():
                        self._close()  # First, so that its transaction has ended.
                finally:
                    observer.stream_failed()
        finally:
            self._close()

    def _end(self, body: bytes | None) -> None:
        observer, self._observer = self._observer, None
        self._copy.close()
        if observer:
            observer.stream_ended(body)
