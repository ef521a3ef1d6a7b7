"""Defines ``Send``, which gives one test request a key and records what becomes of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from flask import Flask, current_app, g, has_app_context, request, request_started

from ..config.terms import Mode
from ..policies import Header, Policy
from ..routing.routes import ROUTES, Route, describe, routes_of
from ..signals import Outcome, outcome_reached
from ..storage.records import Record, State
from ..wire.forms import FORM_TYPES
from ..wire.negotiation import policy_for
from .keys import add_browser_cookie, add_key
from .timing import Timing
from .write_log import WriteLog

HEADER_ON_FORM = (
    "A form post was given its key in a header, which a browser's form cannot send. If a browser"
    " posts it, the route needs policies.FORM or HEADER_OR_FORM"
)

current_send: ContextVar["Send | None"] = ContextVar("send", default=None)


class Send:
    """Adds a key to one request, and records its route, its outcome and its writes.

    Make the request inside ``watching()``. The key is added after routing, because the route's
    policy says where it goes. WSGI middleware therefore does not see it.
    """

    def __init__(self, app: Flask, key: str) -> None:
        self._app = app
        self._key = key
        self._records: list[Record] = []
        self._writes = WriteLog()
        self._has_started = False
        #: The method and the URL rule, if one matched.
        self.name: str | None = None
        self.route: Route | None = None
        #: The policy that applies to this request, if the route reads a key.
        self.policy: Policy | None = None
        self.is_exempt = False
        self.is_keyed = False
        #: The request's media type, if its key is in a header that we added.
        self._media_type_if_header_added: str | None = None
        self.outcome: Outcome | None = None
        self.status: int | None = None
        self.error: Exception | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Apply this send to the first request that the block makes."""
        with ExitStack() as exits:
            exits.callback(current_send.reset, current_send.set(self))
            exits.enter_context(request_started.connected_to(self._on_start, self._app))
            exits.enter_context(outcome_reached.connected_to(self._on_outcome, self._app))
            exits.enter_context(self._writes.watching())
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
            routes, endpoint = routes_of(app), request.url_rule.endpoint
            self.route = routes.find(app, endpoint, request.method)
            self.is_exempt = not self.route and routes.is_exempt(app, endpoint, request.method)
        if self.route and self.route.terms.reads_key:
            self.policy = policy = policy_for(request, self.route.terms.policy)
            if isinstance(policy.key, Header) and policy.key.name not in request.headers:
                self._media_type_if_header_added = request.mimetype
            self.is_keyed = add_key(request.environ, policy, self._key) and self.route.terms.stores
            if self.is_keyed and policy.caller_is_browser:
                add_browser_cookie(request)

    def _on_outcome(self, _app: Flask, outcome: Outcome) -> None:
        if current_send.get() is self and outcome.route == self.name:
            self.outcome = outcome

    @property
    def kind(self) -> str | None:
        """The outcome's kind, or ``None`` if the request never reached the guard."""
        return self.outcome.kind if self.outcome else None

    @property
    def tables(self) -> list[str]:
        """The names of the tables that the request wrote to."""
        return self._writes.tables

    @property
    def has_header_on_form(self) -> bool:
        """Whether we put the key in a header of a form post, which a browser could not do.

        A post with no content type that is answered with a redirect counts as a form post.
        """
        if self.route is None or self.route.terms.policy.for_forms:
            return False
        is_redirected = self.outcome is not None and self.outcome.status in (302, 303)
        media_type = self._media_type_if_header_added
        return self.is_keyed and (media_type in FORM_TYPES or (media_type == "" and is_redirected))

    @property
    def timing(self) -> Timing | None:
        """When the request's writes committed, or ``None`` if this send does not show that."""
        if self.route is None or self.outcome is None:
            return None
        states = {r.state for r in self._records if r.id.hex() == self.outcome.record_id}
        if State.UNKNOWN in states:
            is_case_first = self.route.terms.mode is Mode.AT_MOST_ONCE
            return Timing.CASE_FIRST if is_case_first else Timing.BEFORE_RESPONSE
        if State.STEPS in states:
            return Timing.IN_STEPS
        return Timing.WITH_RESPONSE if self.kind == "completed" and self.tables else None

    @staticmethod
    def note_record(record: Record) -> None:
        """Tell the current send of a record that has committed."""
        if send := current_send.get():
            send._records.append(record)


def is_app_context_pushed(app: Flask) -> bool:
    """Return whether the test has pushed this app's context, which its requests then share.

    pytest-flask does that for every test.
    """
    return has_app_context() and current_app.extensions is app.extensions


def shared_globals(app: Flask) -> dict[str, Any]:
    """Return the live contents of the ``g`` that the test shares with its requests, if any."""
    return vars(g._get_current_object()) if is_app_context_pushed(app) else {}


@contextmanager
def swapping_globals(shared: dict[str, Any], earlier: dict[str, Any]) -> Iterator[None]:
    """Give a shared ``g`` its ``earlier`` contents during the block, and then restore it.

    A real retry would not find what the first request left in ``g``, such as its user. The test may
    still expect to find that afterwards.
    """
    later = shared.copy()
    shared.clear()
    shared.update(earlier)
    try:
        yield
    finally:
        shared.clear()
        shared.update(later)
