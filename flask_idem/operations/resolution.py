"""Closes recovery cases as an operator has decided."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import flask
from msgspec.structs import replace
from werkzeug.wrappers import Response

from ..database.compiled import Row
from ..errors import UsageError
from ..lifecycle.runtime import Runtime
from ..storage.case_index import Stored
from ..storage.fence import Overtaken
from ..storage.identity import caller_prefix
from ..storage.records import DISCARDED, UNSETTLED, Call, Case, State, StoredResponse
from ..storage.store import Store
from ..storage.task_results import progress_state
from ..tasks import runs
from ..wire.responses import completed, copy_head
from . import cases, waiting_tasks
from .arguments import PAGE, headers_of, id_of, json_body
from .cases import Choice, RecoveryCase, Resolution
from .history import Action, Audit
from .tasks import PendingTask
from .times import from_milliseconds, to_milliseconds

_HAS_CHANGED = "The case has changed since it was read. Look at it again before you decide."
_FREED_BEFORE = (
    "This id has been freed before, so this may be a later case than the one that you read. Read it"
    " again, and give its revision."
)
_NOT_A_TASK = "Only a task's case can be discarded. Free this one, or supply its answer."
_DONE_OR_DISCARDED = (
    "A call with this task's key would take the body for the result of a success. Give a 2xx status"
    " if the task is done, and otherwise discard it."
)
_GONE_ON = "The request that called this task has gone on without it. It can only be discarded."
_IS_UNDONE = (
    "That task has given up, and its on_give_up task has been deferred to undo it, so it must not"
    " run again. Discard it, or close the case with a status."
)
_RESUMES_ANYWAY = (
    "A retry already resumes these steps, so there is nothing to free. Have the client retry with"
    " the same key. Or finish or reverse the work by hand, and close the case with a status."
)


#: A case or a waiting task, or the id of either.
Named = RecoveryCase | PendingTask | str


class Decision(NamedTuple):
    """Holds what an operator has decided to do with a case."""

    action: Resolution
    #: What retries are to get, if the action is to answer.
    answer: StoredResponse | None = None

    @property
    def status(self) -> int | None:
        return int(self.answer.status[:3]) if self.answer else None


class _CaseReference(NamedTuple):
    """Identifies a case that an operator has named."""

    id: bytes
    #: The revision that the operator has seen, if we are told.
    revision: str | None


def decide(
    free: bool, discard: bool, status: int | None, body: Any, headers: Mapping[str, str]
) -> Decision:
    """Build a decision from the arguments of ``resolve``. A body of bytes is JSON already."""
    is_stray = status is None and (body is not None or headers)
    if bool(free) + bool(discard) + (status is not None) != 1 or is_stray:
        raise UsageError(
            "Either free the case, or give a status with any body and headers, or discard its task."
        )
    if status is None:
        return Decision("free" if free else "discard")
    if not (isinstance(status, int) and 200 <= status < 500):
        raise UsageError("An outcome's status is a number from 200 to 499.")
    if body is not None and status in (204, 205, 304):
        raise UsageError(f"A {status} has no body. Leave the body out, or give another status.")
    try:
        text = body.decode() if isinstance(body, bytes) else flask.json.dumps(body)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The body is not valid JSON: {error}.") from None
    response = Response(
        None if body is None else json_body(text), status, mimetype="application/json"
    )
    response.headers.update(headers_of(f"{name}: {value}" for name, value in headers.items()))
    stored = completed(copy_head(response), response.get_data())
    return Decision("answer", replace(stored, is_supplied=True))


def resolve(
    runtime: Runtime,
    audit: Audit,
    named: Named | Iterable[Named] | None,
    revision: str | None,
    filters: Choice,
    decision: Decision,
) -> int:
    """Close the named or chosen cases, and return how many were closed.

    If a single case is named and cannot be closed, raise a ``UsageError`` that says why.
    """
    if (named is None) == all(value is None for value in filters.values()):
        raise UsageError("Name the cases, or choose them by route, since, until, caller and kind.")
    if isinstance(named, Named):
        one = (
            _reference(named)
            if revision is None
            else _CaseReference(_reference(named).id, revision)
        )
        (objection,) = _close_together(runtime.store, audit, [one], decision)
        if objection:
            raise UsageError(objection)
        return 1
    if revision is not None:
        raise UsageError("A revision goes with the id of one case.")
    chosen = cases.find(runtime, until_now(runtime, filters)) if named is None else named
    return _close_many(runtime, audit, chosen, decision)


def _close_many(runtime: Runtime, audit: Audit, chosen: Iterable[Named], decision: Decision) -> int:
    """Close the cases that can be closed, one page in each transaction, and count them."""
    named, resolved = map(_reference, chosen), 0
    while page := list(islice(named, PAGE)):
        distinct = list({each.id: each for each in page}.values())
        resolved += _close_together(runtime.store, audit, distinct, decision).count(None)
    return resolved


def until_now(runtime: Runtime, filters: Choice) -> Choice:
    """Limit the filters to cases that are open now. One that is freed may fail and open again."""
    now, until = runtime.store.cases.now() + 1, filters.get("until")
    return filters | {
        "until": from_milliseconds(min(now, to_milliseconds(until)) if until else now)
    }


def _reference(case: Named) -> _CaseReference:
    if isinstance(case, RecoveryCase):
        return _CaseReference(id_of(case.id), case.revision)
    if isinstance(case, PendingTask):
        return _CaseReference(id_of(case.id), cases.WAITING)
    return _CaseReference(id_of(case), None)


def _close_together(
    store: Store, audit: Audit, page: list[_CaseReference], decision: Decision
) -> list[str | None]:
    """Close cases in one transaction. Return for each the reason for refusing it, or ``None``."""

    def close_each() -> Iterator[str | None]:
        found = store.cases.read([named.id for named in page], lock=True)
        for named, stored in zip(page, found, strict=True):
            try:
                action = _carry_out(store, stored, named, decision)
            except UsageError as objection:
                yield str(objection)
            else:
                caller = cases.caller_in(*cases.open_payloads(store, stored))
                prefix = caller_prefix(caller) if caller else None
                audit.enter(
                    action, stored.id, cases.route_of_stored(stored), prefix, decision.status
                )
                yield None

    return audit.transact(lambda: list(close_each()))


def _carry_out(store: Store, stored: Stored, named: _CaseReference, decision: Decision) -> Action:
    """Carry the decision out and say what was done, or raise ``UsageError`` before any change."""
    if not (stored.unsettled or stored.task):
        raise UsageError(
            "That is not an open case or a waiting task. `flask idem cases` lists cases."
        )
    if named.revision not in (None, cases.revision_of(stored)):
        raise UsageError(_HAS_CHANGED)
    if stored.is_waiting:
        return _decide_on_waiting_task(store, stored, decision)
    if named.revision is None and store.history.has_freed(stored.id):
        raise UsageError(_FREED_BEFORE)
    close(store, stored, *_check(store, stored, decision), decision)
    return decision.action


def _decide_on_waiting_task(store: Store, stored: Stored, decision: Decision) -> Action:
    if decision.answer:
        raise UsageError("A waiting task has no answer yet. Free it to run it now, or discard it.")
    (_, call), row, queue = cases.open_payloads(store, stored), stored.task, store.task_queue()
    assert call is not None
    assert row is not None
    waiting_tasks.hold_key(store, stored, call)
    if stored.record and stored.record.expired:
        stored = stored._replace(record=None)  # Reserving the key has deleted it.
    if decision.action == "free":
        store.database.run(lambda pooled: queue.bring_forward(pooled, stored.id, 0))
        return "run"
    if waiting_tasks.has_been_tried(stored):
        case = waiting_tasks.as_case(store, stored, call)
        _write(store, stored, call, State.UNKNOWN, case, None, int(case.kind))
        store.database.run(
            lambda p: queue.park(p, stored.id, row.name, row.payload, row.error or "")
        )
        return "stop"
    close(store, stored, None, call, decision)
    return decision.action


def _check(store: Store, stored: Stored, decision: Decision) -> tuple[Case | None, Call | None]:
    """Return a case's payloads, or raise a ``UsageError`` if the decision cannot apply to it."""
    if stored.unsettled and stored.unsettled.running:
        raise UsageError("That attempt is still running. Wait for it to end.")
    case, call = cases.open_payloads(store, stored)
    if call and call.key and call.key.is_called and (decision.status or 0) >= 300:
        raise UsageError(_DONE_OR_DISCARDED)
    if decision.action not in cases.actions_for(stored, case, call):
        not_free = _GONE_ON if case is None else _IS_UNDONE if case.is_given_up else _RESUMES_ANYWAY
        raise UsageError(_NOT_A_TASK if decision.action == "discard" else not_free)
    return case, call


