"""The marks that ``@idempotent`` and ``exempt`` leave on views."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from ..config.options import Options

View = Callable[..., Any]

# functools.wraps carries these attributes outwards.
DECORATION = "_idempotent"
_EXEMPT = "_idempotency_exempt"
_EXEMPT_METHODS = "_idempotency_exempt_methods"

#: Like a mark on a view, an exempt name holds for every app that has such an endpoint.
_exempt_endpoints: set[str] = set()


@dataclass(eq=False)
class Decoration:
    """What one ``@idempotent`` was given."""

    options: Options


def mark_exempt(target: object) -> None:
    if isinstance(target, str):
        _exempt_endpoints.add(target)
    elif isinstance(target, MethodType):
        # A bound method takes no attributes, and its function is shared with other instances.
        vars(target.__self__).setdefault(_EXEMPT_METHODS, set()).add(target.__name__)
    else:
        setattr(target, _EXEMPT, True)


def is_exempt(target: object) -> bool:
    if isinstance(target, str):
        return target in _exempt_endpoints
    owner = getattr(target, "__self__", getattr(target, "view_class", None))
    return (
        hasattr(target, _EXEMPT)
        or hasattr(owner, _EXEMPT)
        or getattr(target, "__name__", None) in getattr(owner, _EXEMPT_METHODS, ())
    )
