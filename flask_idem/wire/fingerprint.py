"""What makes two requests the same. Stored records depend on every byte of this."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from hashlib import sha256
from operator import itemgetter
from typing import IO
from urllib.parse import parse_qsl

from flask import Request
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import parse_options_header
from werkzeug.sansio.multipart import File

from ..storage.identity import digest
from . import canonical_json, multipart
from .body import CHUNK, Body
from .json_pieces import TooDeep, pieces
from .paths import NO_PATHS, Paths

#: curl labels any upload as a form, and parsing one takes many times its size.
MAX_FORM_BYTES = 2 * 1024 * 1024
_URLENCODED = "application/x-www-form-urlencoded"

#: A name with its text, or with a digest that stands for a file or a multipart text.
Fields = Iterable[tuple[str, str | bytes]]


def fingerprint(
    request: Request, body: Body, secret: bytes, vary: Collection[str], ignore: Collection[str]
) -> bytes:
    """Keyed by ``secret``, so that a password in the body cannot be guessed from the result."""
    kind, content = _content(request, body, _hashed_parts, Paths(ignore) if ignore else NO_PATHS)
    media_type = request.mimetype if kind == "json" else ""
    headers = _headers(request, vary) if vary else ()
    return digest(("fingerprint", secret, *_target(request), kind, content, media_type, *headers))


def first_fingerprint(request: Request, body: Body) -> bytes:
    """As format 1 computed it."""
    return digest((*_target(request), *_content(request, body, _parsed_parts, NO_PATHS)))


def _target(request: Request) -> tuple[str | bytes, ...]:
    rule = request.url_rule
    # The path and the host stand for the route's parameters, since apps pop view_args.
    host = request.host.partition(":")[0].lower() if rule and (rule.subdomain or rule.host) else ""
    query = _fields(_parse_query(request.query_string)) if request.query_string else b""
    path = request.environ.get("SCRIPT_NAME", "") + request.environ.get("PATH_INFO", "")
    return request.method, host, path, query


def _headers(request: Request, names: Collection[str]) -> Iterator[str]:
    """Only those that were sent, so that naming another header changes no other request."""
    for name in sorted({name.lower() for name in names}):
        if name in request.headers:
            yield name
            yield ",".join(item.strip() for item in request.headers[name].split(","))


def _content(
    request: Request,
    body: Body,
    parts: Callable[[Request, IO[bytes]], Fields],
    ignore: Paths,
) -> tuple[str, bytes]:
    if body.is_json:
        try:
            return "json", _json(body, ignore)
        except TooDeep:
            raise body.too_deep() from None
        except ValueError:
            pass
    with body.rewound() as file:
        if body.size and request.mimetype == "multipart/form-data":
            # Werkzeug would take a malformed one for an empty form.
            try:
                return "form", _fields(parts(request, file), ignore)
            except (ValueError, RequestEntityTooLarge):
                file.seek(0)
        elif 0 < body.size <= MAX_FORM_BYTES and request.mimetype == _URLENCODED:
            return "form", _fields(_parse_query(file.read()), ignore)
        return "bytes", _hash(_chunks(file))


def _json(body: Body, ignore: Paths) -> bytes:
    if (data := body.if_small()) is not None:
        return canonical_json.of_whole(data, ignore)
    with body.rewound() as file:
        return canonical_json.of_pieces(pieces(file), ignore)


def _fields(fields: Fields, ignore: Paths = NO_PATHS) -> bytes:
    # The sort is stable, so repeated fields keep their order.
    return digest(
        part
        for name, value in sorted(fields, key=itemgetter(0))
        if name not in ignore
        for part in (name, "text" if isinstance(value, str) else "file", value)
    )


def _parse_query(encoded: bytes) -> list[tuple[str, str]]:
    text = encoded.decode(errors="surrogateescape")
    return parse_qsl(text, keep_blank_values=True, errors="surrogateescape")


def _hashed_parts(request: Request, file: IO[bytes]) -> Fields:
    for part, content in multipart.parts(request, file):
        details = (part.filename, _media_type(part)) if isinstance(part, File) else ()
        yield part.name or "", digest((*details, _hash(content)))


def _media_type(part: File) -> str:
    return parse_options_header(part.headers.get("Content-Type"))[0].lower()


def _parsed_parts(request: Request, file: IO[bytes]) -> Iterator[tuple[str, str | bytes]]:
    parser = request.make_form_data_parser()
    parser.silent = False
    _, form, uploads = parser.parse(file, request.mimetype, None, request.mimetype_params)
    yield from ((name or "", text) for name, text in form.items(multi=True))
    for name, upload in uploads.items(multi=True):
        with upload.stream:
            hashed = _hash(_chunks(upload.stream))
            yield name or "", digest((upload.filename or "", upload.mimetype, hashed))


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK), b"")


def _hash(chunks: Iterable[bytes]) -> bytes:
    hashed = sha256()
    for chunk in chunks:
        hashed.update(chunk)
    return hashed.digest()
