"""Defines ``StandIn``, which takes the place of a callable without its holder noticing."""

from collections.abc import Callable
from types import MethodType
from typing import Any

_own = object.__getattribute__


class StandIn:
    """Calls ``call``, and in every other way passes for ``original``.

    A decorator may look its function up in a table of permissions, or read an attribute that was
    set on it later. So this equals the original, has its hash and forwards every attribute. Only
    ``is``, ``id()`` and ``type()`` tell the two apart.
    """

    # As a slot, ``__call__`` takes no frame of its own. Every request of the app comes through one.
    __slots__ = ("__call__", "__weakref__", "original")
    __call__: Callable[..., Any]

    def __init__(self, original: Callable[..., Any], call: Callable[..., Any]) -> None:
        object.__setattr__(self, "original", original)
        object.__setattr__(self, "__call__", call)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_bound = instance is not None and hasattr(type(original_of(self)), "__get__")
        return MethodType(self, instance) if is_bound else self

    def __getattribute__(self, name: str) -> Any:
        # The original's own would lead past us, and would refuse to be copied.
        is_ours = name in ("__call__", "__get__", "__reduce_ex__")
        return _own(self, name) if is_ours else getattr(original_of(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(original_of(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(original_of(self), name)

    def __eq__(self, other: object) -> bool:
        return bool(original_of(self) == original_of(other))

    def __hash__(self) -> int:
        return hash(original_of(self))

    def __repr__(self) -> str:
        return repr(original_of(self))

    def __reduce_ex__(self, protocol: object) -> str:
        return str(getattr(self, "__qualname__", ""))  # Like a function, it is its own copy.


def original_of(value: Any) -> Any:
    """Return what ``value`` stands in for, or else ``value`` itself."""
    return _own(value, "original") if type(value) is StandIn else value
