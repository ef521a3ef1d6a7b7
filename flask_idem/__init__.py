"""Retry-safe writes for Flask and SQLAlchemy."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import policies
    from .decorators import exempt, idempotent
    from .errors import GiveUp, IdempotencyError, UsageError
    from .extension import Idempotency
    from .lifecycle.domain_keys import Once
    from .lifecycle.handle import attempt
    from .operations.cases import RecoveryCase
    from .operations.history import HistoryEntry
    from .operations.keys import KeyRecord, OnceRecord
    from .operations.removal import Erased
    from .operations.tasks import PendingTask
    from .signals import OpenedCase, Outcome, case_opened, outcome_reached
    from .tasks.task import Task

__all__ = [
    "Erased",
    "GiveUp",
    "HistoryEntry",
    "Idempotency",
    "IdempotencyError",
    "KeyRecord",
    "Once",
    "OnceRecord",
    "OpenedCase",
    "Outcome",
    "PendingTask",
    "RecoveryCase",
    "Task",
    "UsageError",
    "attempt",
    "case_opened",
    "exempt",
    "idempotent",
    "outcome_reached",
    "policies",
]

#: Each public name is defined in one of these modules, or imported by one.
_MODULES = ".decorators", ".errors", ".extension", ".lifecycle.handle", ".signals"


def __getattr__(name: str) -> object:
    """Import a public name when it is first used.

    pytest imports this package to load our plugin. That must not import Flask, because an app's
    tests may have yet to apply gevent's patches.
    """
    if name == "policies":
        return import_module(".policies", __name__)
    for module in _MODULES if name in __all__ else ():
        if name in (names := vars(import_module(module, __name__))):
            return globals().setdefault(name, names[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
