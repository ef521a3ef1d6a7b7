"""The error bodies that the built-in policies send."""

from typing import Any

from .errors import ErrorFormat, IdempotencyError, Reason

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
