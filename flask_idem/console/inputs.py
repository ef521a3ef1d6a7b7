"""Turns what an operator typed into arguments, or raises ``BadInput``."""

from datetime import datetime
from typing import Any, get_args

from flask import request

from ..errors import CaseKindName, UsageError
from ..operations.arguments import headers_of, json_body
from ..storage.identity import parse_id
from .error_page import BadInput

KINDS: tuple[str, ...] = get_args(CaseKindName)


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


def caller() -> tuple[str, ...] | None:
    """Return the caller, which is typed with one line for each part of the scope."""
    lines = (text("caller") or "").strip("\n")
    return tuple(lines.split("\n")) if lines else None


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
        return parse_id(value).hex()
    except ValueError:
        raise BadInput("id", "An id is 64 hexadecimal digits.") from None


def decision() -> dict[str, Any]:
    """Return the keyword arguments of ``Idempotency.resolve`` for the action in the form."""
    match text("action"):
        case "free":
            return {"free": True}
        case "discard":
            return {"discard": True}
        case "answer":
            return {"status": _status(), "body": _body(), "headers": _headers()}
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
