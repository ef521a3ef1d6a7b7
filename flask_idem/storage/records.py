"""What we store, and what a look at a key finds."""

from collections.abc import Callable
from enum import StrEnum
from typing import Literal

from msgspec import Struct


class State(StrEnum):
    #: An outcome. The payload is a ``StoredResponse``, sealed unless an operator supplied it.
    DONE = "done"
    #: An attempt that has committed steps. The payload maps their names to JSON texts.
    STEPS = "steps"
    #: An attempt that may have taken effect, and has no outcome. The payload is a ``Case``.
    UNKNOWN = "unknown"
    #: A binding: a derived key has been handed out for this request. There is no payload.
    BOUND = "bound"
    #: A domain key. The payload is a JSON text.
    DOMAIN = "domain"


class Record(Struct, frozen=True):
    id: bytes
    state: str
    #: Random and new at each write: a record is replaced only by someone who saw this one.
    revision: int
    fingerprint: bytes
    payload: bytes
    #: For operators. A request has no use for these two, and does not read them.
    route: str = ""
    status: int | None = None


class SessionChange(Struct, frozen=True, array_like=True):
    """One value of ``flask.session`` as tagged JSON, where ``None`` stands for no value."""

    name: str
    before: str | None
    after: str | None


class StoredResponse(Struct, frozen=True, array_like=True):
    status: str
    headers: list[tuple[str, str]]
    #: ``None`` if the response could not be stored.
    body: bytes | None
    cookies: list[str] = []
    session: list[SessionChange] = []


#: The tables that one commit wrote to, each with the primary keys inserted where they are known.
Written = dict[str, list[str]]


class Case(Struct, frozen=True, array_like=True):
    """What an operator needs to find out how an attempt ended."""

    caller: tuple[str, ...]
    #: Only under ``atomic=False``, where a provider may know the operation by nothing else.
    key: str | None
    retention_ms: int | None
    commits: list[Written] = []
    steps: dict[str, str] = {}


class Operation(Struct, frozen=True):
    """What one attempt sets out to do, and for whom."""

    id: bytes
    secret: bytes
    fingerprint: bytes
    #: Random, so that an attempt can renew and free no reservation but its own.
    owner: int
    caller: tuple[str, ...]
    key: str
    route: str
    #: Computes the fingerprint as format 1 did.
    first_fingerprint: Callable[[], bytes]

    def matches(self, fingerprint: bytes | memoryview) -> bool:
        stored = bytes(fingerprint)
        return stored == self.fingerprint or stored == self.first_fingerprint()


class Finding(Struct, frozen=True):
    """How a key stands. A verdict that turns the operation away is an error's ``reason``."""

    verdict: Literal["reserved", "done", "in_progress", "reused", "outcome_unknown", "unavailable"]
    record: Record | None = None
    #: How long ago the record was written.
    age_ms: int = 0
    #: Whether an earlier attempt has taken a derived key.
    is_bound: bool = False
