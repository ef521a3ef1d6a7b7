"""Runs a waiting task now, or cancels it, as an operator has decided."""

from ..errors import UsageError
from ..storage.case_index import Stored
from ..storage.inventory import as_record
from ..storage.records import Call, Case
from ..storage.store import Store
from ..storage.task_queue import is_called
from ..tasks import runs


def hold_key(store: Store, stored: Stored, call: Call) -> None:
    """Reserve the task's key in the operator's transaction, or raise if it is running.

    The lease is of no length. A worker that has claimed the task waits for the transaction all the
    same, and then reads what was decided.
    """
    assert stored.task is not None
    operation = runs.operation_of(stored.task.name, stored.id, call)
    verdict = store.database.run(store.reservations.reserving(operation, 0)).verdict
    if verdict in ("done", "not_stored"):
        raise UsageError("That task has already finished.")
    if verdict != "reserved":
        raise UsageError("That task is running. Wait for it to end.")


def has_been_tried(stored: Stored) -> bool:
    """Tell whether the task may have done something. A worker counts a try when it claims one."""
    assert stored.task is not None
    return bool(stored.record or stored.task.error or stored.task.tries or is_called(stored.task))


def as_case(store: Store, stored: Stored, call: Call) -> Case:
    """Return what the record of a task that is stopped part way should hold."""
    if stored.record:
        return store.payloads.case(as_record(stored.record))
    retention_ms = call.resumes.retention_ms if call.resumes else None
    return Case(call.effective_caller, None, retention_ms, facts=call.facts)
