"""Browser forms: rendering the key, reading it back, and the cookie that tells browsers apart."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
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

#: These two are in the request's own ``vars``.
SUBMISSION = "idempotency_submission"
_IS_ADDRESSED = "idempotency_is_addressed"
_HIDDEN = Markup('<input type="hidden" name="{}" value="{}">')
_BROWSER_ID = re.compile(r"[A-Za-z0-9_-]{22,64}")
#: A field is cut off here. No key is as long, so one that has been cut is still malformed.
_FIELD_BYTES = 4096
#: One for each of the WTForms forms that a page may nest. Every field is compared with each.
_MAX_CSRF_TOKENS = 32


class Submission(NamedTuple):
    """The form that the view is running for. ``routing/shown_again.py`` explains its use."""

    name: str
    key: str
    #: The receipts of the pages that have shown this form again. The last is this answer's.
    shown_on: list[str]
    has_written_nothing: Callable[[], bool]


def offer_field_to_templates() -> dict[str, object]:
    """As a global, for macros too. At set-up that would fix Jinja's options before the app has."""
    current_app.jinja_env.globals.setdefault("idempotency_field", idempotency_field)
    return {}


def idempotency_field(name: str = FORM.key.name) -> Markup:
    """Render the hidden field of a form whose view has ``policy=FORM``.

    It holds a new key, unless the form is being shown again by a view that has written nothing.

    :param name: The field's name, if the policy's ``FormField`` has another than the usual one.
    """
    return _HIDDEN.format(name, issue_key(name)) + shown_on_field(name)


def issue_key(name: str) -> str:
    """Return the key for the field ``name`` of the page that is being rendered."""
    if has_request_context():
        address_to_browser()
    submission = _shown_again(name)
    return submission.key if submission else token_urlsafe(16)


def shown_on_field(name: str) -> Markup:
    """Render the field that goes with a key that is kept. With a new key there is none."""
    submission = _shown_again(name)
    return _HIDDEN.format(SHOWN_ON, ".".join(submission.shown_on)) if submission else Markup()


def _shown_again(name: str) -> Submission | None:
    submission: Submission | None = vars(request).get(SUBMISSION) if has_request_context() else None
    is_kept = submission and submission.name == name and submission.has_written_nothing()
    return submission if is_kept else None


# The browser


def browser_of(request: Request) -> str | None:
    sent = request.cookies.get(BROWSER_COOKIE, "")
    return sent if _BROWSER_ID.fullmatch(sent) else None


def address_to_browser() -> None:
    """Make the response one for this browser alone, which gets its cookie if it has none."""
    vars(request)[_IS_ADDRESSED] = True
    request_finished.connect(_finish)  # It comes after the app's hooks and the session's Vary.


def _finish(_app: Flask, response: Response, **_: object) -> None:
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
    """The first, since a page that nests two forms has a key for each."""
    with body.rewound() as file:
        return next((value for field, value in _fields(request, file) if field == name), None)


def read_shown_on(request: Request, body: Body) -> list[str]:
    """Return the receipts of the pages that have shown this form again."""
    return parse_receipts(read_field(request, body, SHOWN_ON) or "")


def csrf_fields(request: Request, body: Body) -> list[str]:
    """The names of the CSRF tokens that were sent. WTForms puts a form's prefix before them."""
    token = current_app.config.get("WTF_CSRF_FIELD_NAME", "csrf_token")
    with body.rewound() as file:
        names = (name for name, _ in _fields(request, file) if f"-{name}".endswith(f"-{token}"))
        return list(islice(names, _MAX_CSRF_TOKENS))


def _fields(request: Request, file: IO[bytes]) -> Iterator[tuple[str, str]]:
    # Not request.form: that uses the body up, under limits that the view may yet raise for itself.
    if request.mimetype == "multipart/form-data":
        return _multipart_fields(request, file)
    return islice(map(_decode_pair, _encoded_pairs(file)), multipart.MAX_FORM_PARTS)


def _encoded_pairs(file: IO[bytes]) -> Iterator[bytes]:
    unfinished = b""
    while chunk := file.read(CHUNK):
        *pairs, unfinished = (unfinished[:_FIELD_BYTES] + chunk).split(b"&")
        yield from pairs
    yield unfinished


def _decode_pair(pair: bytes) -> tuple[str, str]:
    name, _, value = pair[:_FIELD_BYTES].decode(errors="replace").partition("=")
    return unquote_plus(name), unquote_plus(value)


def _multipart_fields(request: Request, file: IO[bytes]) -> Iterator[tuple[str, str]]:
    with suppress(ValueError):  # A malformed form has no more fields.
        for part, content in multipart.parts(request, file):
            if isinstance(part, Field):
                value = b""
                for chunk in content:
                    value += chunk[: _FIELD_BYTES - len(value)]
                yield part.name or "", value.decode(errors="replace")
