"""Decides who may use the console, and whether a form came from one of its pages."""

import secrets
from collections.abc import Callable

from flask import current_app, request, session

from .error_page import ErrorPage

Authorize = Callable[[], object]

_OPERATOR = "flask_idem.console.operator"
_TOKEN = "idempotency_console_token"


def check_access(authorize: Authorize) -> None:
    """Refuse the request unless ``authorize`` names an operator and any POST has its CSRF token."""
    name = current_app.ensure_sync(authorize)()
    if not isinstance(name, str) or not name:
        raise ErrorPage(
            403, "You may not use this console", "Sign in as an operator and try again."
        )
    request.environ[_OPERATOR] = str(name)  # A Markup would not be escaped.
    if request.method == "POST" and not _has_token():
        raise out_of_date()


def out_of_date() -> ErrorPage:
    advice = "Nothing was changed. Open the page again. The console needs cookies."
    return ErrorPage(400, "This form is out of date", advice, request.base_url)


def operator() -> str | None:
    """Return the name that ``authorize`` gave for this request, if it gave one."""
    return request.environ.get(_OPERATOR)


def token() -> str:
    """Return the random text that belongs to this operator's session."""
    return str(session.setdefault(_TOKEN, secrets.token_urlsafe()))


def token_fields() -> dict[str, str]:
    """Return the hidden fields that a form needs to pass the CSRF checks."""
    fields = {_TOKEN: token()}
    # Flask-WTF's CSRFProtect checks every POST of the app before we see it.
    if "csrf" in current_app.extensions and (name := current_app.config.get("WTF_CSRF_FIELD_NAME")):
        from flask_wtf.csrf import generate_csrf

        fields[name] = generate_csrf()
    return fields


def _has_token() -> bool:
    expected, sent = session.get(_TOKEN, ""), request.form.get(_TOKEN, "")
    return bool(expected) and secrets.compare_digest(expected.encode(), sent.encode())
