"""Computes the fingerprint, which tells whether two requests are the same.

Stored records depend on every byte that is hashed here.
"""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from hashlib import sha256
from itertools import chain
from operator import itemgetter
from typing import IO

from flask import Request
from msgspec import msgpack
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import parse_options_header
from werkzeug.sansio.multipart import File

from ..storage.identity import digest
from . import canonical_json, multipart, urlencoded
from .body import CHUNK, Body
from .json_pieces import TooDeep, pieces
from .paths import NO_PATHS, Paths

#: A larger form is compared byte for byte, because curl labels any upload as a form.
MAX_FORM_BYTES = 2 * 1024 * 1024
_URLENCODED = "application/x-www-form-urlencoded"
#: A run is sorted at once, and the merge unpacks one block of each run at a time.
_NAMES_IN_A_RUN, _NAMES_IN_A_BLOCK = 8192, 64

#: A name with its text, or with a digest that stands for a file or a multipart text.
Fields = Iterable[tuple[str, str | bytes]]
#: A name in UTF-8, and the bytes to hash for the fields of that name.
_Group = tuple[bytes, bytearray]


def fingerprint(
    request: Request, body: Body, secret: bytes, vary: Collection[str], ignore: Collection[str]
) -> bytes:
    """Hash the request with ``secret``, so that the result gives away no password in the body."""
    kind, content = _content(request, body, _hashed_parts, Paths(ignore) if ignore else NO_PATHS)
    media_type = request.mimetype if kind == "json" else ""
    headers = _headers(request, vary) if vary else ()
    return digest(("fingerprint", secret, *_target(request), kind, content, media_type, *headers))


def first_fingerprint(request: Request, body: Body) -> bytes:
    """Return the fingerprint that a record of format 1 has for this request."""
    return digest((*_target(request), *_content(request, body, _parsed_parts, NO_PATHS)))


def _target(request: Request) -> tuple[str | bytes, ...]:
    rule = request.url_rule
    # The path and the host stand for the route's parameters, since apps pop view_args.
    host = request.host.partition(":")[0].lower() if rule and (rule.subdomain or rule.host) else ""
    query = _fields(urlencoded.fields(request.query_string)) if request.query_string else b""
    path = request.environ.get("SCRIPT_NAME", "") + request.environ.get("PATH_INFO", "")
    return request.method, host, path, query


def _headers(request: Request, names: Collection[str]) -> Iterator[str]:
    """Yield the name and value of each of these headers that was sent.

    So adding a header to ``vary`` does not change the fingerprint of a request that lacks it.
    """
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
            return "form", _fields(urlencoded.fields(file.read()), ignore)
        return "bytes", _hash(_chunks(file))


def _json(body: Body, ignore: Paths) -> bytes:
    if (data := body.if_small()) is not None:
        return canonical_json.of_whole(data, ignore)
    with body.rewound() as file:
        return canonical_json.of_pieces(pieces(file), ignore)


def _fields(fields: Fields, ignore: Paths = NO_PATHS) -> bytes:
    """Return the ``digest`` of each field's name, kind and value, with the names in order.

    Repeated fields keep the order in which they were sent. An object for each field would take
    many times the form's size, so the fields are sorted in runs, which are packed and then merged.
    """
    packed_runs = []
    run: dict[str, bytearray] = {}
    for name, value in fields:
        if (parts := run.get(name)) is None:
            if len(run) == _NAMES_IN_A_RUN:
                packed_runs.append(_pack(_sort(run, ignore)))
                run.clear()
            parts = run[name] = bytearray()
        data = name.encode("utf-8", "surrogatepass")
        if isinstance(value, str):
            value = value.encode("utf-8", "surrogatepass")
            parts += b"%d:%b4:text%d:%b" % (len(data), data, len(value), value)
        else:
            parts += b"%d:%b4:file%d:%b" % (len(data), data, len(value), value)
    groups: Iterable[_Group] = _sort(run, ignore)
    if packed_runs:
        groups = heapq.merge(*map(_unpack, packed_runs), groups, key=itemgetter(0))
    return _hash(map(itemgetter(1), groups))


def _sort(run: dict[str, bytearray], ignore: Paths) -> list[_Group]:
    names = [name for name in run if name not in ignore] if ignore else run
    # MessagePack has no text with surrogates. UTF-8 sorts in the same order as its characters.
    return [(name.encode("utf-8", "surrogatepass"), run[name]) for name in sorted(names)]


def _pack(groups: list[_Group]) -> list[bytes]:
    starts = range(0, len(groups), _NAMES_IN_A_BLOCK)
    return [msgpack.encode(groups[start : start + _NAMES_IN_A_BLOCK]) for start in starts]


def _unpack(blocks: list[bytes]) -> Iterator[_Group]:
    return chain.from_iterable(map(msgpack.decode, blocks))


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


def _hash(chunks: Iterable[bytes | bytearray]) -> bytes:
    hashed = sha256()
    for chunk in chunks:
        hashed.update(chunk)
    return hashed.digest()
