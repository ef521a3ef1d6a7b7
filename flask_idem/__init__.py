"""Retry-safe writes for Flask and SQLAlchemy: the write and its response commit together."""

from . import policies
from .attempts import attempt
from .decorators import exempt, idempotent
from .domain_keys import Once
from .errors import IdempotencyError, UsageError
from .extension import Idempotency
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
