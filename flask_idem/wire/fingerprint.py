"""What makes two requests the same. Stored records depend on every byte of this."""

from collections.abc import Callable, Collection, Iterable, Iterator
from hashlib import sha256
from operator import itemgetter
from typing import IO
from urllib.parse import parse_qsl

from flask import Request
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from ..storage.identity import digest
from . import exact_json
from .body import CHUNK, NOT_JSON, Body
from .paths import locate, names_field

#: curl labels any upload as a form, and parsing one takes many times its size.
MAX_FORM_BYTES = 2 * 1024 * 1024
MAX_FORM_PARTS = 100_000
_URLENCODED = "application/x-www-form-urlencoded"

#: A name with its text, or with a digest that stands for a file or a multipart text.
Fields = Iterable[tuple[str, str | bytes]]


def fingerprint(
    request: Request, body: Body, secret: bytes, vary: Collection[str], ignore: Collection[str]
) -> bytes:
    """Keyed by ``secret``, so that a password in the body cannot be guessed from the result."""
    if (document := body.document()) is not NOT_JSON:
        for _, holder, name in list(locate(document, ignore)) if ignore else ():
            holder.pop(name, None)
    kind, content = _content(request, body, _hashed_parts, ignore)
    media_type = request.mimetype if kind == "json" else ""
    # Only those that were sent, so that naming another header changes no other request.
    headers = (
        part
        for name in sorted({name.lower() for name in vary})
        if name in request.headers
        for part in (name, ",".join(item.strip() for item in request.headers[name].split(",")))
    )
    return digest(("fingerprint", secret, *_target(request), kind, content, media_type, *headers))


def first_fingerprint(request: Request, body: Body) -> bytes:
    """As format 1 computed it."""
    return digest((*_target(request), *_content(request, body, _parsed_parts, ())))


def _target(request: Request) -> tuple[str | bytes, ...]:
    rule = request.url_rule
    # The path and the host stand for the route's parameters, since apps pop view_args.
    host = request.host.partition(":")[0].lower() if rule and (rule.subdomain or rule.host) else ""
    query = _fields(_parse_query(request.query_string)) if request.query_string else b""
    path = request.environ.get("SCRIPT_NAME", "") + request.environ.get("PATH_INFO", "")
    return request.method, host, path, query


def _content(
    request: Request,
    body: Body,
    parts: Callable[[Request, IO[bytes]], Fields],
    ignore: Collection[str],
) -> tuple[str, bytes]:
    if (document := body.document()) is not NOT_JSON:
        body.forget_document()
        return "json", exact_json.canonical(document)
    with body.rewound() as file:
        if body.size and request.mimetype == "multipart/form-data":
            # Werkzeug would take a malformed one for an empty form.
            try:
                return "form", _fields(parts(request, file), ignore)
            except (ValueError, RequestEntityTooLarge):
                file.seek(0)
        elif 0 < body.size <= MAX_FORM_BYTES and request.mimetype == _URLENCODED:
            return "form", _fields(_parse_query(file.read()), ignore)
        return "bytes", _hash(file)


def _fields(fields: Fields, ignore: Collection[str] = ()) -> bytes:
    # The sort is stable, so repeated fields keep their order.
    return digest(
        part
        for name, value in sorted(fields, key=itemgetter(0))
        if not (ignore and any(names_field(path, name) for path in ignore))
        for part in (name, "text" if isinstance(value, str) else "file", value)
    )


def _parse_query(encoded: bytes) -> list[tuple[str, str]]:
    text = encoded.decode(errors="surrogateescape")
    return parse_qsl(text, keep_blank_values=True, errors="surrogateescape")


def _hashed_parts(request: Request, file: IO[bytes]) -> Fields:
    """The app's limits on forms do not apply, since a view may yet raise them for itself."""
    boundary = request.mimetype_params.get("boundary", "").encode("ascii")
    decoder = multipart.MultipartDecoder(boundary, 4 * CHUNK, max_parts=MAX_FORM_PARTS)
    while not isinstance(event := decoder.next_event(), multipart.Epilogue):
        if isinstance(event, multipart.NeedData):
            decoder.receive_data(file.read(CHUNK) or None)
        elif isinstance(event, multipart.Field | multipart.File):
            part, hashed = event, sha256()
        elif isinstance(event, multipart.Data):
            hashed.update(event.data)
            if not event.more_data:
                yield part.name or "", digest((*_file_details(part), hashed.digest()))


def _file_details(part: multipart.Field | multipart.File) -> tuple[str, ...]:
    if isinstance(part, multipart.Field):
        return ()
    return part.filename, parse_options_header(part.headers.get("Content-Type"))[0].lower()


def _parsed_parts(request: Request, file: IO[bytes]) -> Iterator[tuple[str, str | bytes]]:
    parser = request.make_form_data_parser()
    parser.silent = False
    _, form, uploads = parser.parse(file, request.mimetype, None, request.mimetype_params)
    yield from form.items(multi=True)
    for name, upload in uploads.items(multi=True):
        with upload.stream:
            yield name, digest((upload.filename or "", upload.mimetype, _hash(upload.stream)))


def _hash(file: IO[bytes]) -> bytes:
    hashed = sha256()
    while chunk := file.read(CHUNK):
        hashed.update(chunk)
    return hashed.digest()
