"""Gathers what is known about one id, for the pages that say what became of it."""

from typing import NamedTuple

from flask import current_app

from ..lifecycle.runtime import current_runtime
from ..operations.cases import RecoveryCase, describe
from ..operations.keys import StoredKey
from ..tasks.outbox import outbox_of


class Findings(NamedTuple):
    """Holds the record, the open case and the queued task that share an id."""

    record: StoredKey | None
    case: RecoveryCase | None
    #: The name of the task, if a worker has yet to finish it.
    queued: str | None
    #: The name of the ``on_give_up`` task, if one was deferred and the app still declares it.
    undone_by: str | None


def findings_for(record_id: bytes, record: StoredKey | None) -> Findings:
    store = current_runtime().store
    stored = store.cases.read_one(record_id)
    name = stored.task and stored.task.name
    task = outbox_of(current_app).tasks.get(name) if name and record and record.is_undone else None
    return Findings(
        record,
        describe(store, stored) if stored.is_case else None,
        name if stored.is_waiting else None,
        task.on_give_up.name if task and task.on_give_up else None,
    )
