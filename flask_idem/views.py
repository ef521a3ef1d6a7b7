"""Our marks on view functions, and the ways in which decorators can be stacked wrongly."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from flask import Flask

from .errors import UsageError
from .options import Options

View = Callable[..., Any]

# functools.wraps carries these attributes outwards.
DECORATED = "_idempotent"
EXEMPT = "_idempotency_exempt"

#: Wrappers that decide nothing about access that ``scope`` does not, by where they are defined.
_SKIPPABLE = ("flask_smorest.", "webargs.", "flask_login.utils.login_required.", "flask.views.")


class Decoration:
    """What one ``@idempotent`` was given, and what was beneath it."""

    def __init__(self, options: Options, view: View) -> None:
        self.options = options
        self.has_schema_inside = _has_response_schema(view)


def views_of(app: Flask, endpoint: str, method: str) -> list[View]:
    """The endpoint's function and, for a class-based view, the methods that it dispatches to."""
    view = app.view_functions.get(endpoint)
    view_class = getattr(view, "view_class", None)
    names = ("dispatch_request", method.lower())
    return list(filter(None, [view, *(getattr(view_class, name, None) for name in names)]))


def decorations_of(views: list[View]) -> list[Decoration]:
    """From the outermost to the innermost."""
    return [getattr(view, DECORATED) for view in views if hasattr(view, DECORATED)]


def is_exempt(target: object) -> bool:
    return hasattr(target, EXEMPT) or hasattr(getattr(target, "view_class", None), EXEMPT)


def check_nothing_is_skipped(endpoint: str, views: list[View]) -> None:
    for view in views:
        while inner := _wrapped_by(view):
            # wraps() has overwritten the wrapper's own name and module, but not its code's.
            name = type(view).__qualname__
            if inspect.isfunction(view):
                name = f"{view.__globals__.get('__name__')}.{view.__code__.co_qualname}"
            if not name.startswith(_SKIPPABLE):
                raise UsageError(
                    f"A replay under protect() would skip {name.partition('.<locals>')[0]}, which"
                    f" decorates {endpoint}. Put @idempotent beneath it, and see that it uses"
                    " functools.wraps. If it checks nothing that scope does not, pass"
                    " skip_decorators=True to protect() instead."
                )
            view = inner


def check_schema_is_inside(endpoint: str, views: list[View]) -> None:
    for view in filter(_has_response_schema, views):
        if hasattr(view, DECORATED) and not getattr(view, DECORATED).has_schema_inside:
            raise UsageError(
                f"Move @idempotent above @blp.response on {endpoint}. Beneath it, we would send"
                " and store the fields that the schema hides."
            )


def check_decorator_is_not_above_the_route(endpoint: str, views: list[View]) -> None:
    for view in filter(inspect.isfunction, views):
        # In that case the view's name in its module is our wrapper, which Flask never saw.
        named = getattr(inspect.getmodule(view), view.__name__, None)
        if named and hasattr(named, DECORATED) and inspect.unwrap(named) is inspect.unwrap(view):
            raise UsageError(
                f"Move @idempotent beneath the route decorator of {endpoint}. Above it, it"
                " protects nothing."
            )


def _wrapped_by(view: View) -> Any:
    if hasattr(view, "__wrapped__") or not inspect.isfunction(view):
        return getattr(view, "__wrapped__", None)
    # A decorator without wraps() has to copy the name by hand, or endpoints would collide.
    for cell in view.__closure__ or ():
        with suppress(ValueError):
            inner = cell.cell_contents
            if inner is not view and inspect.isfunction(inner) and inner.__name__ == view.__name__:
                return inner if view.__code__.co_name != view.__name__ else None
    return None


def _has_response_schema(view: View) -> bool:
    return bool(getattr(view, "_apidoc", {}).get("success_status_codes"))
