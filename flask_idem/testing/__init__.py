"""Helpers for an app's own tests."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest.mock import patch
from uuid import uuid4

import sqlalchemy as sa
from flask import Flask, current_app, has_app_context
from flask.testing import FlaskClient
from werkzeug.datastructures import Headers
from werkzeug.test import EnvironBuilder, TestResponse

from ..config.terms import Mode, Terms
from ..errors import UsageError
from ..lifecycle.runtime import runtime_of
from ..policies import BodyField
from ..routing.routes import routes_of
from ..signals import Outcome, outcome_reached
from ..storage.records import Record, State

__all__ = ["Report", "check_endpoint", "expire_keys"]


@dataclass(frozen=True)
class Report:
    """What ``check_endpoint`` saw. Print it to read it."""

    findings: tuple[str, ...]
    response: TestResponse

    def __str__(self) -> str:
        return "\n".join(self.findings)


def expire_keys(app: Flask) -> int:
    """End every retention and lease now, and return how many records expired.

    What never expires stays: domain keys, recovery cases, and outcomes that are kept for ever.
    """
    runtime = runtime_of(app)
    with _context_of(app):
        runtime.db.session.commit()  # The test's open transaction could hold SQLite's one lock.
    return runtime.store.inventory.expire_all()


def check_endpoint(
    client: FlaskClient,
    path: str,
    *,
    method: str = "POST",
    changed: Mapping[str, Any] | None = None,
    ignore_tables: Collection[str] = (),
    **request: Any,
) -> Report:
    """Fail a valid request before its commit, retry it, repeat it, then change it.

    ``request`` goes to ``client.open``, with a key added unless it has one. ``changed`` overrides
    it for the changed request. Raises an ``AssertionError`` that explains what is wrong.
    """
    __tracebackhide__ = True
    probe = _Probe(client, path, method, request, ignore_tables)
    findings = [_check_failure(probe)]

    first = probe.send()
    if first.kind != "completed" or first.response is None or first.response.status_code >= 400:
        probe.fail(f"the request should succeed, but {first}. Send one that is valid.")
    findings.append(f"The request succeeded, and wrote to: {first.tables or 'no table'}.")

    duplicate = probe.send()
    if duplicate.kind != "replayed":
        probe.fail(f"a duplicate should be replayed, but {duplicate}.")
    if duplicate.tables:
        probe.fail(
            f"a replay wrote to {duplicate.tables}, so that write is outside the guard: in a hook,"
            " or in a decorator above @idempotent. If it is meant to be, pass ignore_tables."
        )
    findings.append("A duplicate was replayed, and wrote nothing.")

    other = probe.send(changed or {"environ_overrides": {"QUERY_STRING": "changed"}})
    if other.kind != "reused":
        probe.fail(f"a changed request should be refused, but {other}. Try passing changed=.")
    findings.append("A changed request with the same key was refused.")
    return Report(tuple(findings), first.response)


def _check_failure(probe: "_Probe") -> str:
    if probe.terms.mode is Mode.AT_MOST_ONCE:
        return "No failure was tried: with atomic=False it would open a recovery case."
    with probe.failing_completion() as steps:
        failed = probe.send()
    if not failed.tables:
        return "A failure before the commit left no write behind."
    if not steps:
        probe.fail(
            f"a write to {failed.tables} escaped the transaction: it outlived a failure before the"
            " commit, and a retry would repeat it. Look for another engine, a thread, a hook or"
            " attempt.outside_transaction(). If it is meant to be, pass ignore_tables."
        )
    return f"A failure before the commit kept the writes of its steps, to: {failed.tables}."


class _InjectedFailure(Exception):
    pass


@dataclass
class _Exchange:
    kind: str | None = None
    response: TestResponse | None = None
    error: Exception | None = None
    #: The tables that changed, in words.
    tables: str = ""

    def __str__(self) -> str:
        if self.error or self.response is None:
            return f"it raised {self.error!r}"
        return f"it got {self.response.status}: {self.response.data[:200]!r}"


class _Probe:
    def __init__(
        self,
        client: FlaskClient,
        path: str,
        method: str,
        request: dict[str, Any],
        ignore_tables: Collection[str],
    ) -> None:
        self._client, self._app = client, client.application
        self._runtime = runtime_of(self._app)
        self._request = {"path": path, "method": method, **request}
        if isinstance(request.get("data"), Mapping):
            # Encoded once, since sending a file uses it up.
            form = EnvironBuilder(data=request["data"], content_type=request.get("content_type"))
            encoded = form.get_request()
            self._request |= {"data": encoded.get_data(), "content_type": encoded.content_type}
        self._ignored = {
            *ignore_tables,
            *(table.name for table in self._runtime.store.database.tables),
        }
        with _context_of(self._app):
            self._runtime.db.session.commit()  # A fixture's rows would go with the failure.
        self.terms = self._find_terms()
        self._key = str(uuid4())

    def _find_terms(self) -> Terms:
        where = {"path", "method", "base_url", "subdomain"}.intersection(self._request)
        request = self._app.test_request_context(**{k: self._request[k] for k in where}).request
        adapter = self._app.create_url_adapter(request)
        assert adapter is not None
        if not adapter.test():
            self.fail("no route matches.")
        route = routes_of(self._app).find(self._app, adapter.match()[0], request.method)
        if route and route.fault:
            self.fail(route.fault)
        if route is None or not route.terms.stores:
            self.fail(
                "the route is not protected. Put @idempotent beneath its route decorator, and"
                " check IDEMPOTENCY_REPLAY_ENABLED."
            )
        return route.terms

    def _with_key(self, request: dict[str, Any]) -> dict[str, Any]:
        source = self.terms.policy.key
        if not isinstance(source, BodyField):
            request["headers"] = Headers(request.get("headers"))
            self._key = request["headers"].setdefault(source.name, self._key)
        elif "json" in request:
            request["json"] = {source.name: self._key, **request["json"]}
            self._key = request["json"][source.name]
        return request

    def send(self, changes: Mapping[str, Any] | None = None) -> _Exchange:
        exchange, before = _Exchange(), self._contents()
        outcomes: list[Outcome] = []
        with outcome_reached.connected_to(lambda _, outcome: outcomes.append(outcome), self._app):
            try:
                request = self._with_key({**self._request, **(changes or {})})
                exchange.response = self._client.open(**request)
            except (_InjectedFailure, UsageError) as error:
                exchange.error = error
        for outcome in outcomes:
            exchange.kind = outcome.kind
            if outcome.mistake:
                self.fail(outcome.mistake)
        after = self._contents()
        exchange.tables = ", ".join(name for name in after if after[name] != before[name])
        return exchange

    @contextmanager
    def failing_completion(self) -> Iterator[list[Record]]:
        write, steps = self._runtime.store.fence.write, []

        def fail_at_the_end(pooled: Any, record: Record, **how: Any) -> None:
            if record.state != State.STEPS:
                raise _InjectedFailure("check_endpoint fails this request on purpose.")
            steps.append(record)
            write(pooled, record, **how)

        with patch.object(self._runtime.store.fence, "write", fail_at_the_end):
            yield steps

    def _contents(self) -> dict[str, Counter[str]]:
        db, contents = self._runtime.db, {}
        with _context_of(self._app):
            for bind, engine in db.engines.items():
                with engine.connect() as connection:
                    for table in db.metadatas[bind].tables.values():
                        if table.name not in self._ignored:
                            rows = connection.execute(sa.select(table))
                            contents[table.name] = Counter(repr(tuple(row)) for row in rows)
        return contents

    def fail(self, finding: str) -> NoReturn:
        raise AssertionError(f"{self._request['method']} {self._request['path']}: {finding}")


def _context_of(app: Flask) -> AbstractContextManager[object]:
    """The test's own context if it has pushed one, since that holds its session."""
    is_pushed = has_app_context() and current_app.extensions is app.extensions
    return nullcontext() if is_pushed else app.app_context()
