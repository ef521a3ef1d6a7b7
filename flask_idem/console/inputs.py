"""Turns what an operator typed into arguments, or raises ``BadInput``."""

import re
from datetime import datetime
from typing import get_args

from flask import request
from werkzeug.wsgi import get_input_stream

from ..errors import CaseKindName, UsageError
from ..operations.arguments import headers_of, json_body
from ..operations.resolution import Decision, decide
from ..storage.identity import parse_id
from .error_page import BadInput

KINDS: tuple[str, ...] = get_args(CaseKindName)
#: Flask's own default limit for a form.
_FORM_BYTES = 500_000
#: What comes along unseen when a text is copied from a mail, a log or a header.
_SPACES = " \t\r\n\xa0\u200b\ufeff"
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"


def allow_long_forms() -> None:
    """Take a form that is longer than the app's limit, which is meant for its clients."""
    if request.method == "POST" and (request.max_content_length or _FORM_BYTES) < _FORM_BYTES:
        request.stream = get_input_stream(request.environ, max_content_length=_FORM_BYTES)


def text(field: str) -> str | None:
    """Return a field of the form or, for a GET, of the query. An empty one is ``None``."""
    value = (request.form if request.method == "POST" else request.args).get(field, "")
    if "\0" in value:
        raise BadInput(field, f"Remove the NUL character from “{field}”.")
    return value.replace("\r\n", "\n") or None


def required(field: str, advice: str) -> str:
    """Return a field's text, or raise ``BadInput`` with ``advice`` if it is blank."""
    value = text(field)
    if value is None or value.isspace():
        raise BadInput(field, advice)
    return value


def spellings(typed: str) -> list[str]:
    """List a text as it was typed, then without the spaces around it, then without the quotes."""
    return list(dict.fromkeys([typed, typed.strip(_SPACES), typed.strip(_SPACES + _QUOTES)]))


def callers(typed: str | None) -> list[tuple[str, ...]]:
    """List the callers that a text may mean, the exact one first. Each part has a line.

    The last guess reads a caller as the commands, Python or JSON print it.
    """
    lines = (typed or "").strip("\n").split("\n")
    printed = re.split("[,\n]", (typed or "").strip(_SPACES + "()[]"))
    guesses = [
        lines,
        [line.strip(_SPACES) for line in lines],
        *([part.strip(_SPACES + _QUOTES) for part in parts] for parts in (lines, printed)),
    ]
    return list(filter(None, dict.fromkeys(tuple(filter(None, parts)) for parts in guesses)))


def kind() -> str | None:
    if (value := text("kind")) not in (None, *KINDS):
        raise BadInput("kind", f"The kind is one of: {', '.join(KINDS)}.")
    return value


def time(field: str) -> datetime | None:
    value = text(field)
    try:
        return datetime.fromisoformat(value) if value else None
    except ValueError:
        raise BadInput(field, f"Write “{field}” as a time, such as 2027-01-31T09:00.") from None


def record_id(value: str) -> str:
    try:
        return parse_id(spellings(value)[-1]).hex()
    except ValueError:
        raise BadInput("id", "Give the whole id, which is 64 hexadecimal digits.") from None


def decision() -> Decision:
    """Return the decision that the form holds."""
    match action := text("action"):
        case "free" | "discard":
            return Decision(action)
        case "answer":
            return decide(False, False, _status(), _body(), _headers())
    raise BadInput("action", "Choose one of the actions on this page.")


def _status() -> int:
    try:
        return int(text("status") or "")
    except ValueError:
        raise BadInput("status", "The status is a number, such as 201.") from None


def _body() -> bytes | None:
    body = (text("body") or "").strip()
    try:
        return json_body(body) if body else None
    except UsageError as error:
        raise BadInput("body", str(error)) from None


def _headers() -> dict[str, str]:
    try:
        return headers_of((text("headers") or "").split("\n"))
    except UsageError as error:
        raise BadInput("headers", str(error)) from None