def close(
    store: Store, stored: Stored, case: Case | None, call: Call | None, decision: Decision
) -> None:
    """Carry out a decision on rows that are locked."""
    if decision.action == "free":
        if case:
            _free(store, stored, case, is_resumed_by_task=bool(call and call.resumes))
        if call:
            store.task_queue().try_again(stored.id)
        return
    state, content = (State.DONE, decision.answer) if decision.answer else (State.ERASED, DISCARDED)
    if call and not call.resumes:
        record = stored.record
        if record is None or record.expired or record.state not in (State.DONE, State.ERASED):
            _write(store, stored, call, state, content, runs.retention_of(call), decision.status)
        runs.point_to_result(store, stored.id, call, is_supplied=decision.answer is not None)
        store.task_queue().finish({stored.id: runs.retention_of(call)})
        return
    if case:
        _write(store, stored, call, state, content, case.retention_ms, decision.status)
    if call:
        store.task_queue().dismiss([stored.id])


def _free(store: Store, stored: Stored, case: Case, *, is_resumed_by_task: bool) -> None:
    """Let a retry run. Finished steps are kept, so that it resumes after them."""
    if not (case.steps or is_resumed_by_task):
        revision = stored.record.revision if stored.record else 0
        store.database.run(lambda pooled: store.fence.delete(pooled, stored.id, revision))
        return
    state, facts = progress_state(case.steps), replace(case.facts, error=None)
    progress = Case(case.caller, None, case.retention_ms, steps=case.steps, facts=facts)
    _write(store, stored, None, state, progress, None if state in UNSETTLED else case.retention_ms)


def _write(
    store: Store,
    stored: Stored,
    call: Call | None,
    state: State,
    content: object,
    retention_ms: int | None,
    status: int | None = None,
) -> None:
    seen: Row = stored.record
    fence = store.fence
    fingerprint = runs.fingerprint_of(stored.id, call) if call else seen.fingerprint
    route, revision = cases.route_of_stored(stored), seen and seen.revision
    record = fence.build(stored.id, state, fingerprint, route, content, status)
    try:
        store.database.run(
            lambda pooled: fence.write(pooled, record, seen=revision, retention_ms=retention_ms)
        )
    except Overtaken:  # A call of the task has written the record that was not there to be locked.
        raise UsageError(_HAS_CHANGED) from None
