"""Defines ``Send``, which gives one test request a key and records what becomes of it."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from enum import StrEnum
from unittest.mock import patch

from flask import Flask, request, request_started, request_tearing_down
from werkzeug.wrappers import Response

from ..commits.journal import Journal
from ..commits.record_writer import RecordWriter
from ..config.terms import Mode
from ..policies import Header, Policy
from ..routing.routes import ROUTES, Route, describe, routes_of
from ..signals import Outcome, outcome_reached
from ..storage.records import Record, State, Written
from ..wire.forms import FORM_TYPES
from ..wire.negotiation import policy_for
from .database import is_commit_replaced, is_in_test_transaction, stand_in_for_teardown
from .keys import add_browser_cookie, add_key
from .write_log import WriteLog

HEADER_ON_FORM = (
    "A form post was given its key in a header, which a browser's form cannot send. If a browser"
    " posts it, the route needs policies.FORM or HEADER_OR_FORM"
)

current_send: ContextVar["Send | None"] = ContextVar("send", default=None)


class Timing(StrEnum):
    """Says when a view's writes committed, which decides what a crash would have left.

    The members go from safest to riskiest. If a view's runs differ, the riskiest is reported.
    """

    WITH_RESPONSE = "A real commit carried the response, so a crash would leave no case"
    IN_STEPS = "Writes committed in steps, so a retry after a crash would resume"
    NOT_KNOWN = "What a crash would leave is not known, since no real commit was seen to show it"
    CASE_FIRST = "The route has atomic=False, so a crash in its view would leave a recovery case"
    BEFORE_RESPONSE = (
        "Writes committed before the response, so a crash in between would leave a recovery case"
    )


class Send:
    """Adds a key to one request, and records its route, its outcome and its writes.

    Make the request inside ``watching()``. The key is added after routing, because the route's
    policy says where it goes. WSGI middleware therefore does not see it.
    """

    #: The method and the URL rule, if one matched.
    name: str | None = None
    route: Route | None = None
    #: The policy that applies to this request, if the route reads a key.
    policy: Policy | None = None
    outcome: Outcome | None = None
    response: Response | None = None
    error: Exception | None = None
    is_exempt = is_keyed = _has_started = _are_commits_real = False
    #: The request's media type, if its key is in a header that we added.
    _media_type_if_header_added: str | None = None

    def __init__(self, app: Flask, key: str, ignored_tables: Collection[str] = ()) -> None:
        self._app, self._key = app, key
        self._drop_changes = stand_in_for_teardown(app)
        self.writes = WriteLog(ignored_tables)
        #: The id of each record that has committed, with what that says of a crash.
        self.timings: set[tuple[str, Timing]] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Apply this send to the first request that the block makes."""
        with ExitStack() as exits:
            exits.callback(current_send.reset, current_send.set(self))
            exits.enter_context(request_started.connected_to(self._on_start, self._app))
            exits.enter_context(outcome_reached.connected_to(self._on_outcome, self._app))
            exits.enter_context(self.writes.watching())
            exits.enter_context(request_tearing_down.connected_to(self._on_teardown, self._app))
            try:
                yield
            except Exception as error:
                self.error = error
                raise

    def find_route(self) -> None:
        """Note the name and the guard of the current request's route."""
        self.name = describe(request) if request.url_rule else None
        if request.url_rule and ROUTES in self._app.extensions:
            where = self._app, request.url_rule.endpoint, request.method
            self.route = routes_of(self._app).find(*where)
            self.is_exempt = not self.route and routes_of(self._app).is_exempt(*where)

    def _on_start(self, _app: Flask, **_: object) -> None:
        if current_send.get() is not self or self._has_started:
            return  # It is another thread's request, or one that this request has made.
        self._has_started = True
        self.find_route()
        if self.route and self.route.terms.reads_key:
            self.policy = policy = policy_for(request, self.route.terms.policy)
            if isinstance(policy.key, Header) and policy.key.name not in request.headers:
                self._media_type_if_header_added = request.mimetype
            self.is_keyed = add_key(request.environ, policy, self._key) and self.route.terms.stores
            if self.is_keyed and policy.caller_is_browser:
                add_browser_cookie(request)

    def _on_outcome(self, app: Flask, outcome: Outcome) -> None:
        if current_send.get() is self and outcome.route == self.name:
            self.outcome = outcome
            self._are_commits_real = not (is_commit_replaced(app) or is_in_test_transaction(app))

    def _on_teardown(self, _app: Flask, **_: object) -> None:
        # Before the attempt ends, since on SQLite its key may be freed in that same transaction.
        if current_send.get() is self and self.is_keyed and describe(request) == self.name:
            self._drop_changes()

    @property
    def kind(self) -> str | None:
        """The outcome's kind, or ``None`` if the request never reached the guard."""
        return self.outcome.kind if self.outcome else None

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
        """When the request's writes committed, or ``None`` if it gave no occasion to find out."""
        if self.route is None or self.outcome is None:
            return None
        seen = [timing for timing in Timing if (self.outcome.record_id, timing) in self.timings]
        if Timing.BEFORE_RESPONSE in seen:
            return Timing.CASE_FIRST if self.route.terms.mode is Mode.AT_MOST_ONCE else seen[-1]
        # Where commits are not real, the app may have meant to make one that would open a case.
        if seen and self._are_commits_real:
            return seen[-1]
        may_have_written = self.writes.tables() or not self._are_commits_real
        return Timing.NOT_KNOWN if self.kind == "completed" and may_have_written else None


@contextmanager
def reporting_commits() -> Iterator[None]:
    """Tell the current send of each version of a key's record that commits during the block."""
    confirm, committed = RecordWriter.confirm, Journal.committed

    def report(record: Record, timing: Timing) -> None:
        if send := current_send.get():
            send.timings.add((record.id.hex(), timing))

    def on_record(writer: RecordWriter, record: Record) -> None:
        confirm(writer, record)
        if record.state in (State.UNKNOWN, State.STEPS):
            is_step = record.state == State.STEPS
            report(record, Timing.IN_STEPS if is_step else Timing.BEFORE_RESPONSE)

    def on_commit(journal: Journal, written: Written, carried: Record | None = None) -> None:
        if carried and carried is journal.outcome:  # A thread may have written before it.
            report(carried, Timing.BEFORE_RESPONSE if journal.has_written else Timing.WITH_RESPONSE)
        committed(journal, written, carried)

    on_commits = patch.object(Journal, "committed", on_commit)
    with patch.object(RecordWriter, "confirm", on_record), on_commits:
        yield
