"""Lists recovery cases, each with all that an operator needs to settle it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from time import time
from typing import Any, Literal, TypedDict

from ..errors import CaseKindName, GiveUp, UsageError
from ..lifecycle.runtime import Runtime
from ..storage import values
from ..storage.case_index import Position, Selection, Stored
from ..storage.identity import caller_prefix
from ..storage.inventory import as_record
from ..storage.records import NO_FACTS, Call, Case, CaseKind, State, Written
from ..storage.store import Store
from ..storage.tables import ROUTE_LENGTH
from ..storage.task_results import step_results
from ..tasks.runs import route_of
from .arguments import PAGE, caller_of, checked_text, cursor_of, id_of, position_of
from .times import from_milliseconds, to_milliseconds

#: Finding a page of positions reads every case, so it pays to find many at once.
_POSITIONS = 10_000
#: The revision of a task that waits, however often it is tried.
WAITING = "waiting"
_KINDS = {kind.label: kind for kind in CaseKind}

_FORGOTTEN = (
    " It sends its derived key again, which is up to {:,.0f} hours old. A provider that has"
    " forgotten that key acts a second time, so ask the provider first."
)
_STEPS_STAY = " Its finished steps stay, and nothing will undo them: {}."

Resolution = Literal["free", "answer", "discard"]


@dataclass(frozen=True, slots=True)
class RecoveryCase:
    """Describes work that has stopped part way, and that waits for an operator.

    :param id: The id that ``resolve`` takes.
    :param kind: ``"outcome unknown"``, ``"changed steps"``, ``"unfinished steps"`` or ``"failed
        task"``.
    :param opened_at: When it became a case.
    :param route: The method and URL rule, or ``task`` and a deferred task's name.
    :param caller: The parts of the caller's scope.
    :param key: The idempotency key, which is stored only under ``atomic=False``.
    :param commits: For each commit, its tables, with the primary keys that it inserted where they
        are known.
    :param changed_rows: By table, the primary keys that the ORM updated or deleted in those
        commits. It may be incomplete.
    :param derived_keys: By name, the derived keys that were handed out. It may be incomplete.
    :param steps: The names of the steps that have finished.
    :param task: The name of the task that is left to finish, if there is one.
    :param arguments: That task's positional and keyword arguments.
    :param error: The class of the last exception, with the message if that is ``GiveUp``. For a
        case that cannot be read, the reason.
    :param error_place: The file and line at which the app's code met that exception.
    :param began_at: When the work began.
    :param route_arguments: The URL's integer arguments.
    :param trace_id: The trace id of the request, or of whatever deferred the task.
    :param results: By name, the result of each finished step.
    :param notes: What ``attempt.note`` has been given.
    :param actions: The ways in which it can be resolved, each with what follows from it.
    :param revision: A text that changes whenever the case does.
    :param cursor: What to pass as ``after=`` for the cases that follow this one.
    """

    id: str
    kind: CaseKindName
    opened_at: datetime
    route: str
    caller: tuple[str, ...] = ()
    key: str | None = None
    commits: list[Written] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    task: str | None = None
    arguments: tuple[list[Any], dict[str, Any]] | None = None
    error: str | None = None
    error_place: str | None = None
    began_at: datetime | None = None
    route_arguments: dict[str, int] = field(default_factory=dict)
    trace_id: str | None = None
    results: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    actions: dict[Resolution, str] = field(default_factory=dict)
    revision: str = ""
    cursor: str = ""
    changed_rows: Written = field(default_factory=dict)
    derived_keys: dict[str, str] = field(default_factory=dict)


class Choice(TypedDict, total=False):
    """Holds the filters by which an operator chooses cases."""

    route: str | None
    since: datetime | None
    until: datetime | None
    caller: object
    kind: CaseKindName | None


def find(
    runtime: Runtime,
    filters: Choice,
    after: object = None,
    limit: int | None = None,
    *,
    is_route_a_part: bool = False,
) -> Iterator[RecoveryCase]:
    """Yield the cases, oldest first, a page at a time.

    ``limit`` only sizes the first query. The caller stops when it has enough.
    """
    store, position = runtime.store, position_of(after)
    selection = _selection(filters)._replace(is_route_a_part=is_route_a_part)
    kind, caller = filters.get("kind"), filters.get("caller")
    caller = None if caller is None else caller_of(caller)
    size = min(limit or _POSITIONS, _POSITIONS)
    while positions := store.cases.positions(selection, position, size):
        for start in range(0, len(positions), PAGE):
            page = positions[start : start + PAGE]
            for found, stored in zip(page, store.cases.read([p.id for p in page]), strict=True):
                # One that has changed since its position was found comes again, further on.
                if stored.is_case and opened_at(store, stored) == found.time:
                    case = describe(store, stored)
                    if kind in (None, case.kind) and caller in (None, case.caller):
                        yield case
        if len(positions) < size:
            return
        position, size = positions[-1], _POSITIONS


def _selection(filters: Choice) -> Selection:
    if unknown := filters.keys() - Choice.__annotations__.keys():
        raise UsageError(
            f"Cases are chosen by route, since, until, caller and kind, not by {min(unknown)}."
        )
    since, until = filters.get("since"), filters.get("until")
    caller, kind = filters.get("caller"), filters.get("kind")
    if kind is not None and kind not in _KINDS:
        raise UsageError(f"A case's kind is one of: {', '.join(_KINDS)}.")
    return Selection(
        route=checked_text(filters.get("route"), "route", ROUTE_LENGTH),
        since=None if since is None else to_milliseconds(since),
        until=None if until is None else to_milliseconds(until),
        kind=None if kind is None else _KINDS[kind],
        caller_prefix=None if caller is None else caller_prefix(caller_of(caller)),
    )


def find_one(runtime: Runtime, case_id: str) -> RecoveryCase | None:
    stored = runtime.store.cases.read_one(id_of(case_id))
    return describe(runtime.store, stored) if stored.is_case else None


def opened_at(store: Store, stored: Stored) -> int:
    if stored.parked:
        return int(stored.parked.created_at)
    assert stored.record is not None
    wait_ms = store.resume_ms if stored.record.state == State.STEPS else 0
    return int(stored.record.written_at + wait_ms)


def revision_of(stored: Stored) -> str:
    if stored.is_waiting:
        return WAITING
    record, parked = stored.record, stored.parked
    return f"{record.revision if record else 0:x}-{parked.created_at if parked else 0:x}"


def route_of_stored(stored: Stored) -> str:
    if stored.record:
        return str(stored.record.route)
    assert stored.task is not None
    return route_of(stored.task.name)


def open_payloads(store: Store, stored: Stored) -> tuple[Case | None, Call | None]:
    """Decode the record's payload and the task's. Raise a ``UsageError`` if that fails."""
    record, task = stored.unsettled, stored.task
    case = store.payloads.case(as_record(record)) if record else None
    return case, store.payloads.unpack(task.id, task.payload, Call) if task else None


def caller_in(case: Case | None, call: Call | None) -> tuple[str, ...]:
    if call:
        return call.effective_caller
    return case.caller if case else ()


def describe(store: Store, stored: Stored) -> RecoveryCase:
    """Build the case that an operator sees. If it cannot be read, its ``error`` says why."""
    opened, task = opened_at(store, stored), stored.task
    details: dict[str, Any] = {
        "id": stored.id.hex(),
        "opened_at": from_milliseconds(opened),
        "route": route_of_stored(stored),
        "task": task and task.name,
        "revision": revision_of(stored),
        "cursor": cursor_of(Position(opened, stored.id)),
    }
    try:
        case, call = open_payloads(store, stored)
    except UsageError as fault:
        return RecoveryCase(kind=_kind(stored, None).label, error=str(fault), **details)
    # A task that has given up has put what its last try knew in its row.
    facts = call.facts if call else NO_FACTS
    facts = case.facts if case and not facts.error else facts
    place, derived_keys = facts.error, _derived_keys(case, call)
    error = (task and task.error) or (place.type if place else None)
    if call and call.reason and error == GiveUp.__name__:
        error = f"{error}: {call.reason}"
    return RecoveryCase(
        kind=_kind(stored, case).label,
        caller=caller_in(case, call),
        key=(case and case.key) or None,
        commits=case.commits if case else [],
        changed_rows=case.changed_rows if case else {},
        derived_keys=derived_keys,
        steps=list(case.steps) if case else [],
        results=step_results(case.steps) if case else {},
        arguments=tuple(values.decode(call.arguments)) if call else None,
        error=error,
        error_place=f"{place.file}:{place.line}" if place else None,
        began_at=from_milliseconds(facts.began_at) if facts.began_at else None,
        route_arguments=dict(facts.route_arguments),
        trace_id=facts.trace and facts.trace.split("-")[1],
        notes=values.decode(facts.notes) if facts.notes else {},
        actions=actions_for(stored, case, call),
        **details,
    )


def _derived_keys(case: Case | None, call: Call | None) -> dict[str, str]:
    return (call.facts.derived_keys if call else {}) | (case.facts.derived_keys if case else {})


def _kind(stored: Stored, case: Case | None) -> CaseKind:
    if stored.unsettled and stored.unsettled.state == State.UNKNOWN:
        return case.kind if case else CaseKind(stored.unsettled.status or CaseKind.OUTCOME_UNKNOWN)
    return CaseKind.FAILED_TASK if stored.parked else CaseKind.UNFINISHED_STEPS


def actions_for(stored: Stored, case: Case | None, call: Call | None) -> dict[Resolution, str]:
    """Say which resolutions are safe for a case, and what follows from each."""
    is_request = call is None or call.resumes is not None
    if is_request and case is None:
        return {"discard": "The task never runs. Its request has gone on without it."}
    who = "The client's next retry" if call is None else "A worker"
    what = "the view" if call is None else "the task"
    kind, actions = _kind(stored, case), dict[Resolution, str]()
    if not (kind is CaseKind.UNFINISHED_STEPS and call is None) and not (case and case.is_given_up):
        rest = " from after its finished steps" if case and case.steps else " from the start"
        is_unknown = kind is CaseKind.OUTCOME_UNKNOWN
        caution = " What it wrote outside steps is written again, so reverse that first."
        actions["free"] = f"{who} runs {what} again{rest}.{caution if is_unknown else ''}"
        if _derived_keys(case, call):
            began_at = min(each.facts.began_at or 0 for each in (case, call) if each)
            actions["free"] += _FORGOTTEN.format((time() - began_at / 1000) / 3600)
    actions["answer"] = (
        "Nothing runs again. The client's next retry gets the status and body that you supply."
        if is_request
        else "The task counts as done. A call with its key gets the body as its result."
    )
    if call:
        told = "The client's next retry" if is_request else "A call with its key"
        actions["discard"] = f"The task never runs again. {told} is told that the key is used."
        if case and case.steps and not case.is_given_up:
            actions["discard"] += _STEPS_STAY.format(", ".join(case.steps))
    return actions
