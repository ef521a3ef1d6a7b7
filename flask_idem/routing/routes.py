"""Decides which of an app's routes are guarded, and with which options."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from flask import Flask, Request
from werkzeug.routing import Rule

from ..config.options import Options
from ..config.settings import Settings
from ..config.terms import Terms
from ..errors import UsageError
from ..lifecycle.runtime import check_set_up
from ..signals import log
from .marks import Decoration, View, is_exempt, is_exempt_endpoint, views_exempted_with
from .placement import Endpoint, Enter

GUARDED_METHODS = frozenset({"POST", "PUT", "PATCH", "DELETE"})

#: The attribute under which an app or a blueprint keeps its ``Protection``.
PROTECTED = "_idempotency_protected"
#: In ``app.extensions``: each blueprint's ``Protection`` as it stood when it joined this app.
REGISTERED = "idempotency.blueprints"
ROUTES = "idempotency.routes"


class Protection(NamedTuple):
    """One call of ``protect``: the defaults of the extension that made it, and its options."""

    defaults: Options
    options: Options


@dataclass(frozen=True, slots=True)
class Route:
    """Says how one method of one endpoint is guarded."""

    terms: Terms
    #: The ``@idempotent``s that make its gate. With none, ``protect()`` guards it.
    decorations: tuple[Decoration, ...] = ()
    #: The gate that ``protect()`` has placed. With none, its gate is outside the view.
    gate: View | None = None
    #: Why no keyed request can be served.
    fault: str | None = None
    #: Whether the fault is a mistake in the app's code, which should keep the app from starting.
    is_mistaken: bool = False


class Routes:
    """Works out how each of one app's routes is guarded, and caches the result."""

    def __init__(self, defaults: Options, settings: Settings, enter_placed_gate: Enter) -> None:
        self._defaults = defaults
        self._settings = settings
        self._enter_placed_gate = enter_placed_gate
        self._known: dict[tuple[str, str], Route | None] = {}
        self._reported: set[str] = set()

    def find(self, app: Flask, endpoint: str, method: str) -> Route | None:
        """Return the guarded route, or ``None``. Its first use places its gate.

        That waits for the first use because only then is the app sure to be complete.
        """
        try:
            return self._known[endpoint, method]
        except KeyError:
            pass
        route = self.check(app, endpoint, method)
        if route and not (
            route.decorations or route.fault or route.terms.options.get("skip_decorators")
        ):
            gate = Endpoint(app, endpoint, method).place_gate(self._enter_placed_gate)
            route = replace(route, gate=gate)
        self._known[endpoint, method] = route
        return route

    def check(self, app: Flask, endpoint: str, method: str) -> Route | None:
        """Return the route. Raise if its options conflict, and log once if it cannot be guarded."""
        route = self._resolve(app, endpoint, method)
        if route and route.fault:
            self._report(route.fault)
        return route

    def check_at_start_up(self, app: Flask, endpoint: str, method: str) -> None:
        self._known.pop((endpoint, method), None)  # A command or a test may have looked early.
        if (route := self.check(app, endpoint, method)) and route.is_mistaken:
            raise UsageError(route.fault)

    def _report(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            log.error("%s", message)

    def of_decoration(self, app: Flask, request: Request, decoration: Decoration) -> Route:
        """Build an uncached route for an ``@idempotent`` that is hidden, or applied per request."""
        options, _ = self._inherited(app, request.endpoint or "")
        return Route(Terms(options | decoration.options, self._settings), (decoration,))

    def is_exempt(self, app: Flask, endpoint: str, method: str) -> bool:
        return (
            any(map(is_exempt, _app_and_blueprints(app, endpoint)))
            or is_exempt_endpoint(endpoint, app)
            or Endpoint(app, endpoint, method).is_exempt()
        )

    def _resolve(self, app: Flask, name: str, method: str) -> Route | None:
        endpoint = Endpoint(app, name, method)
        options, is_protected = self._inherited(app, name)
        if decorations := endpoint.decorations():
            for decoration in decorations:
                options = options | decoration.options
            route = Route(Terms(options, self._settings), tuple(decorations))
            if any("recover" in inner.options for inner in decorations[1:]):
                fault = f"Pass recover= to the outermost @idempotent of {name}, which is its gate."
                return replace(route, fault=fault, is_mistaken=True)
            return route
        if misplaced := endpoint.decoration_above_the_route():
            fault = (
                f"Move @idempotent beneath the route decorator of {name}. Above it, it protects"
                " nothing."
            )
            terms = Terms(options | misplaced.options, self._settings)
            return Route(terms, fault=fault, is_mistaken=True)
        if not is_protected or name not in app.view_functions or endpoint.is_exempt():
            return None
        if len(views := views_exempted_with(name, endpoint.view_name)) > 1:
            self._report(
                f"exempt({name!r}) holds for every app, and so unguards different views:"
                f" {', '.join(views)}. Pass app= to say which app is meant."
            )
        if is_exempt_endpoint(name, app):
            return None
        terms = Terms(options, self._settings)
        if not options.get("skip_decorators") and (obstacle := endpoint.obstacle()):
            fault = (
                f"protect() cannot put its gate beneath {obstacle}, which decorates {name} or may"
                " do so. Keyed requests to it fail. Put @idempotent on the view itself, beneath any"
                " decorator. Or exempt the view, or pass skip_decorators=True if a replay may skip"
                " its decorators."
            )
            return Route(terms, fault=fault)
        return Route(terms)

    def _inherited(self, app: Flask, endpoint: str) -> tuple[Options, bool]:
        """Return the options of the app and blueprints, and whether they protect the endpoint."""
        options, is_protected = self._defaults, False
        for scaffold in _app_and_blueprints(app, endpoint):
            own = app.extensions[REGISTERED].get(scaffold) or getattr(scaffold, PROTECTED, None)
            if is_exempt(scaffold):
                is_protected = False
            elif own is not None:
                if own.defaults is not self._defaults:
                    options = options | own.defaults
                options, is_protected = options | own.options, True
        return options, is_protected


def routes_of(app: Flask) -> Routes:
    if ROUTES not in app.extensions:
        check_set_up(app)
    routes: Routes = app.extensions[ROUTES]
    return routes


def describe(request: Request) -> str:
    """Return the method and the URL rule, which are safe to log since no caller chose them."""
    return f"{request.method} {request.url_rule and request.url_rule.rule}"


def write_routes(app: Flask) -> Iterator[tuple[Rule, str]]:
    """Yield each URL rule with each of its write methods."""
    for rule in app.url_map.iter_rules():
        for method in sorted(GUARDED_METHODS.intersection(rule.methods or GUARDED_METHODS)):
            yield rule, method


def _app_and_blueprints(app: Flask, endpoint: str) -> list[object]:
    """Return the app, and then each blueprint down to the endpoint's own."""
    parts = endpoint.split(".")
    names = (".".join(parts[:length]) for length in range(1, len(parts)))
    return [app, *(app.blueprints[name] for name in names if name in app.blueprints)]
