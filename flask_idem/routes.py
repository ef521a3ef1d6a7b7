"""Which of an app's routes are guarded, and with which options."""

from collections.abc import Iterator
from typing import NamedTuple

from flask import Flask, Request
from flask.sansio.scaffold import Scaffold
from werkzeug.routing import Rule

from .options import Options, Route
from .settings import Settings
from .views import (
    Decoration,
    View,
    check_decorator_is_not_above_the_route,
    check_nothing_is_skipped,
    check_schema_is_inside,
    decorations_of,
    is_exempt,
    views_of,
)

GUARDED_METHODS = frozenset({"POST", "PUT", "PATCH", "DELETE"})

#: The attribute under which an app or a blueprint keeps its ``Protection``.
PROTECTED = "_idempotency_protected"
#: In ``app.extensions``: each blueprint's ``Protection`` as it stood when it joined this app.
REGISTERED = "idempotency.blueprints"


class Protection(NamedTuple):
    """One call of ``protect``: the defaults of the extension that made it, and its options."""

    defaults: Options
    options: Options


class Routes:
    def __init__(self, defaults: Options, settings: Settings) -> None:
        self._defaults = defaults
        self._settings = settings
        self._known: dict[tuple[str, str], Route | None] = {}

    def find(self, app: Flask, endpoint: str, method: str) -> Route | None:
        if (endpoint, method) not in self._known:
            self._known[endpoint, method] = self._resolve(app, endpoint, method)
        return self._known[endpoint, method]

    def of_decorator(self, app: Flask, request: Request, decoration: Decoration) -> Route:
        endpoint = request.endpoint or ""
        route = self.find(app, endpoint, request.method)
        if route is not None and decoration in route.decorations:
            return route
        # Hidden by another wrapper, or applied anew for each request, so it is not remembered.
        options, _ = self._inherited(app, endpoint)
        return Route.resolve(options | decoration.options, self._settings, [decoration])

    def is_exempt(self, app: Flask, endpoint: str, method: str) -> bool:
        return any(map(is_exempt, [*views_of(app, endpoint, method), *_scaffolds(app, endpoint)]))

    def _resolve(self, app: Flask, endpoint: str, method: str) -> Route | None:
        views: list[View] = views_of(app, endpoint, method)
        options, hooked = self._inherited(app, endpoint)
        if decorations := decorations_of(views):
            check_schema_is_inside(endpoint, views)
            for decoration in decorations:
                options = options | decoration.options
            return Route.resolve(options, self._settings, decorations)
        check_decorator_is_not_above_the_route(endpoint, views)
        if not views or not hooked or any(map(is_exempt, views)):
            return None
        if not options.get("skip_decorators"):
            check_nothing_is_skipped(endpoint, views)
        return Route.resolve(options, self._settings, [])

    def _inherited(self, app: Flask, endpoint: str) -> tuple[Options, bool]:
        """The options of the app and its blueprints, and whether their hooks cover the endpoint."""
        options, hooked = self._defaults, False
        for scaffold in _scaffolds(app, endpoint):
            own = app.extensions[REGISTERED].get(scaffold) or getattr(scaffold, PROTECTED, None)
            if is_exempt(scaffold):
                hooked = False
            elif own is not None:
                if own.defaults is not self._defaults:
                    options = options | own.defaults
                options, hooked = options | own.options, True
        return options, hooked


def describe(request: Request) -> str:
    """The method and the URL rule, which hold none of the caller's text."""
    return f"{request.method} {request.url_rule}"


def write_routes(app: Flask) -> Iterator[tuple[Rule, str]]:
    for rule in app.url_map.iter_rules():
        for method in sorted(GUARDED_METHODS.intersection(rule.methods or GUARDED_METHODS)):
            yield rule, method


def _scaffolds(app: Flask, endpoint: str) -> list[Scaffold]:
    """The app, then each blueprint down to the endpoint's own."""
    parts = endpoint.split(".")
    names = (".".join(parts[:length]) for length in range(1, len(parts)))
    return [app, *(app.blueprints[name] for name in names if name in app.blueprints)]
