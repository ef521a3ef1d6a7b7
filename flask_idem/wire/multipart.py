"""Reads a multipart body in constant memory."""

from collections.abc import Iterator
from typing import IO

from flask import Request
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.sansio.multipart import Data, Epilogue, Field, File, MultipartDecoder, NeedData

from .body import CHUNK

MAX_FORM_PARTS = 100_000


def parts(request: Request, file: IO[bytes]) -> Iterator[tuple[Field | File, Iterator[bytes]]]:
    """Yield each part with its content, or raise ``ValueError`` if the body is malformed.

    Content that the caller does not read is skipped.
    """
    events = _events(request, file)
    for event in events:
        if isinstance(event, Field | File):
            yield event, _content(events)


def _content(events: Iterator[object]) -> Iterator[bytes]:
    while isinstance(event := next(events), Data):
        yield event.data
        if not event.more_data:
            return


def _events(request: Request, file: IO[bytes]) -> Iterator[object]:
    # The app's limits on forms do not apply, since a view may yet raise them for itself.
    boundary = request.mimetype_params.get("boundary", "").encode("ascii")
    decoder = MultipartDecoder(boundary, 4 * CHUNK, max_parts=MAX_FORM_PARTS)
    try:
        while not isinstance(event := decoder.next_event(), Epilogue):
            if isinstance(event, NeedData):
                decoder.receive_data(file.read(CHUNK) or None)
            else:
                yield event
    except RequestEntityTooLarge:
        raise ValueError("The form has too many parts, or too long a header.") from None
