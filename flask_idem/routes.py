"""Which of an app's routes are guarded, and with which options."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from flask import Flask, Request
from flask.sansio.scaffold import Scaffold
from werkzeug.routing import Rule

from .errors import UsageError
from .options import Options, Route
from .settings import Settings

View = Callable[..., Any]

GUARDED_METHODS = frozenset({"POST", "PUT", "PATCH", "DELETE"})

# Marks on views, which functools.wraps carries outwards, and on apps and blueprints.
DECORATED = "_idempotent"
EXEMPT = "_idempotency_exempt"
PROTECTED = "_idempotency_protected"
#: In ``app.extensions``: each blueprint's options as they stood when it joined this app.
REGISTERED = "idempotency.blueprints"

#: Wrappers that decide nothing about access that ``scope`` does not, by where they are defined.
_SKIPPABLE = ("flask_smorest.", "webargs.", "flask_login.utils.login_required.", "flask.views.")


class Routes:
    def __init__(self, defaults: Options, settings: Settings) -> None:
        self._defaults = defaults
        self._settings = settings
        self._known: dict[tuple[str, str, View | None], Route | None] = {}

    def find(
        self, app: Flask, endpoint: str, method: str, decorated: View | None = None
    ) -> Route | None:
        """``decorated`` is for the decorator, which knows itself even if others hide its mark."""
        key = endpoint, method, decorated
        if key not in self._known:
            self._known[key] = self._resolve(app, *key)
        return self._known[key]

    def _resolve(
        self, app: Flask, endpoint: str, method: str, decorated: View | None
    ) -> Route | None:
        views = _views(app, endpoint, method)
        scaffolds = _scaffolds(app, endpoint)
        options = self._defaults
        hooked = False
        for scaffold in scaffolds:
            own = app.extensions.get(REGISTERED, {}).get(
                scaffold, getattr(scaffold, PROTECTED, None)
            )
            if hasattr(scaffold, EXEMPT):
                hooked = False
            elif own is not None:
                options, hooked = options | own, True
        decorated = decorated or next((view for view in views if hasattr(view, DECORATED)), None)
        if decorated is not None:
            _check_schema_is_inside(endpoint, views, decorated)
            options = options | getattr(decorated, DECORATED).options
            return Route.resolve("decorator", options, self._settings)
        classes = [getattr(view, "view_class", None) for view in views]
        if not views or not hooked or any(hasattr(view, EXEMPT) for view in [*views, *classes]):
            return None
        if not options.get("skip_decorators"):
            _check_nothing_is_skipped(endpoint, views)
        return Route.resolve("hooks", options, self._settings)


class Decoration:
    """What ``@idempotent`` was given, and what was beneath it."""

    def __init__(self, options: Options, view: View) -> None:
        self.options = options
        self.has_schema_inside = _has_response_schema(view)


def describe(request: Request) -> str:
    """The method and the URL rule, which hold none of the caller's text."""
    return f"{request.method} {request.url_rule}"


def write_routes(app: Flask) -> Iterator[tuple[Rule, str]]:
    for rule in app.url_map.iter_rules():
        for method in sorted(GUARDED_METHODS & set(rule.methods or ())):
            yield rule, method


def _views(app: Flask, endpoint: str, method: str) -> list[View]:
    """The endpoint's function and, for a class-based view, the method that it dispatches to."""
    view = app.view_functions.get(endpoint)
    view_class = getattr(view, "view_class", None)
    names = ("dispatch_request", method.lower())
    return list(filter(None, [view, *(getattr(view_class, name, None) for name in names)]))


def _scaffolds(app: Flask, endpoint: str) -> list[Scaffold]:
    """The app, then each blueprint down to the endpoint's own."""
    parts = endpoint.split(".")
    names = (".".join(parts[:length]) for length in range(1, len(parts)))
    return [app, *(app.blueprints[name] for name in names if name in app.blueprints)]


def _check_nothing_is_skipped(endpoint: str, views: list[View]) -> None:
    for view in views:
        while hasattr(view, "__wrapped__"):
            # wraps() has overwritten the wrapper's own name and module, but not its code's.
            name = type(view).__qualname__
            if inspect.isfunction(view):
                name = f"{view.__globals__.get('__name__')}.{view.__code__.co_qualname}"
            if not name.startswith(_SKIPPABLE):
                raise UsageError(
                    f"A replay under protect() would skip {name.partition('.<locals>')[0]}, which"
                    f" decorates {endpoint}. Put @idempotent beneath it. If it checks nothing that"
                    " scope does not, pass skip_decorators=True to protect() instead."
                )
            view = view.__wrapped__


def _check_schema_is_inside(endpoint: str, views: list[View], decorated: View) -> None:
    decoration: Decoration = getattr(decorated, DECORATED)
    marked = [view for view in views if getattr(view, DECORATED, None) is decoration]
    if not decoration.has_schema_inside and any(map(_has_response_schema, marked)):
        raise UsageError(
            f"Move @idempotent above @blp.response on {endpoint}. Beneath it, we would send and"
            " store the fields that the schema hides."
        )


def _has_response_schema(view: View) -> bool:
    return bool(getattr(view, "_apidoc", {}).get("success_status_codes"))
