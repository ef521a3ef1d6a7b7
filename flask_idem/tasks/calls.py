"""Runs a task that is called directly: in a view, in a consumer or in a command."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace
from sqlalchemy.exc import DBAPIError

from ..commits.changes import has_uncommitted_changes
from ..commits.savepoints import first_error
from ..database.failures import first_line
from ..errors import GiveUp, IdempotencyError, Reason, UsageError
from ..lifecycle.attempt import Attempt
from ..lifecycle.context import acting_for, running_attempt
from ..lifecycle.runtime import Runtime
from ..lifecycle.steps import TaskHandoff
from ..signals import log
from ..storage import values
from ..storage.fence import Overtaken
from ..storage.identity import ID_BYTES
from ..storage.records import Call, Finding, Operation, Resumption
from . import runs
from .deferral import check_same_arguments, defer, reused
from .definition import Definition

_DETAILS = {
    "in_progress": "Task {} is already running with this key. Try again shortly.",
    "outcome_unknown": "Task {} is a recovery case under this key, and will not be run again.",
    "not_stored": "Task {} has no result under this key: it was discarded, erased or not kept.",
    "unavailable": "A newer version has run task {} with this key. Try again shortly.",
}


def call_without_key(runtime: Runtime, task: Definition, call: Call) -> object:
    """Run the task as part of the current attempt, or by itself if there is none."""
    attempt = running_attempt()
    if attempt and attempt.steps.is_in_task and task.on_give_up:
        mistake = UsageError(
            f"Task {task.name!r} has on_give_up, which cannot run when another task calls it."
            f" Defer it instead, with {task.name}.defer()."
        )
        attempt.steps.stop_as_unknown(f"task {task.name!r}", mistake)
    if attempt and attempt.can_be_joined():
        with acting_for(attempt):
            return _run_within(attempt, task, call)
    with runs.new_attempt(runtime) as attempt:
        runs.start(attempt, task, call, None)
        result = _run_within(attempt, task, call)
        attempt.finish(200, None)
        return result


def _run_within(attempt: Attempt, task: Definition, call: Call) -> object:
    operation = attempt.operation
    if attempt.steps.is_in_task:  # A worker would finish it as part of the task that called it.
        return runs.run_as_a_step(attempt, task, call.arguments, None)
    if operation is None:
        with _defer_on_give_up(attempt, task, call):
            return runs.run_as_a_step(attempt, task, call.arguments, None)
    request = operation.fingerprint, operation.caller, operation.route
    resumes = Resumption(*request, attempt.terms.retention_ms, [*attempt.steps.reached])
    call = replace(call, resumes=resumes)
    try:
        handoff = _handoff(attempt.runtime, task, operation.id, call)
        return runs.run_as_a_step(attempt, task, call.arguments, handoff)
    except GiveUp as error:
        runs.give_up(attempt, task, call, error)
        raise


def _handoff(runtime: Runtime, task: Definition, request_id: bytes, call: Call) -> TaskHandoff:
    """Build the functions that add and remove the row by which a worker finishes a view's task."""
    queue = runtime.store.task_queue()

    def remove_row() -> None:
        queue.remove(runtime.main_connection(runtime.sessions.current()), request_id)

    def add_row() -> None:
        if call.resumes and call.resumes.earlier_steps:
            remove_row()  # A worker that finished an earlier task may have left its row.
        payload = runtime.store.payloads.pack(request_id, call)
        delay_ms = runtime.store.resume_ms
        queue.add(
            runtime.main_connection(runtime.sessions.current()),
            request_id,
            task.name,
            payload,
            delay_ms,
        )

    return TaskHandoff(add_row, remove_row)


@contextmanager
def _defer_on_give_up(attempt: Attempt, task: Definition, call: Call) -> Iterator[None]:
    """Defer the ``on_give_up`` task if the block gives up. With no key, no case is opened."""
    try:
        yield
    except GiveUp as error:
        if task.on_give_up and runs.may_be_undone(attempt, task, error):
            runtime, session = attempt.runtime, attempt.session.get()
            session.rollback()
            defer(runtime, session, task.on_give_up.name, os.urandom(ID_BYTES), call, 0)
            session.commit()
        raise


