"""Provides helpers for an app's own tests, and the ``--idem-twice`` pytest plugin."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .check import Report, check_endpoint
    from .database import expire_keys, run_tasks

__all__ = ["Report", "check_endpoint", "expire_keys", "run_tasks"]

_MODULE_OF = {
    "Report": ".check",
    "check_endpoint": ".check",
    "expire_keys": ".database",
    "run_tasks": ".database",
}


def __getattr__(name: str) -> object:
    """Import a helper when it is first used.

    Every pytest run imports this package to load the plugin, and most need nothing else from it.
    """
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name], __name__), name)
