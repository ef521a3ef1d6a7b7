"""What makes two requests the same. Stored records depend on every byte of this."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from operator import itemgetter
from typing import IO
from urllib.parse import parse_qsl

from flask import Request
from werkzeug.exceptions import RequestEntityTooLarge

from ..identity import digest
from . import exact_json
from .body import CHUNK, NOT_JSON, Body

#: curl labels any upload as a form, and parsing one takes many times its size.
MAX_FORM_BYTES = 2 * 1024 * 1024
_URLENCODED = "application/x-www-form-urlencoded"


def fingerprint(request: Request, body: Body) -> bytes:
    rule = request.url_rule
    # The path and the host stand for the route's parameters, since apps pop view_args.
    host = request.host.partition(":")[0].lower() if rule and (rule.subdomain or rule.host) else ""
    query = _fields(_parse_query(request.query_string)) if request.query_string else b""
    path = request.environ.get("SCRIPT_NAME", "") + request.environ.get("PATH_INFO", "")
    return digest((request.method, host, path, query, *_content(request, body)))


def _content(request: Request, body: Body) -> tuple[str, bytes]:
    if (document := body.document()) is not NOT_JSON:
        return "json", exact_json.canonical(document)
    with body.rewound() as file:
        if body.size and request.mimetype == "multipart/form-data":
            # Werkzeug would take a malformed one for an empty form.
            try:
                return "form", _fields(_parse_multipart(request, file))
            except (ValueError, RequestEntityTooLarge):
                file.seek(0)
        elif 0 < body.size <= MAX_FORM_BYTES and request.mimetype == _URLENCODED:
            return "form", _fields(_parse_query(file.read()))
        return "bytes", _hash(file)


def _fields(fields: Iterable[tuple[str, str | bytes]]) -> bytes:
    # The sort is stable, so repeated fields keep their order.
    return digest(
        part
        for name, value in sorted(fields, key=itemgetter(0))
        for part in (name, "text" if isinstance(value, str) else "file", value)
    )


def _parse_query(encoded: bytes) -> list[tuple[str, str]]:
    text = encoded.decode(errors="surrogateescape")
    return parse_qsl(text, keep_blank_values=True, errors="surrogateescape")


def _parse_multipart(request: Request, file: IO[bytes]) -> Iterator[tuple[str, str | bytes]]:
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
