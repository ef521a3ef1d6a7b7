"""Tells what became of a caller's key, or of a domain key."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from flask import Flask
from werkzeug.wrappers import Response

from ..errors import UsageError
from ..lifecycle import values
from ..lifecycle.runtime import Runtime, current_runtime
from ..lifecycle.task_results import task_results
from ..policies import BUILT_IN
from ..routing.admission import KEY_PREFIX_BYTES
from ..routing.routes import routes_of, write_routes
from ..storage import identity
from ..storage.compiled import Row
from ..storage.inventory import as_record
from ..storage.records import UNSETTLED, Case, State, StoredResponse
from .arguments import caller_of
from .times import from_milliseconds

KeyState = Literal["running", "completed", "unfinished", "unknown"]

_CONDITIONS = {
    State.DONE: "completed",
    State.FINISHED: "finished",
    State.ERASED: "erased",
    State.DOMAIN: "domain key",
    State.POINTER: "pointer",
    State.STEPS: "partly done",
    State.BOUND: "bound",
    State.UNKNOWN: "outcome unknown",
}
_NEXT_RETRY = {
    "completed": "gets the stored response",
    "finished": "gets an answer built from the task's stored result",
    "running": "is told that the request is in progress",
    "partly done": "resumes after the committed steps",
    "outcome unknown": "is refused until `flask idem resolve`",
    "bound": "runs, if it is the same request; a derived key has been handed out",
    "erased": "is told that the key has been used",
    "expired": "runs as a new operation",
    "abandoned": "runs; the earlier attempt committed nothing",
    "domain key": "gets the stored result",
    "pointer": "does not read it; it leads `erase` from a caller to a keyed task's result",
}
#: With any other condition, a request with the key would run as if it were new.
_KEY_STATES: dict[str, KeyState] = {
    "running": "running",
    "completed": "completed",
    "finished": "completed",
    "erased": "completed",
    "partly done": "unfinished",
    "bound": "unfinished",
    "outcome unknown": "unknown",
}


@dataclass(frozen=True, slots=True)
class KeyRecord:
    """What became of one key."""

    id: str
    state: KeyState
    #: These are ``None`` until the attempt has stored something.
    route: str | None
    written_at: datetime | None
    #: ``None`` too if the record is kept for ever.
    expires_at: datetime | None
    status: int | None
    #: What a retry would get, without its cookies, if that was stored.
    response: Response | None
    #: By name, the result of each task that the view called and that has finished.
    results: dict[str, Any] = field(default_factory=dict)
    #: Whether an operator has supplied the response.
    is_supplied: bool = False


@dataclass(frozen=True, slots=True)
class OnceRecord:
    """A domain key that ``idem.once`` has taken."""

    id: str
    #: The function's result, or ``None`` once that has been erased.
    value: Any
    written_at: datetime
    #: ``None`` if it is kept for ever.
    expires_at: datetime | None


@dataclass(slots=True)
class Trace:
    """Everything that is stored under one id. With no ``written_at`` that is just a reservation."""

    id: bytes
    condition: str
    expires_at: datetime | None
    written_at: datetime | None = None
    route: str | None = None
    status: int | None = None
    response: StoredResponse | None = None
    case: Case | None = None
    #: Why the payload cannot be read.
    fault: str | None = None

    @property
    def next_retry(self) -> str:
        return _NEXT_RETRY[self.condition]


def lookup(app: Flask, caller: object, key: str) -> KeyRecord | None:
    traces = traces_of(app, caller_of(caller), str(key))
    known = [trace for trace in traces if trace.condition in _KEY_STATES]
    # Of a form's versions, the latest.
    trace = max(known, key=lambda t: (not t.written_at, t.written_at or 0), default=None)
    if trace is None:
        return None
    stored, response = trace.response, None
    if stored and stored.body is not None:
        response = Response(stored.body, stored.status, stored.headers)
    results = task_results(trace.case.steps) if trace.case else {}
    return KeyRecord(
        id=trace.id.hex(),
        state=_KEY_STATES[trace.condition],
        route=trace.route,
        written_at=trace.written_at,
        expires_at=trace.written_at and trace.expires_at,
        status=trace.status,
        response=response,
        results={name: values.decode(done.result) for name, done in results.items()},
        is_supplied=stored is not None and stored.is_supplied,
    )


def traces_of(app: Flask, caller: tuple[str, ...], key: str) -> list[Trace]:
    """A key has an id for each place that the app reads keys in, and a form for each version."""
    runtime, routes = current_runtime(), routes_of(app)
    guarded = (routes.find(app, rule.endpoint, method) for rule, method in write_routes(app))
    policies = [*BUILT_IN.values(), *(route.terms.policy for route in guarded if route)]
    policies += [policy.for_forms for policy in policies if policy.for_forms]
    traces = []
    for source in sorted({policy.key.source for policy in policies}):
        plain = identity.request_id(caller, source, key)
        secret = identity.request_secret(caller, source, key)
        ids = runtime.store.inventory.ids_from(plain[:KEY_PREFIX_BYTES])
        # Of an id and its binding's, either leads to both.
        pairs = {min(id_, identity.binding_id(id_)) for id_ in ids}
        traces += [trace_of(runtime, id_, secret) for id_ in sorted(pairs)]
    return list(filter(None, traces))


def trace_of(runtime: Runtime, either_id: bytes, secret: bytes | None) -> Trace | None:
    inventory, ids = runtime.store.inventory, (either_id, identity.binding_id(either_id))
    # The reservation first: if its attempt ends between the two reads, we see the record.
    leases = [(id_, lease) for id_ in ids if (lease := inventory.reservation(id_))]
    entries = sorted(filter(None, map(inventory.entry, ids)), key=lambda e: e.state == State.BOUND)
    is_reserved = any(lease.live for _, lease in leases)
    if entries:
        return _read(runtime, entries[0], secret, is_reserved)
    if not leases:
        return None
    id_, lease = leases[0]
    return Trace(
        id_, "running" if is_reserved else "abandoned", from_milliseconds(lease.expires_at)
    )


def _read(runtime: Runtime, entry: Row, secret: bytes | None, is_reserved: bool) -> Trace:
    is_running = is_reserved and entry.state in (*UNSETTLED, State.BOUND)
    trace = Trace(
        id=identity.binding_id(entry.id) if entry.state == State.BOUND else entry.id,
        condition="expired"
        if entry.expired
        else "running"
        if is_running
        else _CONDITIONS[entry.state],
        expires_at=None if entry.expires_at is None else from_milliseconds(entry.expires_at),
        written_at=from_milliseconds(entry.written_at),
        route=entry.route,
        status=None if entry.state in UNSETTLED else entry.status,
    )
    try:
        if entry.state == State.DONE:
            trace.response = runtime.store.payloads.response(as_record(entry), secret)
        elif entry.state in (*UNSETTLED, State.FINISHED):
            trace.case = runtime.store.payloads.case(as_record(entry))
    except UsageError as error:
        trace.fault = str(error)
    return trace


def lookup_once(runtime: Runtime, name: str, key: object) -> OnceRecord | None:
    entry = runtime.store.inventory.entry(domain_id(name, key))
    if entry is None or entry.expired:
        return None
    return OnceRecord(
        id=entry.id.hex(),
        value=values.decode(runtime.store.payloads.unpack(entry.id, entry.payload, str)),
        written_at=from_milliseconds(entry.written_at),
        expires_at=None if entry.expires_at is None else from_milliseconds(entry.expires_at),
    )


def domain_id(name: str, key: object) -> bytes:
    return identity.domain_id(str(name), identity.as_parts(key, "A domain key"))
