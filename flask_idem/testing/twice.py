"""Sends each guarded write twice, as a client does when its first response is lost."""

from collections.abc import Collection, Generator, Iterable
from contextlib import ExitStack, closing, suppress
from functools import partial
from io import BytesIO
from typing import Any
from unittest.mock import patch
from uuid import uuid4

import pytest
from flask import Flask, Response, request, request_started
from werkzeug.test import run_wsgi_app

from ..errors import UsageError
from ..routing.routes import GUARDED_METHODS, ROUTES, routes_of, write_routes
from ..signals import Outcome, outcome_reached
from .database import shared_globals
from .keys import Environ, peek_body
from .send import Send, current_send, reporting_commits
from .summary import Entry, summarise

_NAME = "idem-twice"
#: The environ key through which ``with client:`` keeps a request's context.
_PRESERVE_CONTEXT = "werkzeug.debug.preserve_context"


class TwiceHooks:
    """Sends each test's writes twice, collects the verdicts and prints the summary.

    It patches every Flask app beneath the test client, which sees only the second response, and so
    never stores the first one's cookies or follows its redirect. Under pytest-xdist, each worker
    passes what it has collected to the controller.
    """

    def __init__(self, ignored_tables: Collection[str]) -> None:
        self._ignored = ignored_tables
        self._entries: list[Entry] = []
        #: The guarded routes of each app that has served a request, and those whose view ran.
        self._guarded: set[str] = set()
        self._reached: set[str] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        """Wrap a test's setup, call or teardown, so that the writes of fixtures count too."""
        self._test, earlier = item.nodeid, len(self._entries)
        apps, self._call = set[Flask](), Flask.__call__

        def call_twice(app: Flask, environ: Environ, start_response: Any) -> Iterable[bytes]:
            # Leave a real server's requests alone: reading the body early could block on a client.
            is_from_test_client = "SERVER_SOFTWARE" not in environ and current_send.get() is None
            if not is_from_test_client or environ.get("REQUEST_METHOD") not in GUARDED_METHODS:
                return self._call(app, environ, start_response)
            body, status, headers = self._send_twice(app, environ)
            start_response(status, headers.to_wsgi_list())
            return body  # type: ignore[no-any-return]

        try:
            with ExitStack() as exits:
                exits.enter_context(request_started.connected_to(lambda app, **_: apps.add(app)))
                exits.enter_context(outcome_reached.connected_to(self._note_outcome))
                if not item.get_closest_marker("idem_once"):
                    exits.enter_context(patch.object(Flask, "__call__", call_twice))
                    exits.enter_context(request_started.connected_to(self._note_other_request))
                    exits.enter_context(reporting_commits())
                return (yield)
        finally:
            for app in list(apps):
                self._add_routes(app)
            # pytest shows this section if the test fails, which the second send may explain.
            item.add_report_section("verdicts", _NAME, "\n".join(map(str, self._entries[earlier:])))

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    def _send_twice(self, app: Flask, environ: Environ) -> Any:
        """Send a request, and again if it has a key. Return the last body, status and headers."""
        key, body, shared = str(uuid4()), peek_body(environ), shared_globals(app)
        first, second, earlier = Send(app, key, self._ignored), None, shared.copy()

        def run(send: Send, **changes: object) -> Any:
            with send.watching():
                again = environ | changes | {"wsgi.input": BytesIO(body)}
                chunks, status, headers = run_wsgi_app(partial(self._call, app), again)
                send.response = Response(chunks, status, headers.copy())
                if send.is_keyed:  # A streamed view has not finished until it is read and closed.
                    with closing(send.response):
                        chunks = [send.response.get_data()]
                return chunks, status, headers

        def preserve_unless_resent(context: object) -> None:
            if not first.is_keyed:
                environ[_PRESERVE_CONTEXT](context)

        once = {_PRESERVE_CONTEXT: preserve_unless_resent} if _PRESERVE_CONTEXT in environ else {}
        try:
            answer = run(first, **once)
            if not first.is_keyed:
                return answer
            # A real retry would not find what the first left in ``g``, but the test may expect to.
            with patch.dict(shared, earlier, clear=True):
                return run(second := Send(app, key, self._ignored))
        finally:
            if first.name:
                self._entries.append(Entry.of(self._test, first, second))

    def _note_other_request(self, app: Flask, **_: object) -> None:
        """Count a write that has come through a real server, or that the test dispatches itself."""
        if current_send.get() is None and request.method in GUARDED_METHODS and request.url_rule:
            (send := Send(app, "")).find_route()
            self._entries.append(Entry.of(self._test, send, None))

    def _note_outcome(self, _app: Flask, outcome: Outcome) -> None:
        if outcome.kind in ("completed", "refused", "failed", "unprotected", "ignored"):
            self._reached.add(outcome.route)

    def _add_routes(self, app: Flask) -> None:
        for rule, method in write_routes(app) if ROUTES in app.extensions else ():
            if (name := f"{method} {rule.rule}") not in self._guarded:
                with suppress(UsageError):  # The app reports its own mistakes.
                    route = routes_of(app).check(app, rule.endpoint, method)
                    if route and route.terms.stores:
                        self._guarded.add(name)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[_NAME] = [tuple(entry) for entry in self._entries], self._guarded, self._reached

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        # A worker that crashed has no output.
        entries, guarded, reached = getattr(node, "workeroutput", {}).get(_NAME, ((), (), ()))
        self._entries += map(Entry._make, entries)
        self._guarded.update(guarded)
        self._reached.update(reached)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section(_NAME)
        if not self._entries:
            terminalreporter.line("No write to a Flask app was seen, outside idem_once tests.")
        sections = list(summarise(self._entries))
        if missed := sorted(self._guarded - self._reached):
            listed = missed if terminalreporter.verbosity > 0 else ["Pass -v to list them."]
            title = f"Guarded, but no test was seen to reach the view: {len(missed)}"
            sections.insert(0, (title, listed))
        for heading, lines in sections:
            terminalreporter.line(heading, bold=True)
            for line in lines:
                terminalreporter.line(f"  {line}")
