"""``@idempotent`` and ``@exempt``."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from flask import Flask

from .config.options import Options, check_options
from .errors import UsageError
from .routing.gate import enter_decorated_gate
from .routing.marks import DECORATION, Decoration, View, exempt_endpoint, mark_exempt
from .routing.placement import gated

T = TypeVar("T")


@overload
def idempotent(view: View, /) -> View: ...
@overload
def idempotent(**options: Unpack[Options]) -> Callable[[View], View]: ...
def idempotent(view: View | None = None, /, **options: Unpack[Options]) -> Any:
    """Make a view safe to retry. Decorators above this one run on replays too."""
    if view is not None and not options:
        return _decorate(_BARE, view)
    decoration = Decoration(check_options(options))
    decorator = partial(_decorate, decoration)
    setattr(decorator, DECORATION, decoration)
    return decorator if view is None else decorator(view)


_BARE = Decoration({})
setattr(idempotent, DECORATION, _BARE)


def _decorate(decoration: Decoration, view: View) -> View:
    if not callable(view) or inspect.isclass(view):
        raise UsageError(
            "@idempotent takes a function, and options by keyword. In a class-based view, put it"
            " on a method or in `decorators`."
        )
    gate = gated(view, partial(enter_decorated_gate, decoration))
    setattr(gate, DECORATION, decoration)
    return gate


def exempt(target: T, *, app: Flask | None = None) -> T:
    """Keep a view, a view class, a blueprint or a named endpoint out of ``protect()``.

    That holds in every app which has it, unless an endpoint's name is given with its ``app``.
    """
    if isinstance(target, str) and isinstance(app, Flask | None):
        exempt_endpoint(target, app)
    elif app is None and (callable(target) or hasattr(target, "__dict__")):
        mark_exempt(target)
    else:
        raise UsageError(
            "exempt() takes one view, view class, blueprint or endpoint name. Only a name takes"
            " app=, which is a Flask app."
        )
    return target


mark_exempt(exempt)  # So that it shows in a list of decorators that are applied for each request.
