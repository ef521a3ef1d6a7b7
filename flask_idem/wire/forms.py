"""Renders a form's key, reads it back, and sets the cookie that tells browsers apart."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from secrets import token_urlsafe
from typing import IO, NamedTuple
from urllib.parse import unquote_plus

from flask import (
    Flask,
    Request,
    Response,
    current_app,
    has_request_context,
    request,
    request_finished,
)
from markupsafe import Markup
from werkzeug.http import parse_list_header
from werkzeug.sansio.multipart import Field

from ..policies import FORM
from . import multipart
from .body import CHUNK, Body
from .cookies import own_cookie
from .receipts import parse_receipts

BROWSER_COOKIE = "idempotency_browser"
FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")
#: The second hidden field of a form that is shown again.
SHOWN_ON = "idempotency_shown_on"

#: These three are keys of the request's own ``vars``.
SUBMISSION = "idempotency_submission"
_IS_ADDRESSED = "idempotency_is_addressed"
_HIDDEN_FIELDS = "idempotency_hidden_fields"
_INPUT = Markup('<input type="hidden" name="{}" value="{}">')
_BROWSER_ID = re.compile(r"[A-Za-z0-9_-]{22,64}")
#: A field is cut off here. No key is as long, so one that has been cut is still malformed.
_FIELD_BYTES = 4096
#: A page may nest several WTForms forms. There is a limit, as every name is compared with each.
_MAX_CSRF_TOKENS = 32

#: Tells by its name whether a field is wanted.
_Filter = Callable[[str], bool]


class Submission(NamedTuple):
    """The form that the view is running for. ``routing/shown_again.py`` explains its use."""

    name: str
    key: str
    #: The receipts of the pages that have shown this form again. The last is this answer's.
    shown_on: list[str]
    has_written_nothing: Callable[[], bool]


@dataclass(slots=True)
class _HiddenFields:
    """The fields of a submitted form that are left out of its fingerprint."""

    shown_on: str | None = None
    csrf_names: list[str] = field(default_factory=list)


def offer_field_to_templates() -> dict[str, object]:
    """Make ``idempotency_field`` a Jinja global, which macros can see too.

    This waits for the first render. At set-up it would create the Jinja environment before the app
    has chosen its options.
    """
    current_app.jinja_env.globals.setdefault("idempotency_field", idempotency_field)
    return {}


def idempotency_field(name: str = FORM.key.name) -> Markup:
    """Render the hidden field of a form whose view has ``policy=FORM``.

    It holds a new key, unless the form is being shown again by a view that has written nothing.

    :param name: The field's name, if the policy's ``FormField`` has another than the usual one.
    """
    return _INPUT.format(name, issue_key(name)) + shown_on_field(name)


def issue_key(name: str) -> str:
    """Return the key for the field ``name`` of the page that is being rendered."""
    if has_request_context():
        address_to_browser()
    submission = _shown_again(name)
    return submission.key if submission else token_urlsafe(16)


def shown_on_field(name: str) -> Markup:
    """Render the list of receipts for a form that keeps its key, and nothing for any other."""
    submission = _shown_again(name)
    return _INPUT.format(SHOWN_ON, ".".join(submission.shown_on)) if submission else Markup()


def _shown_again(name: str) -> Submission | None:
    submission: Submission | None = vars(request).get(SUBMISSION) if has_request_context() else None
    is_kept = submission and submission.name == name and submission.has_written_nothing()
    return submission if is_kept else None


# The browser


def browser_of(request: Request) -> str | None:
    """Return the id in the browser's cookie, or ``None`` if it is missing or malformed."""
    sent = request.cookies.get(BROWSER_COOKIE, "")
    return sent if _BROWSER_ID.fullmatch(sent) else None


def address_to_browser() -> None:
    """Keep the response out of shared caches, and give the browser its cookie if it has none."""
    vars(request)[_IS_ADDRESSED] = True
    # This signal comes after the app's hooks, and after the session has set Vary.
    request_finished.connect(_set_browser_headers)


