"""Finding the key in a request."""

import re

from flask import Request

from ..policies import BodyField, FormField, Header, Policy
from . import exact_json
from .body import Body
from .forms import FORM_TYPES, read_field
from .json_pieces import TooDeep, pieces, whole

_STRING = r'(?:[^"\\]|\\["\\])*+'
# A structured field (RFC 9651) may have parameters, which mean nothing to us.
_PARAMETER = rf"""; *[a-z*][a-z0-9_.*-]*+(?:=(?:%?"{_STRING}"|[^\s",;]++))?"""
_QUOTED = re.compile(rf'"({_STRING})"(?:{_PARAMETER})*+')
_ESCAPE = re.compile(r"\\(.)")


def may_have_key(request: Request, policy: Policy) -> bool:
    """Without reading the body."""
    if isinstance(policy.key, FormField):
        return request.mimetype in FORM_TYPES
    return not isinstance(policy.key, Header) or policy.key.name in request.headers


def read_key(request: Request, body: Body, policy: Policy) -> str | None:
    """Return the key, or ``None`` if none was sent. A malformed one raises the policy's error."""
    source = policy.key
    if isinstance(source, BodyField):
        sent = _member(request, body, source.name)
        key = str(sent) if type(sent) in (str, int) else None
    elif isinstance(source, FormField):
        sent = key = read_field(request, body, source.name)
    else:
        sent = request.headers.get(source.name)
        key = None if sent is None else _header_key(sent, source)
    if sent is not None and (key is None or not re.fullmatch(policy.key_pattern, key)):
        raise policy.error("malformed", f"Send one key in {source}: {policy.key_format}.")
    return key


def _member(request: Request, body: Body, name: str) -> object:
    if not body.is_json:
        return None
    try:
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
    # WSGI hands over a header's bytes as Latin-1.
    value = (
        value.strip(" \t").encode("latin-1", "backslashreplace").decode(errors="surrogateescape")
    )
    if header.quoted and value.startswith('"'):
        quoted = _QUOTED.fullmatch(value)
        return _ESCAPE.sub(r"\1", quoted[1]) if quoted else None
    # Servers join repeated headers with commas, so a bare comma cannot be told from two keys.
    return None if "," in value else value
