"""Defines our exceptions, and the formats in which errors are sent to clients."""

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
    """Raised when the app is set up, or a view is written, in a way that cannot be protected.

    The message says how to fix it.
    """


class GiveUp(Exception):
    """Raise this in a task that can never succeed, so that it is not tried again.

    The task becomes a recovery case at once, and the case shows the exception's message.
    """


@dataclass(frozen=True)
class ErrorFormat:
    """Describes how a policy's errors are written in a response.

    :param content_type: The response's ``Content-Type``.
    :param body: A function that builds the body from an ``IdempotencyError``. A mapping is sent as
        JSON, and a string is sent as it is.
    :param schema: The JSON Schema of the body, for OpenAPI documents.
    :param retry_header: The name of a header that tells the client whether to retry, with ``true``
        or ``false``.
    """

    content_type: str
    body: Callable[["IdempotencyError"], Mapping[str, Any] | str]
    schema: Mapping[str, Any]
    retry_header: str | None = None


class IdempotencyError(HTTPException):
    """An error that the guard sends in place of the view's response, such as for a missing key.

    Register an error handler for this class to render it your own way. ``Policy.error`` builds one.

    :param reason: Which error this is. It is the name of the policy's ``Problem`` field.
    :param status: The HTTP status, which becomes the ``code`` attribute.
    :param error_code: The machine-readable code, such as ``IDEMPOTENCY_KEY_REUSED``.
    :param detail: An explanation for the client's developer, which becomes ``description``.
    :param error_format: How the response is written.
    :param problem_type: The URI of the error's documentation.
    :param challenge: The ``WWW-Authenticate`` header, which is sent only with a 401.
    :param first_status: The status of the first response, when that cannot be replayed.
    :param location: The ``Location`` of the first response, when that cannot be replayed.
    :ivar retryable: Whether the client should send the same request again.
    :ivar headers: The response's headers, apart from ``Content-Type``.
    :ivar link: ``location`` if it is relative or http(s), and so safe to link to, or else ``None``.
    """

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
#: The heading and the advice of each HTML error page. Visitors do not know what a key is.
_PAGE_TEXTS: dict[Reason, tuple[str, str]] = {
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
        "We cannot show you what came of it. Please check with us before you fill it in again.",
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


def _problem_body(error: IdempotencyError) -> dict[str, Any]:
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


def _stripe_body(error: IdempotencyError) -> dict[str, Any]:
    kind = _STRIPE_TYPES.get(error.reason, "invalid_request_error")
    return {"error": {"type": kind, "code": error.error_code, "message": error.description}}


def _page_body(error: IdempotencyError) -> str:
    heading, advice = _PAGE_TEXTS[error.reason]
    link = _LINK.format(error.link) if error.link else ""
    return _PAGE.format(
        heading=heading, advice=advice, link=link, code=error.error_code, detail=error.description
    )


def _object_schema(**types: str) -> dict[str, Any]:
    properties = {name: {"type": json_type} for name, json_type in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


PROBLEM_JSON = ErrorFormat(
    "application/problem+json",
    _problem_body,
    _object_schema(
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
    _stripe_body,
    {
        "type": "object",
        "properties": {"error": _object_schema(type="string", code="string", message="string")},
    },
    retry_header="Stripe-Should-Retry",
)

HTML_PAGE = ErrorFormat("text/html; charset=utf-8", _page_body, {"type": "string"})
