"""Helpers for an app's own tests."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .check import Report, check_endpoint
    from .database import expire_keys, run_tasks

__all__ = ["Report", "check_endpoint", "expire_keys", "run_tasks"]

_HOMES = {
    "Report": ".check",
    "check_endpoint": ".check",
    "expire_keys": ".database",
    "run_tasks": ".database",
}


def __getattr__(name: str) -> object:
    """Every pytest run imports this package for its plugin, and most need nothing else of it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
