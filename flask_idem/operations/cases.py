"""Recovery cases: work that waits for an operator's word."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, TypedDict

import flask
from werkzeug.wrappers import Response

from ..errors import GiveUp, UsageError
from ..lifecycle import values
from ..lifecycle.runtime import Runtime
from ..lifecycle.task_results import progress_state
from ..storage.compiled import Row
from ..storage.fence import Overtaken
from ..storage.identity import parse_id
from ..storage.inventory import as_record
from ..storage.records import UNSETTLED, Call, Case, Record, State, StoredResponse, Written
from ..storage.store import Store
from ..tasks.runs import retention_of, route_of
from ..wire.responses import completed, copy_head
from .times import aware, from_milliseconds

_HAS_CHANGED = "The case has just changed. See `flask idem show`."

Kind = Literal["outcome unknown", "changed steps", "unfinished steps", "failed task"]


@dataclass(frozen=True, slots=True)
class RecoveryCase:
    id: str
    kind: Kind
    opened_at: datetime
    #: The method and URL rule, or ``task`` and a deferred task's name.
    route: str
    caller: tuple[str, ...] = ()
    #: Only under ``atomic=False``.
    key: str | None = None
    #: For each commit, its tables, with the primary keys that it inserted where they are known.
    commits: list[Written] = field(default_factory=list)
    #: The steps that have finished.
    steps: list[str] = field(default_factory=list)
    #: The task that is left to finish, with its positional and keyword arguments.
    task: str | None = None
    arguments: tuple[list[Any], dict[str, Any]] | None = None
    #: The class of the task's last exception, with the message if that is ``GiveUp``. For a case
    #: that cannot be read, the reason.
    error: str | None = None


class Choice(TypedDict, total=False):
    route: str | None
    since: datetime | None
    until: datetime | None


def find(runtime: Runtime, which: Choice) -> list[RecoveryCase]:
    if unknown := which.keys() - Choice.__annotations__.keys():
        raise UsageError(f"Cases are chosen by route, since and until, not by {min(unknown)}.")
    store, queue = runtime.store, runtime.store.tasks
    resume_ms = int(runtime.settings.resume_seconds * 1000)
    entries = store.inventory.unsettled(resume_ms, queue.table if queue else None)
    found = {case.id: case for case in (_of_record(store, entry) for entry in entries)}
    for row in queue.cases() if queue else ():
        found[row.id.hex()] = _with_task(store, row, found.get(row.id.hex()))
    route, since, until = which.get("route"), which.get("since"), which.get("until")
    return [
        case
        for case in sorted(found.values(), key=lambda case: case.opened_at)
        if route in (None, case.route)
        and (since is None or case.opened_at >= aware(since))
        and (until is None or case.opened_at < aware(until))
    ]


def _of_record(store: Store, entry: Row) -> RecoveryCase:
    kind: Kind = "outcome unknown" if entry.state == State.UNKNOWN else "unfinished steps"
    bare = RecoveryCase(entry.id.hex(), kind, from_milliseconds(entry.written_at), entry.route)
    try:
        case = store.payloads.case(as_record(entry))
    except UsageError as error:
        return replace(bare, error=str(error))
    return replace(
        bare,
        kind="failed task" if case.is_given_up else "changed steps" if case.has_diverged else kind,
        caller=case.caller,
        key=case.key or None,
        commits=case.commits,
        steps=list(case.steps),
    )


def _with_task(store: Store, row: Row, case: RecoveryCase | None) -> RecoveryCase:
    if case is None and (entry := store.inventory.entry(row.id)) and entry.state in UNSETTLED:
        case = _of_record(store, entry)  # Its steps are too recent to be a case by themselves.
    opened_at = from_milliseconds(row.created_at)
    case = case or RecoveryCase(row.id.hex(), "failed task", opened_at, route_of(row.name))
    kind: Kind = "failed task" if case.kind == "unfinished steps" else case.kind
    case = replace(case, kind=kind, task=row.name, error=row.error)
    try:
        call = store.payloads.unpack(row.id, row.payload, Call)
    except UsageError as error:
        return replace(case, error=str(error))
    case = replace(case, caller=call.resumes.caller if call.resumes else call.caller)
    if call.resumes:
        case = replace(case, route=call.resumes.route)
    if call.reason and row.error == GiveUp.__name__:
        case = replace(case, error=f"{row.error}: {call.reason}")
    return replace(case, arguments=tuple(values.decode(call.arguments)))


def outcome_of(
    free: bool, status: int | None, body: Any, headers: Mapping[str, str]
) -> StoredResponse | None:
    """What retries are to get, or ``None`` to free the key. A body of bytes is JSON already."""
    if free == (status is not None) or (free and (body is not None or headers)):
        raise UsageError("Either free the case, or give a status with any body and headers.")
    if status is None:
        return None
    if not 200 <= status < 500:
        raise UsageError("An outcome's status is from 200 to 499.")
    content = body if body is None or isinstance(body, bytes) else flask.json.dumps(body)
    response = Response(content, status, mimetype="application/json")
    response.headers.update(headers)
    return completed(copy_head(response), response.get_data())


def resolve(
    runtime: Runtime,
    named: RecoveryCase | str | Iterable[RecoveryCase | str] | None,
    which: Choice,
    outcome: StoredResponse | None,
) -> int:
    if (named is None) == all(value is None for value in which.values()):
        raise UsageError("Name the cases, or choose them by route, since and until.")
    if isinstance(named, RecoveryCase | str):
        if refusal := _close(runtime.store, _id_of(named), outcome):
            raise UsageError(refusal)
        return 1
    ids = [_id_of(case) for case in (find(runtime, which) if named is None else named)]
    return sum(_close(runtime.store, id_, outcome) is None for id_ in ids)


def _id_of(case: RecoveryCase | str) -> bytes:
    try:
        return parse_id(case if isinstance(case, str) else case.id)
    except ValueError as error:
        raise UsageError(f"That is not a case: {error}.") from None


def _close(store: Store, case_id: bytes, outcome: StoredResponse | None) -> str | None:
    """Returns why it has not been closed, if it has not."""
    queue, entry = store.tasks, store.inventory.entry(case_id)
    row = queue.entry(case_id) if queue else None
    is_unsettled = entry is not None and entry.state in UNSETTLED
    if not is_unsettled and not (row and row.due_at is None):
        return "That is not an open case. `flask idem cases` lists them."
    if entry and is_unsettled:
        if entry.running:
            return "That attempt is still running. Wait for it to end."
        if outcome is None and store.payloads.case(as_record(entry)).is_given_up:
            return (
                "That task has given up, and its on_give_up task has been deferred to undo it, so"
                " it must not run again. Close the case with a status."
            )
        if outcome is None and entry.state == State.STEPS and row is None:
            # Dropping them would let a retry do their work a second time.
            return (
                "A retry already resumes these steps. Give their outcome, or `flask idem forget`."
            )
        if not _replace(store, as_record(entry), outcome):
            return _HAS_CHANGED
    if queue and row:
        if outcome is None:
            queue.try_again(case_id)
        else:
            return _close_task(store, row, outcome, has_record=entry is not None)
    return None


def _close_task(store: Store, row: Row, outcome: StoredResponse, *, has_record: bool) -> str | None:
    """Remove the row of a task that an operator has called done. Its key, if any, stays used."""
    queue, call = store.task_queue(), store.payloads.unpack(row.id, row.payload, Call)
    if call.resumes:
        queue.dismiss([row.id])
        return None
    if call.key and not has_record:
        status, fingerprint = int(outcome.status[:3]), call.key.fingerprint
        done = store.fence.build(
            row.id, State.DONE, fingerprint, route_of(row.name), outcome, status
        )
        try:
            store.database.run(lambda p: store.fence.write(p, done, seen=None, retention_ms=None))
        except Overtaken:
            return _HAS_CHANGED
    queue.finish({row.id: retention_of(call)})
    return None


def _replace(store: Store, seen: Record, outcome: StoredResponse | None) -> bool:
    case, fence = store.payloads.case(seen), store.fence
    if outcome is None and not case.steps:
        return store.database.run(lambda pooled: fence.delete(pooled, seen.id, seen.revision))
    if outcome is None:
        state, status = progress_state(case.steps), None
        content: object = Case(case.caller, None, case.retention_ms, steps=case.steps)
    else:
        state, status, content = State.DONE, int(outcome.status[:3]), outcome
    record = fence.build(seen.id, state, seen.fingerprint, seen.route, content, status)
    retention_ms = None if state in UNSETTLED else case.retention_ms
    try:
        store.database.run(
            lambda pooled: fence.write(
                pooled, record, seen=seen.revision, retention_ms=retention_ms
            )
        )
    except Overtaken:
        return False
    return True
