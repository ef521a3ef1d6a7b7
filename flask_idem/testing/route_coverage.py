"""Keeps track of the guarded routes whose views a test suite never runs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flask import Flask, request_started

from ..errors import UsageError
from ..routing.routes import ROUTES, routes_of, write_routes
from ..signals import Outcome, outcome_reached

#: The kinds of outcome in which the view has run.
_VIEW_RAN = ("completed", "refused", "failed", "unprotected")


class RouteCoverage:
    """Collects the guarded routes of every app that serves a request, and those whose view ran.

    A route is named by its method and URL rule.
    """

    def __init__(self) -> None:
        self.guarded: set[str] = set()
        self.reached: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        apps: set[Flask] = set()

        def on_start(app: Flask, **_: object) -> None:
            apps.add(app)

        try:
            with request_started.connected_to(on_start), outcome_reached.connected_to(self._note):
                yield
        finally:
            for app in list(apps):
                if ROUTES in app.extensions:
                    self._add_routes(app)

    def _note(self, _app: Flask, outcome: Outcome) -> None:
        if outcome.kind in _VIEW_RAN:
            self.reached.add(outcome.route)

    def _add_routes(self, app: Flask) -> None:
        for rule, method in write_routes(app):
            if (name := f"{method} {rule.rule}") not in self.guarded:
                with suppress(UsageError):  # The app reports its own mistakes.
                    route = routes_of(app).check(app, rule.endpoint, method)
                    if route and route.terms.stores:
                        self.guarded.add(name)
