"""Defines ``check_endpoint``, which tests whether one route is safe to retry."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn
from unittest.mock import patch
from uuid import uuid4

from flask import Flask
from flask.testing import FlaskClient
from werkzeug.test import EnvironBuilder, TestResponse

from ..config.terms import Mode, Terms
from ..errors import UsageError
from ..lifecycle.runtime import runtime_of
from ..operations import resolution
from ..operations.history import Audit
from ..routing.routes import routes_of
from ..storage.records import Record, State
from .database import commit_fixtures, is_in_test_transaction, read_tables, shared_globals
from .keys import Environ
from .locks import LockCheck
from .send import HEADER_ON_FORM, Send, Timing, reporting_commits

_NO_WRITE_SEEN = (
    "The request succeeded, but no write was seen. If it makes any, they are out of this check's"
    " sight, and nothing here vouches for them."
)


@dataclass(frozen=True)
class Report:
    """Holds the result of a ``check_endpoint`` that passed. Print it to read the findings.

    :param findings: Sentences that say what was checked, and when the writes committed.
    :param response: The response to the request that succeeded.
    """

    findings: tuple[str, ...]
    response: TestResponse

    def __str__(self) -> str:
        return "\n".join(self.findings)


def check_endpoint(
    client: FlaskClient,
    path: str,
    *,
    method: str = "POST",
    changed: Mapping[str, Any] | None = None,
    ignore_tables: Collection[str] = (),
    **request: Any,
) -> Report:
    """Check that a route is safe to retry, by sending it one valid request four times.

    The first send is made to fail before its commit, and must leave no write. The second must
    succeed. The third must be replayed, and write nothing. The fourth is changed, and must be
    refused. With ``recover``, more sends fail after each commit in turn, and are retried. A send
    that does not apply to the route is skipped, and the report says so::

        report = check_endpoint(client, "/payments", json={"amount": 5})

    :param client: The app's test client.
    :param path: The URL to request.
    :param method: The HTTP method.
    :param changed: Arguments that override ``request`` for the changed request. The default changes
        the query string.
    :param ignore_tables: The names of tables that every request is meant to write to.
    :param request: Further arguments for ``client.open``. A key is added unless they have one.
    :raises AssertionError: If a check fails. The message explains what was found.
    """
    __tracebackhide__ = True
    probe = _Probe(client, {"path": path, "method": method, **request}, ignore_tables)
    with _with_first_cookies(client.application), reporting_commits():
        findings = [_check_failure(probe)]
        first = _check_success(probe)
        wrote = f"The request succeeded, and wrote to: {first.tables}."
        findings.append(wrote if first.tables else _NO_WRITE_SEEN)
        findings += _check_duplicate(probe, first), _check_change(probe, first.send, changed)
        if "recover" in probe.terms.options:
            findings.append(_check_recover(probe, first))
    # Take the riskiest timing of all the sends, since steps commit only in the one that fails.
    findings += [f"{timing}." for timing in Timing if timing in probe.timings][-1:]
    if first.send.has_header_on_form:
        findings.append(f"{HEADER_ON_FORM}.")
    assert first.response is not None
    return Report(tuple(findings), first.response)


def _check_failure(probe: "_Probe") -> str:
    """Fail the request before its commit, and check that it leaves no write outside its steps."""
    if probe.terms.mode is Mode.AT_MOST_ONCE:
        return "No failure was tried: with atomic=False it would open a recovery case."
    if is_in_test_transaction(probe.app):
        return "No failure was tried: inside the test's own transaction, no commit is real."
    with _failing_at_a_record(probe.app) as built:
        failed = probe.send(only_committed=True)
    if not built.failed:
        return "No failure was tried: the request reached neither a commit nor a stored answer."
    if not failed.tables:
        return "No write was seen to outlive a failure before the commit."
    if not built.states[State.STEPS]:
        probe.fail(
            f"a write to {failed.tables} escaped the transaction: it outlived a failure before the"
            " commit, so a retry may repeat it. Look for another engine, a thread, a"
            " before_request or after_request function, or attempt.outside_transaction(). If it is"
            " meant to be, pass ignore_tables."
        )
    return f"A failure after a step kept writes, perhaps not only steps', to: {failed.tables}."


def _check_success(probe: "_Probe") -> "_Result":
    """Check that the request succeeds and, with ``atomic=True``, releases no lock too early."""
    locks = LockCheck() if probe.terms.mode is Mode.ATOMIC else None
    with locks.watching() if locks else nullcontext():
        first = probe.send(keeps_globals=True)
    if first.send.kind != "completed" or first.status >= 400:
        probe.fail(f"the request should succeed, but {first}. Send one that is valid.")
    if locks and locks.released:
        probe.fail(
            f"it released {' and '.join(sorted(locks.released))} after its commit() and before the"
            " real commit, which atomic=True puts off until the response. The next holder of the"
            " lock might not see its writes."
        )
    return first


def _check_duplicate(probe: "_Probe", first: "_Result") -> str:
    """Check that the same request is now replayed, and writes nothing."""
    duplicate = probe.send()
    if duplicate.send.kind != "replayed" or duplicate.status != first.status:
        probe.fail(f"a duplicate should be replayed with status {first.status}, but {duplicate}.")
    if duplicate.tables:
        probe.fail(
            f"a replay wrote to {duplicate.tables}, though the view did not run. Look at"
            " before_request, after_request and teardown functions, and at decorators above"
            " @idempotent. If it is meant to be, pass ignore_tables."
        )
    return "A duplicate was replayed, and was not seen to write."


def _check_change(probe: "_Probe", first: Send, changed: Mapping[str, Any] | None) -> str:
    """Check that a different request with the same key is refused."""
    if first.policy and first.policy.changed_request_is_new:
        return "No changed request was tried: under this policy it would be a new operation."
    other = probe.send(**changed or {"environ_overrides": {"QUERY_STRING": "changed"}})
    if other.send.kind != "reused":
        probe.fail(f"a changed request should be refused, but {other}. Try passing changed=.")
    return "A changed request with the same key was refused."


def _check_recover(probe: "_Probe", first: "_Result") -> str:
    """Fail the request after each commit in turn, and check what ``recover`` tells its retry."""
    if is_in_test_transaction(probe.app):
        return "recover was not tried: inside the test's own transaction, no commit is real."
    retries: list[_Result] = []
    runtime, free = runtime_of(probe.app), resolution.Decision("free")
    while True:
        probe.key = str(uuid4())
        with _failing_at_a_record(probe.app, after_commits=len(retries) + 1) as built:
            probe.send()
        if not built.failed:
            break
        retries.append(probe.send())
        with probe.app.app_context(), suppress(UsageError):  # It may have been recovered.
            audit = Audit(runtime, "check_endpoint", "A test has caused this case.")
            resolution.resolve(runtime, audit, built.failed.hex(), None, {}, free)
    if not retries:
        return "recover was not tried: a send with a new key was not seen to leave a case."
    for number, retry in enumerate(retries[:-1], 1):
        if retry.send.kind == "recovered" and retry.status < 400:
            probe.fail(f"recover claims success after commit {number} of {len(retries)}: {retry}.")
    if retries[-1].shape != first.shape:
        probe.fail(
            f"after the last commit, recover should answer as the view does, but {retries[-1]}."
        )
    return "recover gave the view's status and fields after its last commit, and no success before."


class _InjectedFailure(Exception):
    """Raised on purpose inside the request that ``check_endpoint`` makes fail."""


@contextmanager
def _failing_at_a_record(app: Flask, *, after_commits: int = 0) -> Iterator["_Built"]:
    """Make a request fail just before a real commit or its outcome. Steps' commits do not count.

    A record is built before any write commits and before any outcome is stored, so the failure is
    raised there. With ``after_commits`` it is raised only once, so that the case can be written.
    """
    fence, built = runtime_of(app).store.fence, _Built()
    build = fence.build

    def build_or_fail(record_id: bytes, state: State, *args: Any, **kwargs: Any) -> Record:
        is_due = built.states[State.UNKNOWN] == after_commits
        if state in (State.UNKNOWN, State.DONE) and is_due and not (after_commits and built.failed):
            built.failed = record_id
            raise _InjectedFailure("check_endpoint fails this request on purpose.")
        built.states[state] += 1
        return build(record_id, state, *args, **kwargs)

    with patch.object(fence, "build", build_or_fail):
        yield built


@dataclass
class _Built:
    """Counts the records that a request has built, and names the one at which it was failed."""

    states: Counter[State] = field(default_factory=Counter)
    failed: bytes | None = None


@contextmanager
def _with_first_cookies(app: Flask) -> Iterator[None]:
    """Give every request the cookies of the first, as a client that got no response would."""
    wsgi_app = app.wsgi_app
    sent: list[str] = []

    def with_cookies(environ: Environ, start_response: Any) -> Any:
        sent.append(environ.get("HTTP_COOKIE", ""))
        return wsgi_app(environ | {"HTTP_COOKIE": sent[0]}, start_response)

    with patch.object(app, "wsgi_app", with_cookies):
        yield


@dataclass
class _Result:
    """Holds one send, its response and the tables that it changed."""

    send: Send
    response: TestResponse | None
    #: The names of the tables that changed, separated by commas.
    tables: str

    @property
    def status(self) -> int:
        """The response's status, or 500 if the request raised."""
        return self.response.status_code if self.response else 500

    @property
    def shape(self) -> object:
        """The response's status, and the names of its JSON fields."""
        body = self.response and self.response.get_json(silent=True)
        return self.status, set(body) if isinstance(body, dict) else None

    def __str__(self) -> str:
        if self.response is None:
            return f"it raised {self.send.error!r}"
        return f"it got {self.response.status}: {self.response.data[:200]!r}"


