"""Provides helpers for an app's own tests, and the ``--idem-twice`` pytest plugin."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .check import Report, check_endpoint
    from .database import expire_keys, run_tasks

__all__ = ["Report", "check_endpoint", "expire_keys", "run_tasks"]


def __getattr__(name: str) -> object:
    """Import a helper when it is first used.

    Every pytest run imports this package to load the plugin, and most need nothing else from it.
    """
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".check" if name in ("Report", "check_endpoint") else ".database"
    return getattr(import_module(module, __name__), name)
