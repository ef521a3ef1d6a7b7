"""Adds an idempotency key to a request that a test has built without one."""

import json
from io import BytesIO
from typing import Any
from urllib.parse import urlencode

from flask import Request
from werkzeug.wrappers import Request as BareRequest
from werkzeug.wsgi import get_content_length

from ..policies import BodyField, Header, Policy
from ..wire.forms import BROWSER_COOKIE, browser_of
from ..wire.paths import Paths

Environ = dict[str, Any]

_URL_ENCODED = "application/x-www-form-urlencoded"
_BROWSER = "the-browser-of-the-tests"


def peek_body(environ: Environ) -> bytes:
    """Read the request's body without consuming it.

    The original stream is rewound too, since a test client sends it again when it follows a 307.
    """
    stream = environ["wsgi.input"]
    length = -1 if environ.get("wsgi.input_terminated") else get_content_length(environ) or 0
    body: bytes = stream.read(length)
    if getattr(stream, "seekable", bool)():
        stream.seek(stream.tell() - len(body))
    environ["wsgi.input"] = BytesIO(body)
    return body


def add_browser_cookie(request: Request) -> None:
    """Add the browser cookie that the test would have if it had loaded the form's page first."""
    if not browser_of(request):
        cookies = f"{BROWSER_COOKIE}={_BROWSER}", request.environ.get("HTTP_COOKIE")
        request.environ["HTTP_COOKIE"] = "; ".join(filter(None, cookies))
        del request.cookies  # They were parsed and cached when the session was opened.


def add_key(environ: Environ, policy: Policy, key: str) -> bool:
    """Put ``key`` where the policy expects it, unless the request already has a key there.

    Return whether the request now has a key. A JSON list, for example, has no place for one.
    """
    source = policy.key
    if isinstance(source, Header):
        environ.setdefault(f"HTTP_{source.name.upper().replace('-', '_')}", key)
        return True
    body = peek_body(environ)
    if not (body or isinstance(source, BodyField) or environ.get("CONTENT_TYPE")):
        environ["CONTENT_TYPE"] = _URL_ENCODED  # A form that has only a button.
    request = BareRequest(environ | {"wsgi.input": BytesIO(body)}, populate_request=False)
    vars(request).update(max_form_parts=None, max_form_memory_size=None)  # The app sets limits.
    # The key is spliced in, so that every byte which the test chose is sent as it was.
    add = _add_member if isinstance(source, BodyField) else _add_field
    with request:
        keyed = add(request, body, source.name, key)
    if keyed is not None and keyed != body:
        environ.update({"wsgi.input": BytesIO(keyed), "CONTENT_LENGTH": str(len(keyed))})
    return keyed is not None


def _add_member(request: BareRequest, body: bytes, name: str, key: str) -> bytes | None:
    """Return the JSON body with the key as a member, or ``None`` if it is not an object."""
    document = request.get_json(silent=True)
    if not isinstance(document, dict):
        return None
    if name in document or ("." in name and any(Paths([name]).locate(document))):
        return body
    if "." in name:
        *parents, last = name.removeprefix("$.").split(".")
        holder = document
        for parent in parents:
            if not isinstance(holder := holder.setdefault(parent, {}), dict):
                return None
        holder[last] = key
        return json.dumps(document).encode()
    member = json.dumps({name: key})[:-1] + ("," if document else "")
    return body.replace(b"{", member.encode(), 1)


def _add_field(request: BareRequest, body: bytes, name: str, key: str) -> bytes | None:
    """Return the form body with the key as a field, or ``None`` if it is not a form."""
    if name in request.form:
        return body
    if request.mimetype == "multipart/form-data":
        boundary = f"--{request.mimetype_params.get('boundary')}"
        part = f'{boundary}\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{key}\r\n'
        return body.replace(boundary.encode(), (part + boundary).encode(), 1)
    if request.mimetype != _URL_ENCODED:
        return None
    return b"&".join(filter(None, [urlencode({name: key}).encode(), body]))