class _Probe:
    """Sends one request repeatedly with one key, and finds out what each send wrote."""

    def __init__(
        self, client: FlaskClient, request: dict[str, Any], ignored: Collection[str]
    ) -> None:
        self._client, self.app = client, client.application
        self._request, self._ignored = request, ignored
        if isinstance(request.get("data"), Mapping):
            # Encode the form once, because a file in it can be read only once.
            form = EnvironBuilder(data=request["data"], content_type=request.get("content_type"))
            encoded = form.get_request()
            self._request |= {"data": encoded.get_data(), "content_type": encoded.content_type}
        commit_fixtures(self.app)  # The injected failure would roll their rows back.
        self.terms = self._find_terms()
        self.timings: set[Timing | None] = set()
        self.key = str(uuid4())
        self._globals = shared_globals(self.app).copy()

    def _find_terms(self) -> Terms:
        where = {"path", "method", "base_url", "subdomain"}.intersection(self._request)
        request = self.app.test_request_context(**{k: self._request[k] for k in where}).request
        adapter = self.app.create_url_adapter(request)
        assert adapter is not None
        if not adapter.test():
            self.fail("no route matches.")
        route = routes_of(self.app).find(self.app, adapter.match()[0], request.method)
        if route and route.fault:
            self.fail(route.fault)
        if route is None or not route.terms.stores:
            self.fail(
                "no idempotency guard was found. Put @idempotent beneath the route decorator,"
                " and check IDEMPOTENCY_REPLAY_ENABLED."
            )
        return route.terms

    def send(
        self, *, keeps_globals: bool = False, only_committed: bool = False, **changes: Any
    ) -> _Result:
        """Send the request, with ``changes`` to its arguments.

        If the test shares its ``g`` with requests, the send starts from the original contents, and
        what it adds is dropped. With ``keeps_globals``, ``g`` is left alone. With
        ``only_committed``, a statement that is still uncommitted does not count.
        """
        send, response = Send(self.app, self.key, self._ignored), None
        request = {**self._request, **changes, "buffered": True, "follow_redirects": False}
        before = read_tables(self.app, self._ignored)
        shared = {} if keeps_globals else shared_globals(self.app)
        expected = suppress(_InjectedFailure, UsageError)
        with patch.dict(shared, self._globals, clear=True), expected, send.watching():
            response = self._client.open(**request)
        if send.outcome and send.outcome.mistake:
            self.fail(send.outcome.mistake)
        self.timings.add(send.timing)
        after = read_tables(self.app, self._ignored)
        # A tenant's rules can hide rows from the test, and a thread's statements are not logged.
        tables = send.writes.tables(only_committed=only_committed)
        tables.update(table for table in after if after[table] != before[table])
        return _Result(send, response, ", ".join(sorted(tables)))

    def fail(self, finding: str) -> NoReturn:
        raise AssertionError(f"{self._request['method']} {self._request['path']}: {finding}")
