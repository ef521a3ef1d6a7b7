"""What we store, and what a look at a key finds."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct


class State(StrEnum):
    #: An outcome. The payload is a ``StoredResponse``.
    DONE = "done"
    #: An attempt that has committed steps. The payload maps their names to JSON texts.
    STEPS = "steps"
    #: An ``atomic=False`` attempt with no outcome. The payload is a ``Case``.
    UNKNOWN = "unknown"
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


class StoredResponse(Struct, frozen=True, array_like=True):
    status: str
    headers: list[tuple[str, str]]
    #: ``None`` if the response was too large or too slow to store.
    body: bytes | None


class Case(Struct, frozen=True, array_like=True):
    """What an operator needs to find out how an ``atomic=False`` attempt ended."""

    caller: tuple[str, ...]
    key: str
    retention_ms: int | None


class Ticket(Struct, frozen=True):
    """One request's bid for a key."""

    id: bytes
    fingerprint: bytes
    #: Random, so that an attempt can renew and free no reservation but its own.
    owner: int
    caller: tuple[str, ...]
    key: str


class Claim(Struct, frozen=True):
    """The answer to a bid."""

    verdict: Literal["reserved", "done", "in_progress", "reused", "outcome_unknown"]
    record: Record | None = None
