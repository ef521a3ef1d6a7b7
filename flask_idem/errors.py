"""The two kinds of error: one for the API's callers, one for its developers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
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
]
RETRYABLE: frozenset[Reason] = frozenset({"in_progress", "unavailable"})


class UsageError(RuntimeError):
    """The app is set up or written in a way that we cannot protect. The message names the fix."""


@dataclass(frozen=True)
class ErrorFormat:
    """How a policy writes its errors on the wire."""

    content_type: str
    body: Callable[["IdempotencyError"], Mapping[str, Any]]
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
        first_status: int | None = None,
        location: str | None = None,
    ) -> None:
        super().__init__(detail)
        self.code = status
        self.reason = reason
        self.error_code = error_code
        self.retryable = reason in RETRYABLE
        self.first_status = first_status
        self.headers = {"Retry-After": "1"} if self.retryable else {}
        if error_format.retry_header:
            self.headers[error_format.retry_header] = str(self.retryable).lower()
        if location:
            self.headers["Location"] = location
        self._format = error_format

    def get_body(self, environ: Any = None, scope: Any = None) -> str:
        return msgspec.json.encode(self._format.body(self)).decode()

    def get_headers(self, environ: Any = None, scope: Any = None) -> list[tuple[str, str]]:
        return [("Content-Type", self._format.content_type), *self.headers.items()]


_STRIPE_TYPES: dict[Reason, str] = {
    "unauthenticated": "authentication_error",
    "in_progress": "idempotency_error",
    "reused": "idempotency_error",
    "outcome_unknown": "api_error",
    "unavailable": "api_error",
}


def _problem(error: IdempotencyError) -> dict[str, Any]:
    problem = {
        "type": "about:blank",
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
