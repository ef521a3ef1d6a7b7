"""Runs a task as an attempt, under the task's own key or under that of a request."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from traceback import walk_tb

from flask import current_app
from msgspec.structs import replace
from sqlalchemy.pool import PoolProxiedConnection

from ..commits.changes import serial_numbers
from ..config.terms import Terms
from ..errors import GiveUp
from ..lifecycle.attempt import Attempt
from ..lifecycle.context import current, find_attempt
from ..lifecycle.runtime import Runtime
from ..lifecycle.steps import TaskHandoff
from ..signals import log
from ..storage.fence import Overtaken
from ..storage.identity import digest, pointer_id, random_number
from ..storage.records import TASK_ROUTE, Call, Finding, Operation, State, StoredResponse
from ..storage.store import Store
from .definition import Definition

#: How long the record of a task with no key is kept. It stops a worker that froze with the task.
_UNKEYED_RETENTION_MS = 24 * 60 * 60 * 1000
#: How much of a ``GiveUp``'s message is kept.
_REASON_LENGTH = 1000
#: A pointer outlives its result, which starts to expire a moment after the pointer is written.
_POINTER_MARGIN_MS = 60 * 60 * 1000
#: In ``vars`` of a ``GiveUp``: when it last came out of a task. An app may raise one object often.
_LEFT_A_TASK_AT = "_idempotency_left_a_task_at"


def route_of(task_name: str) -> str:
    return TASK_ROUTE + task_name


def retention_of(call: Call) -> int | None:
    """Return how long the record of a finished task is kept. ``None`` is for ever."""
    return call.key.retention_ms if call.key else _UNKEYED_RETENTION_MS


def point_to_result(store: Store, task_id: bytes, call: Call, *, is_supplied: bool = False) -> None:
    """Store a pointer by which ``erase`` finds a caller's task result after the row has gone."""
    if call.caller and (is_supplied or (call.key and call.key.is_called)):
        its_id, retention_ms = pointer_id(call.caller, task_id), retention_of(call)
        pointer = store.fence.build(its_id, State.POINTER, task_id, "", None)
        lifetime_ms = retention_ms and retention_ms + _POINTER_MARGIN_MS
        store.database.run(lambda pooled: store.fence.put(pooled, pointer, lifetime_ms))


def fingerprint_of(task_id: bytes, call: Call) -> bytes:
    """Return the fingerprint for a task's record. A task with no key uses its own id."""
    keyed = call.resumes or call.key
    return keyed.fingerprint if keyed else task_id


def operation_of(name: str, task_id: bytes, call: Call) -> Operation:
    """Return the task's own operation, or that of the request whose view called it."""
    return Operation(
        id=task_id,
        secret=task_id,
        fingerprint=fingerprint_of(task_id, call),
        owner=random_number(),
        caller=call.effective_caller,
        key="",
        route=call.resumes.route if call.resumes else route_of(name),
        is_task=True,
        facts=call.facts,
    )


@contextmanager
def new_attempt(runtime: Runtime) -> Iterator[Attempt]:
    """Make an attempt the current one for the block, and then end it."""
    attempt, earlier = Attempt(runtime, find_attempt()), current.get()
    current.set(attempt)
    try:
        yield attempt
    except Overtaken:
        if attempt.has_started:
            attempt.abandon()
        raise
    except BaseException:
        attempt.note_exception()
        raise
    finally:
        try:
            attempt.end(current_app._get_current_object(), went_wrong=False)  # type: ignore[attr-defined]
        finally:
            current.set(earlier)


def reserve(attempt: Attempt, operation: Operation) -> Finding:
    """Reserve the task's key. While the task runs, each renewal also puts its row off."""
    runtime = attempt.runtime
    extend_lease = partial(runtime.store.task_queue().extend_lease, operation.id)
    attempt.open_watch()
    return runtime.leases.reserve(operation, attempt.router.run_at_gate, extend_lease)


def start(
    attempt: Attempt, task: Definition, call: Call, reserved: tuple[Operation, Finding] | None
) -> None:
    """Start the attempt with the task's options, under the ``reserved`` key or with none."""
    terms = Terms(task.attempt_options, attempt.runtime.settings)
    # A task's own record starts to expire only after its row is deleted.
    terms.retention_ms = call.resumes.retention_ms if call.resumes else None
    attempt.start(terms, reserved)


