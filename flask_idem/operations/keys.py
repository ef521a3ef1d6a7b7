"""Looks up what became of a caller's key, or of a domain key."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from flask import Flask
from werkzeug.wrappers import Response

from ..database.compiled import Row
from ..errors import UsageError
from ..lifecycle.runtime import Runtime, current_runtime
from ..policies import BUILT_IN
from ..routing.admission import KEY_PREFIX_BYTES
from ..routing.routes import routes_of, write_routes
from ..storage import identity, values
from ..storage.inventory import as_record
from ..storage.records import DISCARDED, UNSETTLED, Case, State, StoredResponse
from ..storage.task_results import task_results
from .arguments import caller_of
from .times import from_milliseconds

KeyState = Literal["running", "completed", "unfinished", "unknown", "discarded"]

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
    "discarded": "is told that the key has been used; its work was dropped unfinished",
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
    "discarded": "discarded",
    "partly done": "unfinished",
    "bound": "unfinished",
    "outcome unknown": "unknown",
}


@dataclass(frozen=True, slots=True)
class KeyRecord:
    """Describes what became of one key.

    :param id: The record's id.
    :param state: ``"running"``, ``"completed"``, ``"unfinished"``, ``"unknown"`` or
        ``"discarded"``. The last means that the work was discarded or erased before it was settled.
    :param route: The method and URL rule, or ``None`` until the attempt has stored something.
    :param written_at: When the record was last written, or ``None`` if it has not been.
    :param expires_at: When the record expires, or ``None`` if there is none or it is kept for ever.
    :param status: The status of the outcome, if there is one.
    :param response: What a retry would get, without its cookies, if that was stored.
    :param results: By name, the result of each task that the view called and that has finished.
    :param is_supplied: Whether an operator has supplied the response.
    """

    id: str
    state: KeyState
    route: str | None
    written_at: datetime | None
    expires_at: datetime | None
    status: int | None
    response: Response | None
    results: dict[str, Any] = field(default_factory=dict)
    is_supplied: bool = False


@dataclass(frozen=True, slots=True)
class OnceRecord:
    """Describes a domain key that ``idem.once`` has taken.

    :param id: The record's id.
    :param value: The function's result, or ``None`` once that has been erased.
    :param written_at: When the key was taken.
    :param expires_at: When the key expires, or ``None`` if it is kept for ever.
    """

    id: str
    value: Any
    written_at: datetime
    expires_at: datetime | None


@dataclass(slots=True)
class StoredKey:
    """Holds all that is stored for one operation. With no ``written_at``, it is only reserved."""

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

    @property
    def is_undone(self) -> bool:
        """Whether its task has given up, and an ``on_give_up`` task was deferred to undo it."""
        return self.case is not None and self.case.is_given_up

    @property
    def results(self) -> dict[str, Any]:
        """By name, the result of each task that the view called and that has finished."""
        finished = task_results(self.case.steps) if self.case else {}
        return {name: values.decode(done.result) for name, done in finished.items()}


def lookup(app: Flask, caller: object, key: str) -> KeyRecord | None:
    stored_keys = find_by_key(app, caller_of(caller), str(key))
    known = [stored_key for stored_key in stored_keys if stored_key.condition in _KEY_STATES]
    # A form may have several versions. Take the latest.
    stored_key = max(known, key=lambda t: (not t.written_at, t.written_at or 0), default=None)
    if stored_key is None:
        return None
    stored, response = stored_key.response, None
    if stored and stored.body is not None:
        response = Response(stored.body, stored.status, stored.headers)
    return KeyRecord(
        id=stored_key.id.hex(),
        state=_KEY_STATES[stored_key.condition],
        route=stored_key.route,
        written_at=stored_key.written_at,
        expires_at=stored_key.written_at and stored_key.expires_at,
        status=stored_key.status,
        response=response,
        results=stored_key.results,
        is_supplied=stored is not None and stored.is_supplied,
    )


def find_by_key(app: Flask, caller: tuple[str, ...], key: str) -> list[StoredKey]:
    """Find everything that is stored for a caller's key. A form has an id for each version."""
    runtime, stored_keys = current_runtime(), []
    for prefix, secret in secrets_by_prefix(app, caller, key).items():
        ids = runtime.store.inventory.ids_from(prefix)
        # A record and its binding are read together, so keep one id of each pair.
        pairs = {min(id_, identity.binding_id(id_)) for id_ in ids}
        stored_keys += [find_by_id(runtime, id_, secret) for id_ in sorted(pairs)]
    return list(filter(None, stored_keys))


def secrets_by_prefix(app: Flask, caller: tuple[str, ...], key: str) -> dict[bytes, bytes]:
    """Give how a key's ids start, and its secret, for each place in which the app reads keys."""
    routes = routes_of(app)
    guarded = (routes.find(app, rule.endpoint, method) for rule, method in write_routes(app))
    policies = [*BUILT_IN.values(), *(route.terms.policy for route in guarded if route)]
    policies += [policy.for_forms for policy in policies if policy.for_forms]
    places = [(caller, source, key) for source in sorted({each.key.source for each in policies})]
    return {
        identity.request_id(*place)[:KEY_PREFIX_BYTES]: identity.request_secret(*place)
        for place in places
    }


def find_by_id(runtime: Runtime, either_id: bytes, secret: bytes | None) -> StoredKey | None:
    """Read what is stored for an operation, given the id of its record or of its binding."""
    inventory, ids = runtime.store.inventory, (either_id, identity.binding_id(either_id))
    # Read the reservation first, so that we see the record if the attempt ends between the reads.
    leases = [(id_, lease) for id_ in ids if (lease := inventory.reservation(id_))]
    entries = sorted(filter(None, map(inventory.entry, ids)), key=lambda e: e.state == State.BOUND)
    is_reserved = any(lease.live for _, lease in leases)
    if entries:
        return _read(runtime, entries[0], secret, is_reserved)
    if not leases:
        return None
    id_, lease = leases[0]
    return StoredKey(
        id_, "running" if is_reserved else "abandoned", from_milliseconds(lease.expires_at)
    )


def _read(runtime: Runtime, entry: Row, secret: bytes | None, is_reserved: bool) -> StoredKey:
    is_running = is_reserved and entry.state in (*UNSETTLED, State.BOUND)
    stored_key = StoredKey(
        id=identity.binding_id(entry.id) if entry.state == State.BOUND else entry.id,
        condition="expired"
        if entry.expired
        else "running"
        if is_running
        else _CONDITIONS[entry.state],
        expires_at=None if entry.expires_at is None else from_milliseconds(entry.expires_at),
        written_at=from_milliseconds(entry.written_at),
        route=entry.route,
        status=entry.status if (entry.status or 0) > 0 else None,  # A case keeps its kind there.
    )
    try:
        if entry.state == State.DONE:
            stored_key.response = runtime.store.payloads.response(as_record(entry), secret)
        elif entry.state in (*UNSETTLED, State.FINISHED):
            stored_key.case = runtime.store.payloads.case(as_record(entry))
        elif stored_key.condition == "erased" and _is_discarded(runtime, entry):
            stored_key.condition = DISCARDED
    except UsageError as error:
        stored_key.fault = str(error)
    return stored_key


def _is_discarded(runtime: Runtime, entry: Row) -> bool:
    # 0.3.0 does not mark one, but its discard keeps the fingerprint, and its erase a case's kind.
    if any(bytes(entry.fingerprint)) or (entry.status or 0) < 0:
        return True
    return runtime.store.payloads.unpack(entry.id, entry.payload, object) == DISCARDED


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