def call_with_key(runtime: Runtime, task: Definition, task_id: bytes, call: Call) -> object:
    """Run the task as an attempt of its own, or return the result of an earlier attempt."""
    if running_attempt():
        raise UsageError(
            f"Task {task.name!r} cannot be called with a key inside a guarded view or another task,"
            " which have keys of their own. Defer it, or call it with no key."
        )
    if (session := runtime.sessions.in_transaction()) and has_uncommitted_changes(session):
        raise UsageError(
            f"Task {task.name!r} cannot be called with a key while the session has uncommitted"
            " changes or deferred tasks, since it would commit them or roll them back with its own."
            " Commit them first, make them in the task, or defer the task to follow their commit."
        )
    runtime.start()
    operation = runs.operation_of(task.name, task_id, call)
    try:
        with first_error(), runs.new_attempt(runtime) as attempt:
            finding = runs.reserve(attempt, operation)
            if finding.verdict != "reserved":
                return _earlier_result(runtime, task, finding)
            text = _run_reserved(attempt, task, call, (operation, finding))
    except Overtaken:
        has_diverged = attempt.has_started and attempt.steps.has_diverged
        finding = Finding("outcome_unknown" if has_diverged else "in_progress")
        return _earlier_result(runtime, task, finding)
    if not attempt.state.free_was_called:
        _remove_row(runtime, task_id, call)
    return values.decode(text or "null")


def _run_reserved(
    attempt: Attempt, task: Definition, call: Call, reserved: tuple[Operation, Finding]
) -> str | None:
    """Run the task, after adding a delayed row so that a worker finishes it if we do not."""
    runtime, router, task_id = attempt.runtime, attempt.router, reserved[0].id
    queue, payloads = runtime.store.task_queue(), runtime.store.payloads
    payload, delay_ms = payloads.pack(task_id, call), runtime.store.resume_ms
    try:
        waiting = router.run_at_gate(
            lambda pooled: queue.add_for_call(pooled, task_id, task.name, payload, delay_ms)
        )
        in_row = payloads.unpack(task_id, waiting.payload, Call) if waiting else call
        if waiting and call.key and in_row.key:
            check_same_arguments(runtime, task.name, task_id, call.key, in_row.key.fingerprint)
        if waiting and waiting.is_case:
            raise _error_for(runtime, task, "outcome_unknown")
    except BaseException:
        runtime.leases.release(reserved[0], router.run)
        raise
    runs.start(attempt, task, call, reserved)
    try:
        return runs.run_to_the_end(attempt, task, call)
    except GiveUp as error:
        runs.give_up(attempt, task, call, error)
        raise
    except Exception:
        attempt.note_exception()
        if waiting is None and attempt.has_left_nothing:  # The caller decides on a retry.
            router.run(lambda pooled: queue.withdraw_call(pooled, task_id))
        elif attempt.will_resume:  # Begun work must not wait for a defer's delay.
            updated = runs.payload_after(attempt, task_id, in_row)
            router.run(lambda pooled: queue.bring_forward(pooled, task_id, delay_ms, updated))
        raise


def _earlier_result(runtime: Runtime, task: Definition, finding: Finding) -> object:
    """Return the stored result, or raise the error that says why there is none."""
    if finding.verdict == "reused":
        raise reused(runtime, task.name)
    verdict = finding.verdict
    if verdict == "done" and finding.record:
        stored = runtime.store.payloads.response(finding.record, finding.record.id)
        if stored and stored.body is not None:
            return values.decode(stored.body.decode() or "null")
    raise _error_for(runtime, task, "not_stored" if verdict in ("done", "reserved") else verdict)


def _error_for(runtime: Runtime, task: Definition, reason: Reason) -> IdempotencyError:
    return runtime.settings.policy.error(reason, _DETAILS[reason].format(task.name))


def _remove_row(runtime: Runtime, task_id: bytes, call: Call) -> None:
    try:
        runs.point_to_result(runtime.store, task_id, call)
        runtime.store.task_queue().finish({task_id: runs.retention_of(call)})
    except DBAPIError as error:
        log.warning("A worker will remove the row of a finished task: %r", first_line(error))
