"""Retry-safe writes for Flask and SQLAlchemy."""

from . import policies
from .decorators import exempt, idempotent
from .errors import IdempotencyError, UsageError
from .extension import Idempotency
from .lifecycle.domain_keys import Once
from .lifecycle.handle import attempt
from .signals import Outcome, outcome_reached

__all__ = [
    "Idempotency",
    "IdempotencyError",
    "Once",
    "Outcome",
    "UsageError",
    "attempt",
    "exempt",
    "idempotent",
    "outcome_reached",
    "policies",
]
