"""Defines the values that we store, and the result of looking a key up."""

from collections.abc import Callable
from enum import IntEnum, StrEnum
from typing import Literal, cast

from msgspec import Struct

from ..errors import CaseKindName

#: The route of a task is this, and then its name.
TASK_ROUTE = "task "
DISCARDED = "discarded"


class State(StrEnum):
    """Says what a record stands for, and so what its payload holds."""

    #: An outcome. The payload is a ``StoredResponse``, sealed unless an operator supplied it.
    DONE = "done"
    #: Steps that wait for someone to finish them. It never expires. The payload is a ``Case``.
    STEPS = "steps"
    #: Steps that all belong to finished tasks, so that only the answer is missing.
    FINISHED = "finished"
    #: An attempt that may have taken effect, and has no outcome. The payload is a ``Case``.
    UNKNOWN = "unknown"
    #: A binding: a derived key has been handed out for this request. There is no payload.
    BOUND = "bound"
    #: A key that stays used, although all that was stored for it has been erased. The payload is
    #: ``DISCARDED`` if its work had not finished.
    ERASED = "erased"
    #: A domain key. The payload is a JSON text.
    DOMAIN = "domain"
    #: Leads from a caller to a keyed task's result. Its fingerprint is the task's id.
    POINTER = "pointer"


#: Records in these states never expire.
UNSETTLED = State.STEPS, State.UNKNOWN


class CaseKind(IntEnum):
    """Says why a case is open. It is stored as the status, so that SQL can count cases by kind."""

    OUTCOME_UNKNOWN = -1
    CHANGED_STEPS = -2
    FAILED_TASK = -3
    UNFINISHED_STEPS = -4

    @classmethod
    def of_unknown_record(cls, *, has_diverged: bool, is_given_up: bool) -> "CaseKind":
        if is_given_up:
            return cls.FAILED_TASK
        return cls.CHANGED_STEPS if has_diverged else cls.OUTCOME_UNKNOWN

    @property
    def label(self) -> CaseKindName:
        return cast(CaseKindName, self.name.lower().replace("_", " "))


class Record(Struct, frozen=True):
    """Holds one row of the records table, without its times."""

    id: bytes
    state: str
    #: Random and new at each write: a record is replaced only by someone who saw this one.
    revision: int
    fingerprint: bytes
    payload: bytes
    #: These two are for operators. A request does not read them.
    route: str = ""
    status: int | None = None


class SessionChange(Struct, frozen=True, array_like=True):
    """Holds a change to one value of ``flask.session`` as tagged JSON. ``None`` means no value."""

    name: str
    before: str | None
    after: str | None


class StoredResponse(Struct, frozen=True, array_like=True):
    """Holds a response as it is stored for a replay."""

    status: str
    headers: list[tuple[str, str]]
    #: ``None`` if the response could not be stored.
    body: bytes | None
    cookies: list[str] = []
    session: list[SessionChange] = []
    #: Whether an operator has supplied it.
    is_supplied: bool = False
    #: The id that a browser holds once it has received this answer.
    receipt: str | None = None
    #: For each of ``cookies``, a hash of what the first request held under its name.
    found_cookies: list[bytes] = []


#: The tables that one commit wrote to, each with the primary keys inserted where they are known.
Written = dict[str, list[str]]


class ErrorPlace(Struct, frozen=True, array_like=True):
    """Describes an exception by its type and place. Its message may hold credentials."""

    type: str
    file: str
    line: int


class Facts(Struct, frozen=True, array_like=True):
    """Holds the details by which an operator recognises the work behind a case or a task."""

    #: When the work began, in milliseconds since 1970 by the app's clock.
    began_at: int | None = None
    route_arguments: dict[str, int] = {}
    #: The W3C ``traceparent`` of the request, or of whatever deferred the task.
    trace: str | None = None
    #: The text of what ``attempt.note`` has been given.
    notes: str | None = None
    error: ErrorPlace | None = None
    #: By name, the first derived keys that have been handed out.
    derived_keys: dict[str, str] = {}


NO_FACTS = Facts()


class Case(Struct, frozen=True, array_like=True):
    """Records how far an attempt got, so that a retry can resume it or an operator settle it."""

    caller: tuple[str, ...]
    #: It is kept only under ``atomic=False``, where a provider may know the operation by it alone.
    key: str | None
    retention_ms: int | None
    commits: list[Written] = []
    #: By name, the text of each finished step's result.
    steps: dict[str, str] = {}
    #: Whether a resumed attempt took another way than these steps.
    has_diverged: bool = False
    #: Whether its task has given up and been undone by another, so that it must never resume.
    is_given_up: bool = False
    facts: Facts = NO_FACTS
    #: The rows that the ORM has updated or deleted in those commits, as far as we know them.
    changed_rows: Written = {}

    @property
    def kind(self) -> CaseKind:
        """The kind of case that this is, in a record whose state is unknown."""
        return CaseKind.of_unknown_record(
            has_diverged=self.has_diverged, is_given_up=self.is_given_up
        )


class Resumption(Struct, frozen=True, array_like=True):
    """Describes the request whose view called a task, so that a worker can finish it."""

    fingerprint: bytes
    caller: tuple[str, ...]
    route: str
    retention_ms: int | None
    #: The steps that its view had passed when it called the task.
    earlier_steps: list[str]


class TaskKey(Struct, frozen=True, array_like=True):
    """Holds what ``using(key=...)`` adds to a task. The key itself is hashed into the task's id."""

    #: The fingerprint of the arguments.
    fingerprint: bytes
    retention_ms: int | None
    #: Whether it was called, and not deferred, so that its result is wanted.
    is_called: bool


class Call(Struct, frozen=True, array_like=True):
    """Describes one call of a task. It is the payload of the task's row."""

    #: The text of the positional and the keyword arguments.
    arguments: str
    resumes: Resumption | None = None
    caller: tuple[str, ...] = ()
    key: TaskKey | None = None
    #: The message of the ``GiveUp`` that made it a case.
    reason: str | None = None
    facts: Facts = NO_FACTS

    @property
    def effective_caller(self) -> tuple[str, ...]:
        """Whose the task is. One that a view has called belongs to that request's caller."""
        return self.resumes.caller if self.resumes else self.caller


class Operation(Struct, frozen=True):
    """Identifies what one attempt is to do, and for whom."""

    id: bytes
    secret: bytes
    fingerprint: bytes
    #: Random, so that an attempt can renew and free no reservation but its own.
    owner: int
    caller: tuple[str, ...]
    key: str
    route: str
    #: Computes the fingerprint as format 1 did.
    first_fingerprint: Callable[[], bytes] = bytes
    #: A task needs no binding, since its row holds its arguments. Its outcome may also skip the
    #: wait for the disk, since a crash that loses the outcome leaves the row.
    is_task: bool = False
    #: Whether it takes the reservation of a key whose outcome is unknown, to look into that.
    may_recover: bool = False
    facts: Facts = NO_FACTS


class Finding(Struct, frozen=True):
    """Says what was found under a key. A verdict that refuses is also an error's ``reason``."""

    verdict: Literal[
        "reserved", "done", "in_progress", "reused", "outcome_unknown", "unavailable", "not_stored"
    ]
    record: Record | None = None
    #: How long ago the record was written.
    age_ms: int = 0
    #: Whether an earlier attempt has taken a derived key.
    is_bound: bool = False
    #: Whether the attempt in progress has just committed, so that its response may be on its way.
    has_just_committed: bool = False
