"""Lists the tasks that wait, run or retry."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from ..database.compiled import Row
from ..errors import UsageError
from ..lifecycle.runtime import Runtime
from ..storage import values
from ..storage.case_index import Position
from ..storage.records import Call
from ..storage.store import Store
from ..storage.tables import ROUTE_LENGTH
from ..storage.task_queue import OVERDUE
from .arguments import PAGE, checked_text, cursor_of, position_of
from .times import from_milliseconds

TaskState = Literal["waiting", "running", "retrying"]


@dataclass(frozen=True, slots=True)
class PendingTask:
    """Describes a task that has yet to finish, and is not a case.

    :param id: The id of its row and of its record.
    :param name: The task's name.
    :param state: ``"waiting"``, ``"running"`` or ``"retrying"``.
    :param due_at: When a worker may next take it.
    :param tries: How many times a worker has taken it.
    :param error: The class of its last exception. For a task that cannot be read, the reason.
    :param caller: The parts of its caller's scope, if it has a caller.
    :param arguments: Its positional and keyword arguments, or ``None`` if it cannot be read.
    :param cursor: What to pass as ``after=`` for the tasks that follow this one.
    """

    id: str
    name: str
    state: TaskState
    due_at: datetime
    tries: int
    error: str | None
    caller: tuple[str, ...]
    arguments: tuple[list[Any], dict[str, Any]] | None
    cursor: str


def find(
    runtime: Runtime, name: str | None, state: TaskState | None, after: object
) -> Iterator[PendingTask]:
    """Yield the tasks in the order in which they are due."""
    store, position = runtime.store, position_of(after)
    name = checked_text(name, "name", ROUTE_LENGTH)
    if state not in (None, "waiting", "running", "retrying"):
        raise UsageError("A task's state is one of: waiting, running, retrying.")
    while store.tasks and (rows := store.tasks.pending(name, state, position, PAGE)):
        yield from (_describe(store, row) for row in rows)
        position = Position(rows[-1].due_at, rows[-1].id)


def _describe(store: Store, row: Row) -> PendingTask:
    try:
        call, error = store.payloads.unpack(row.id, row.payload, Call), row.error
    except UsageError as fault:
        call, error = None, str(fault)
    return PendingTask(
        id=row.id.hex(),
        name=row.name,
        state=row.state,
        due_at=from_milliseconds(row.due_at),
        tries=row.tries,
        error=None if error == OVERDUE else error,
        caller=call.effective_caller if call else (),
        arguments=tuple(values.decode(call.arguments)) if call else None,
        cursor=cursor_of(Position(row.due_at, row.id)),
    )
