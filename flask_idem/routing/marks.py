"""Sets and reads the marks that ``@idempotent`` and ``exempt`` leave on views."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from flask import Flask

from ..config.options import Options

View = Callable[..., Any]

# functools.wraps carries these attributes outwards.
DECORATION = "_idempotent"
_EXEMPT = "_idempotency_exempt"
_EXEMPT_METHODS = "_idempotency_exempt_methods"
#: The key of an app's exempt endpoints in ``app.extensions``.
_EXEMPT_ENDPOINTS = "idempotency.exempt"

#: Like a mark on a view, a name that is given with no app holds for every app.
_exempt_everywhere: set[str] = set()
#: Each endpoint name's views in all protected apps, to report a name that exempts several.
_views_named: defaultdict[str, set[str]] = defaultdict(set)


@dataclass(eq=False)
class Decoration:
    """Holds the options that one ``@idempotent`` was given."""

    options: Options


def mark_exempt(target: object) -> None:
    if isinstance(target, MethodType):
        # A bound method takes no attributes, and its function is shared with other instances.
        names = getattr(target.__self__, _EXEMPT_METHODS, ())
        setattr(target.__self__, _EXEMPT_METHODS, {*names, target.__name__})
    else:
        setattr(target, _EXEMPT, True)


def is_exempt(target: object) -> bool:
    owner = getattr(target, "__self__", getattr(target, "view_class", None))
    return (
        hasattr(target, _EXEMPT)
        or hasattr(owner, _EXEMPT)
        or getattr(target, "__name__", None) in getattr(owner, _EXEMPT_METHODS, ())
    )


def is_marked(view: object) -> bool:
    return hasattr(view, DECORATION) or is_exempt(view)


def exempt_endpoint(name: str, app: Flask | None) -> None:
    names = app.extensions.setdefault(_EXEMPT_ENDPOINTS, set()) if app else _exempt_everywhere
    names.add(name)


def is_exempt_endpoint(name: str, app: Flask) -> bool:
    return name in _exempt_everywhere or name in app.extensions.get(_EXEMPT_ENDPOINTS, ())


def views_exempted_with(name: str, view: str) -> list[str]:
    """Note that ``name`` is ``view`` in some app, and return all the views that it exempts."""
    views = _views_named[name]
    views.add(view)
    return sorted(views) if name in _exempt_everywhere else []
