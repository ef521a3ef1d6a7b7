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
        # The error handlers of flask-smorest and Flask-RESTful look here, and nowhere else.
        self.data = {**error_format.body(self), "message": detail, "headers": self.headers}
        self._format = error_format

    def get_body(self, environ: Any = None, scope: Any = None) -> str:
        return msgspec.json.encode(self._format.body(self)).decode()

    def get_headers(self, environ: Any = None, scope: Any = None) -> list[tuple[str, str]]:
        return [("Content-Type", self._format.content_type), *self.headers.items()]