def run_to_the_end(attempt: Attempt, task: Definition, call: Call) -> str | None:
    """Run a task under its own key. Return its result's text, unless nobody wants that."""
    with attempt.steps.in_task():
        value = _call(attempt, task, call.arguments)
    is_wanted = call.key is not None and call.key.is_called
    text = attempt.results.encode(value, f"task {task.name!r}") if is_wanted else None
    if not attempt.state.free_was_called:
        attempt.finish(200, StoredResponse("200 OK", [], (text or "").encode()))
    else:
        attempt.note_exception()  # This undoes its writes, and keeps the key until it ends.
    return text


def run_as_a_step(
    attempt: Attempt, task: Definition, arguments: str, handoff: TaskHandoff | None
) -> object:
    """Run a task as one step of an attempt that has another key, or none."""
    with attempt.steps.in_task():
        return attempt.steps.run_task(task.name, partial(_call, attempt, task, arguments), handoff)


def _call(attempt: Attempt, task: Definition, arguments: str) -> object:
    began = next(serial_numbers)
    try:
        value = task.call(arguments)
    except GiveUp as error:
        attempt.steps.is_give_up_own = vars(error).get(_LEFT_A_TASK_AT, -1) < began
        vars(error)[_LEFT_A_TASK_AT] = next(serial_numbers)
        raise
    except Exception as error:
        if _is_from_another_task(error):  # On a thread of its own, its call has told us nothing.
            attempt.steps.note_inner_failure()
        raise
    if not attempt.state.free_was_called:
        attempt.steps.returned.add(task.name)
    return value


def _is_from_another_task(caught: BaseException) -> bool:
    """Tell whether the error, or one behind it, has come out of a task before the present one."""
    pending, seen, calls = [caught], set(), set()
    while pending:
        if id(error := pending.pop()) not in seen:
            seen.add(id(error))
            calls |= {f for f, _ in walk_tb(error.__traceback__) if f.f_code is _call.__code__}
            group = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
            pending += filter(None, (error.__cause__, error.__context__, *group))
    return len(calls) > 1


def payload_after(attempt: Attempt, task_id: bytes, call: Call) -> bytes | None:
    """Return the row's new payload, if there are new derived keys for a case to show."""
    keys = call.facts.derived_keys | attempt.facts.derived_keys
    if keys == call.facts.derived_keys:
        return None
    call = replace(call, facts=replace(call.facts, derived_keys=keys))
    return attempt.runtime.store.payloads.pack(task_id, call)


def may_be_undone(attempt: Attempt, task: Definition, error: BaseException) -> bool:
    """Tell whether the failure is the task's own, and its steps are all that it has done.

    A task that has returned has done its work, whatever has gone wrong since. So may one whose
    inner task has failed. Only by a ``GiveUp`` of its own does it say otherwise.
    """
    steps = attempt.steps
    is_own = steps.is_give_up_own if isinstance(error, GiveUp) else not steps.has_inner_failure
    return is_own and task.name not in steps.returned and attempt.is_accounted_for(error)


def give_up(attempt: Attempt, task: Definition, call: Call, error: BaseException) -> None:
    """Make the task a case, and defer its ``on_give_up`` task in the same transaction.

    That task undoes this one, so it is deferred only if we know how far this one got. The record
    then refuses every retry. The transaction checks that this attempt still holds the key, so that
    no retry can be running already.
    """
    store, operation = attempt.runtime.store, attempt.operation
    queue = store.task_queue()
    attempt.note_error(error)
    attempt.undo_for_giving_up()
    assert operation is not None
    is_deliberate = isinstance(error, GiveUp)
    compensation = task.on_give_up if may_be_undone(attempt, task, error) else None
    message = str(error) if is_deliberate else None
    reason = message and message[:_REASON_LENGTH].encode(errors="backslashreplace").decode()
    error_name = GiveUp.__name__ if is_deliberate else type(error).__name__
    parked = store.payloads.pack(operation.id, replace(call, reason=reason, facts=attempt.facts))

    lease_ms = attempt.runtime.leases.milliseconds

    def park(pooled: PoolProxiedConnection) -> None:
        if not store.reservations.renew_in(pooled, operation, lease_ms):
            raise Overtaken
        queue.park(pooled, operation.id, task.name, parked, error_name)
        if compensation:
            its_id = digest(("on_give_up", operation.id, str(operation.owner)))
            its_call = Call(call.arguments, caller=operation.caller, facts=call.facts)
            payload = store.payloads.pack(its_id, its_call)
            queue.add_alone(pooled, its_id, compensation.name, payload)

    attempt.give_up(park, is_final=compensation is not None)
    log.error("Task %r has become the case %s.", task.name, operation.id.hex())
