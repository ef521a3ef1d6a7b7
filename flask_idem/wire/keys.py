"""Finds the key in a request."""

import json
import re
from functools import cache

from flask import Request

from ..policies import BodyField, Header, Policy
from . import exact_json
from .body import Body
from .forms import FORM_TYPES, read_field
from .json_pieces import TooDeep, pieces, whole
from .paths import Paths

_STRING = r'(?:[^"\\]|\\["\\])*+'
# A structured field (RFC 9651) may have parameters, which mean nothing to us.
_PARAMETER = rf"""; *[a-z*][a-z0-9_.*-]*+(?:=(?:%?"{_STRING}"|[^\s",;]++))?"""
_QUOTED = re.compile(rf'"({_STRING})"(?:{_PARAMETER})*+')
_ESCAPE = re.compile(r"\\(.)")
_compiled = cache(re.compile)


def may_have_key(request: Request, policy: Policy) -> bool:
    """Tell whether the request may have a key, without reading its body."""
    source = policy.key
    if isinstance(source, Header):
        return _environ_key(source.name) in request.environ
    return isinstance(source, BodyField) or request.mimetype in FORM_TYPES


@cache
def _environ_key(header: str) -> str:
    return "HTTP_" + header.upper().replace("-", "_")


def read_key(request: Request, body: Body, policy: Policy) -> str | None:
    """Return the key, or ``None`` if none was sent. A malformed one raises the policy's error."""
    source = policy.key
    sent: object
    if isinstance(source, Header):
        sent = request.environ.get(_environ_key(source.name))
        key = None if sent is None else _header_key(str(sent), source)
    elif isinstance(source, BodyField):
        sent = _member(request, body, source.name)
        key = str(sent) if type(sent) in (str, int) else None
    else:
        sent = key = read_field(request, body, source.name)
    if sent is not None and (key is None or not _compiled(policy.key_pattern).fullmatch(key)):
        raise policy.error("malformed", f"Send one key in {source}: {policy.key_format}.")
    return key


def _member(request: Request, body: Body, name: str) -> object:
    """Return a member of the JSON body, or ``None`` if there is none. Several make a list."""
    if not body.is_json:
        return None
    try:
        if "." in name:
            with body.rewound() as file:
                document = json.loads(whole(file.read()))
            found = [holder[key] for holder, key in Paths([name]).locate(document)]
            return found[0] if len(found) == 1 else found or None
        if (data := body.if_small()) is not None:
            return exact_json.member([whole(data)], name)
        with body.rewound() as file:
            return exact_json.member(pieces(file), name)
    except TooDeep:
        raise body.too_deep() from None
    except ValueError:
        pass
    try:
        document = request.get_json(silent=True)  # Flask also takes NaN and lone surrogates.
    except RecursionError:
        raise body.too_deep() from None
    return document.get(name) if isinstance(document, dict) else None


def _header_key(value: str, header: Header) -> str | None:
    """Return the key in a header's value, or ``None`` if the value is malformed."""
    value = value.strip(" \t")
    if not value.isascii():  # WSGI hands over a header's bytes as Latin-1.
        value = value.encode("latin-1", "backslashreplace").decode(errors="surrogateescape")
    if header.quoted and value.startswith('"'):
        quoted = _QUOTED.fullmatch(value)
        return _ESCAPE.sub(r"\1", quoted[1]) if quoted else None
    # Servers join repeated headers with commas, so a bare comma cannot be told from two keys.
    return None if "," in value else value
