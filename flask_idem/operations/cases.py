"""Recovery cases: work that waits for an operator's word."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, TypedDict

import flask
from werkzeug.wrappers import Response

from ..errors import UsageError
from ..lifecycle.runtime import Runtime
from ..lifecycle.task_results import progress_state
from ..storage.compiled import Row
from ..storage.fence import Overtaken
from ..storage.identity import parse_id
from ..storage.inventory import as_record
from ..storage.records import UNSETTLED, Call, Case, Record, State, StoredResponse, Written
from ..storage.store import Store
from ..tasks.runs import route_of
from ..wire.responses import completed, copy_head
from .times import aware, from_milliseconds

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
    #: The class of the task's last exception, or why the case cannot be read.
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
        kind="changed steps" if case.has_diverged else kind,
        caller=case.caller,
        key=case.key or None,
        commits=case.commits,
        steps=list(case.steps),
    )


def _with_task(store: Store, row: Row, case: RecoveryCase | None) -> RecoveryCase:
    opened_at = from_milliseconds(row.created_at)
    case = case or RecoveryCase(row.id.hex(), "failed task", opened_at, route_of(row.name))
    kind: Kind = "failed task" if case.kind == "unfinished steps" else case.kind
    case = replace(case, kind=kind, task=row.name, error=row.error)
    try:
        call = store.payloads.unpack(row.id, row.payload, Call)
    except UsageError as error:
        return replace(case, error=str(error))
    if call.resumes:
        case = replace(case, route=call.resumes.route, caller=call.resumes.caller)
    return replace(case, arguments=tuple(json.loads(call.arguments)))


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
        if outcome is None and entry.state == State.STEPS and row is None:
            # Dropping them would let a retry do their work a second time.
            return (
                "A retry already resumes these steps. Give their outcome, or `flask idem forget`."
            )
        if not _replace(store, as_record(entry), outcome):
            return "The case has just changed. See `flask idem show`."
    if queue and row:
        if outcome is None:
            queue.try_again(case_id)
        else:
            is_deferred = entry is not None and entry.route == route_of(row.name)
            queue.finish([case_id], with_records=[case_id] if is_deferred else [])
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
