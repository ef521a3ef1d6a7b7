"""The errors that the API's callers get, those that its developers get, and ``GiveUp``."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from markupsafe import Markup
from werkzeug.exceptions import HTTPException

Reason = Literal[
    "unauthenticated",
    "missing",
    "malformed",
    "bad_body",
    "body_too_large",
    "in_progress",
    "reused",
    "unavailable",
    "outcome_unknown",
    "not_stored",
    "already_sent",
]
CaseKindName = Literal["outcome unknown", "changed steps", "unfinished steps", "failed task"]
RETRYABLE: frozenset[Reason] = frozenset({"in_progress", "unavailable"})

#: A browser drops spaces and control characters from a link before it looks for the scheme.
_IGNORED_IN_LINKS = re.compile(r"[\x00-\x20]")
_OTHER_SCHEME = re.compile(r"(?!https?:)[^/?#]*:", re.IGNORECASE | re.ASCII)


class UsageError(RuntimeError):
    """The app is set up or written in a way that we cannot protect. The message names the fix."""


class GiveUp(Exception):
    """Raised by a task that can never succeed. It becomes a case at once, with this message."""


@dataclass(frozen=True)
class ErrorFormat:
    """How a policy writes its errors on the wire."""

    content_type: str
    #: A mapping is sent as JSON, and a string as it is.
    body: Callable[["IdempotencyError"], Mapping[str, Any] | str]
    #: The JSON Schema of ``body``'s result, for OpenAPI documents.
    schema: Mapping[str, Any]
    #: A header that says ``true`` or ``false`` to retrying.
    retry_header: str | None = None


class IdempotencyError(HTTPException):
    """An answer given in place of the view's. An error handler can render it another way."""

    def __init__(
        self,
        reason: Reason,
        status: int,
        error_code: str,
        detail: str,
        error_format: ErrorFormat,
        *,
        problem_type: str = "about:blank",
        challenge: str | None = None,
        first_status: int | None = None,
        location: str | None = None,
    ) -> None:
        super().__init__(detail)
        self.code = status
        self.reason = reason
        self.error_code = error_code
        self.problem_type = problem_type
        self.retryable = reason in RETRYABLE
        self.first_status = first_status
        #: Where the first answer led, if that is relative or http(s) and so safe to link to.
        self.link = location if location and _is_web_address(location) else None
        self.headers = {"Retry-After": "1"} if self.retryable else {}
        if error_format.retry_header:
            self.headers[error_format.retry_header] = str(self.retryable).lower()
        if challenge and status == 401:
            self.headers["WWW-Authenticate"] = challenge
        if location:
            self.headers["Location"] = location
        self._format = error_format

    def get_body(self, environ: Any = None, scope: Any = None) -> str:
        body = self._format.body(self)
        return body if isinstance(body, str) else msgspec.json.encode(body).decode()

    def get_headers(self, environ: Any = None, scope: Any = None) -> list[tuple[str, str]]:
        return [("Content-Type", self._format.content_type), *self.headers.items()]


def _is_web_address(location: str) -> bool:
    return not _OTHER_SCHEME.match(_IGNORED_IN_LINKS.sub("", location))


_STRIPE_TYPES: dict[Reason, str] = {
    "unauthenticated": "authentication_error",
    "in_progress": "idempotency_error",
    "reused": "idempotency_error",
    "outcome_unknown": "api_error",
    "unavailable": "api_error",
}

_OUT_OF_DATE = "This form is out of date", "Go back, reload the page and fill it in again."
#: A heading and advice, for a visitor who has never heard of a key.
_FOR_VISITORS: dict[Reason, tuple[str, str]] = {
    "unauthenticated": (
        "Please send the form again",
        "We did not recognise your browser, so we have not acted on this. Check that cookies are"
        " allowed for this site, then reload this page.",
    ),
    "missing": _OUT_OF_DATE,
    "malformed": _OUT_OF_DATE,
    "reused": _OUT_OF_DATE,
    "bad_body": ("The form did not arrive whole", "Go back and send it again."),
    "body_too_large": ("That is too much to send", "Go back and send less, or a smaller file."),
    "in_progress": (
        "We are still working on it",
        "Reload this page in a moment to see the result. Nothing will be done twice.",
    ),
    "unavailable": (
        "We cannot take this right now",
        "Reload this page in a moment to try again. Nothing will be done twice.",
    ),
    "outcome_unknown": (
        "This may already have gone through",
        "Something went wrong part of the way. Please check with us before you fill it in again.",
    ),
    "not_stored": (
        "You have already sent this form",
        "We cannot show you the result again. There is no need to send it a second time.",
    ),
    "already_sent": (
        "You have already sent this form",
        "We received it before, and nothing has been repeated. To send a new one, open the form"
        " afresh.",
    ),
}
_PAGE = Markup("""<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{heading}</title>
<body style="max-width: 36rem; margin: 4rem auto; padding: 0 1rem; font: 1rem/1.5 system-ui">
<h1>{heading}</h1>
<p>{advice}</p>{link}
<details><summary>Technical details</summary><code>{code}</code>: {detail}</details>
""")
_LINK = Markup('<p><a href="{}">See where it led the first time</a></p>')


def _problem(error: IdempotencyError) -> dict[str, Any]:
    problem = {
        "type": error.problem_type,
        "title": error.name,
        "status": error.code,
        "detail": error.description,
        "code": error.error_code,
        "retryable": error.retryable,
    }
    if error.first_status:
        problem["firstStatus"] = error.first_status
    return problem


def _stripe_error(error: IdempotencyError) -> dict[str, Any]:
    kind = _STRIPE_TYPES.get(error.reason, "invalid_request_error")
    return {"error": {"type": kind, "code": error.error_code, "message": error.description}}


def _page(error: IdempotencyError) -> str:
    heading, advice = _FOR_VISITORS[error.reason]
    link = _LINK.format(error.link) if error.link else ""
    return _PAGE.format(
        heading=heading, advice=advice, link=link, code=error.error_code, detail=error.description
    )


def _object_of(**types: str) -> dict[str, Any]:
    properties = {name: {"type": json_type} for name, json_type in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


PROBLEM_JSON = ErrorFormat(
    "application/problem+json",
    _problem,
    _object_of(
        type="string",
        title="string",
        status="integer",
        detail="string",
        code="string",
        retryable="boolean",
    ),
)

STRIPE_JSON = ErrorFormat(
    "application/json",
    _stripe_error,
    {
        "type": "object",
        "properties": {"error": _object_of(type="string", code="string", message="string")},
    },
    retry_header="Stripe-Should-Retry",
)

HTML_PAGE = ErrorFormat("text/html; charset=utf-8", _page, {"type": "string"})
