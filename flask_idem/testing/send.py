"""One send of a request: given a key on its way in, and watched until it has been answered."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from flask import Flask, current_app, g, has_app_context, request, request_started

from ..routing.routes import ROUTES, Route, describe, routes_of
from ..signals import Outcome, outcome_reached
from .advice import Advice, advise
from .aftermath import Aftermath
from .keys import add_browser, add_key
from .statements import Writes

current_send: ContextVar["Send | None"] = ContextVar("send", default=None)


class Send:
    """The key is added once Flask has routed the request, so after any middleware."""

    def __init__(self, app: Flask, key: str, *, follows_calls: bool = False) -> None:
        self._app = app
        self._key = key
        self._follows_calls = follows_calls
        self._aftermath = Aftermath()
        self._writes = Writes()
        self._exits = ExitStack()
        self._has_started = False
        #: The method and the URL rule, if one matched.
        self.name: str | None = None
        self.route: Route | None = None
        self.is_keyed = False
        self.outcome: Outcome | None = None
        self.status: int | None = None
        self.error: Exception | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._exits as exits:
            exits.callback(current_send.reset, current_send.set(self))
            exits.enter_context(request_started.connected_to(self._on_start, self._app))
            exits.enter_context(outcome_reached.connected_to(self._on_outcome, self._app))
            exits.enter_context(self._writes.following())
            try:
                yield
            except Exception as error:
                self.error = error
                raise

    def _on_start(self, app: Flask, **_: object) -> None:
        if current_send.get() is not self or self._has_started:
            return  # It is another thread's request, or one that this request has made.
        self._has_started = True
        if request.url_rule is None:
            return
        self.name = describe(request)
        if ROUTES in app.extensions:
            self.route = routes_of(app).find(app, request.url_rule.endpoint, request.method)
        if self.route and self.route.terms.reads_key:
            policy = self.route.terms.policy
            self.is_keyed = add_key(request.environ, policy, self._key) and self.route.terms.stores
            if self.is_keyed and policy.caller_is_browser:
                add_browser(request)
        if self.is_keyed and self._follows_calls:
            self._exits.enter_context(self._aftermath.following())

    def _on_outcome(self, _app: Flask, outcome: Outcome) -> None:
        if current_send.get() is self and outcome.route == self.name:
            self.outcome = outcome

    @property
    def kind(self) -> str | None:
        """``None`` if the request was answered before it got to the guard."""
        return self.outcome.kind if self.outcome else None

    @property
    def tables(self) -> list[str]:
        return self._writes.tables

    @property
    def advice(self) -> Advice | None:
        """Only for a run that did its work, since any other shows little of the view."""
        has_worked = self._aftermath.has_committed or (self.kind == "completed" and self.tables)
        if self.route and self.is_keyed and (has_worked or not self._aftermath.is_followed):
            return advise(self.route.terms.mode, self._aftermath)
        return None


def has_own_context(app: Flask) -> bool:
    """Whether the test has pushed one, as pytest-flask does. Its requests then share it."""
    return has_app_context() and current_app.extensions is app.extensions


def shared_globals(app: Flask) -> dict[str, Any]:
    return vars(g._get_current_object()) if has_own_context(app) else {}


@contextmanager
def with_globals(shared: dict[str, Any], earlier: dict[str, Any]) -> Iterator[None]:
    """A retry must not find the user that its first send left in a shared ``g``. The test may."""
    later = shared.copy()
    shared.clear()
    shared.update(earlier)
    try:
        yield
    finally:
        shared.clear()
        shared.update(later)