def _set_browser_headers(_app: Flask, response: Response, **_: object) -> None:
    if _IS_ADDRESSED not in vars(request):
        return
    _keep_for_history_only(response)
    # A browser withholds its cookie from another site's POST, and a new one would replace it.
    is_withheld = request.method == "POST" and request.headers.get("Sec-Fetch-Site") == "cross-site"
    if not (browser_of(request) or is_withheld):
        response.headers.add("Set-Cookie", own_cookie(BROWSER_COOKIE, token_urlsafe(16)))


def _keep_for_history_only(response: Response) -> None:
    # A shared cache would give many visitors one cookie, and the browser's own cache would give
    # the next visit a used key.
    control = response.cache_control
    for directive in ("public", "s-maxage", "immutable", "stale-while-revalidate"):
        control.pop(directive, None)
    control.private, control.max_age = True, 0
    # Back must show the key that was sent. Once a login or a flash has changed the cookies, a page
    # that varies by them is fetched again, and the browser puts the old values beside a new key.
    varies_by = parse_list_header(",".join(response.headers.getlist("Vary")))
    response.vary = [name for name in varies_by if name.lower() != "cookie"]


# The submitted form


def read_field(request: Request, body: Body, name: str) -> str | None:
    """Return the first field of this name. A page that nests two forms sends a key for each."""
    with body.rewound() as file:
        return next((value for _, value in _fields(request, file, name.__eq__)), None)


def read_shown_on(request: Request, body: Body) -> list[str]:
    """Return the receipts of the pages that have shown this form again."""
    return parse_receipts(_hidden_fields(request, body).shown_on or "")


def csrf_fields(request: Request, body: Body) -> list[str]:
    """Return the names of the CSRF tokens that were sent."""
    return _hidden_fields(request, body).csrf_names


def _hidden_fields(request: Request, body: Body) -> _HiddenFields:
    """Search the form once for each request, since the search has to read all of it."""
    found: _HiddenFields | None = vars(request).get(_HIDDEN_FIELDS)
    if found is not None:
        return found
    token = current_app.config.get("WTF_CSRF_FIELD_NAME", "csrf_token")
    prefixed = f"-{token}"  # WTForms puts a form's prefix before the name.

    def is_wanted(name: str) -> bool:
        return name in (SHOWN_ON, token) or name.endswith(prefixed)

    found = _HiddenFields()
    with body.rewound() as file:
        for name, value in _fields(request, file, is_wanted):
            if name != SHOWN_ON and len(found.csrf_names) < _MAX_CSRF_TOKENS:
                found.csrf_names.append(name)
            elif name == SHOWN_ON and found.shown_on is None:
                found.shown_on = value
    vars(request)[_HIDDEN_FIELDS] = found
    return found


def _fields(request: Request, file: IO[bytes], is_wanted: _Filter) -> Iterator[tuple[str, str]]:
    # request.form would use the body up, under limits that the view may yet raise for itself.
    if request.mimetype == "multipart/form-data":
        return _multipart_fields(request, file, is_wanted)
    return _urlencoded_fields(file, is_wanted)


def _urlencoded_fields(file: IO[bytes], is_wanted: _Filter) -> Iterator[tuple[str, str]]:
    for pair in islice(_encoded_pairs(file), multipart.MAX_FORM_PARTS):
        name, _, value = pair[:_FIELD_BYTES].decode(errors="replace").partition("=")
        if is_wanted(name := unquote_plus(name)):
            yield name, unquote_plus(value)


def _encoded_pairs(file: IO[bytes]) -> Iterator[bytes]:
    unfinished = b""
    while chunk := file.read(CHUNK):
        *pairs, unfinished = (unfinished[:_FIELD_BYTES] + chunk).split(b"&")
        yield from pairs
    yield unfinished


def _multipart_fields(
    request: Request, file: IO[bytes], is_wanted: _Filter
) -> Iterator[tuple[str, str]]:
    with suppress(ValueError):  # A malformed form has no more fields.
        for part, content in multipart.parts(request, file):
            if isinstance(part, Field) and is_wanted(part.name or ""):
                value = b""
                for chunk in content:
                    value += chunk[: _FIELD_BYTES - len(value)]
                yield part.name or "", value.decode(errors="replace")
