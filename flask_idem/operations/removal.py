"""Erases and forgets records. An erased key stays used, and a forgotten one can run again."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import NamedTuple

from flask import Flask

from ..errors import UsageError
from ..lifecycle.runtime import Runtime
from ..signals import log
from ..storage import identity
from ..storage.case_index import Stored
from ..storage.payloads import unencrypted
from ..storage.records import DISCARDED, TASK_ROUTE, UNSETTLED, Call, State
from ..storage.store import Store
from . import cases, keys
from .arguments import PAGE, caller_of
from .history import Audit
from .keys import StoredKey
from .resolution import Decision, close

_READABLE = State.DONE, State.FINISHED, *UNSETTLED
_FORGETTABLE = "completed", "finished", "partly done", "bound", "erased", DISCARDED, "expired"


class _Counts(NamedTuple):
    """How many records have been erased, and how many of those were unfinished."""

    records: int
    unfinished: int


class Erased(_Counts):
    """Counts what ``erase`` has removed. It unpacks as the pair ``(records, unfinished)``.

    :param records: How many records and tasks were erased.
    :param unfinished: How many of them were cases or unfinished steps, which nobody can now finish.
    :ivar waiting: How many of the caller's deferred tasks wait or run. They are left as they are.
    :ivar unreadable: How many tasks need an encryption key that is not set, or a newer version.
        They are left too, and some may be the caller's.
    """

    waiting = 0
    unreadable = 0


def erase(runtime: Runtime, audit: Audit, caller: object) -> Erased:
    store, parts = runtime.store, caller_of(caller)
    inventory, prefix = store.inventory, identity.caller_prefix(parts)
    tasks, unreadable = _tasks_of(store, parts)

    def erase_all() -> Erased:
        pointers = inventory.ids_of(prefix, State.POINTER)
        results = _results_pointed_to(store, pointers, tasks)
        ids = sorted({*inventory.ids_of(prefix, *_READABLE), *tasks, *results})
        erased, discarded, unfinished, waiting = list[bytes](), list[bytes](), 0, 0
        for stored in _read(store, ids):
            is_done = stored.record is not None and stored.record.state == State.DONE
            if stored.task and tasks.get(stored.id) and not (stored.parked or is_done):
                waiting += 1
            elif stored.task or (stored.record and stored.record.state in _READABLE):
                if is_open := stored.unsettled or stored.parked:
                    unfinished += 1
                    audit.enter("erase", stored.id, cases.route_of_stored(stored), prefix)
                (discarded if is_open and not is_done else erased).append(stored.id)
                if stored.task:
                    _remove_task(store, stored, tasks.get(stored.id))
        inventory.erase(erased, unencrypted(None))
        inventory.erase(discarded, unencrypted(DISCARDED))
        inventory.forget(inventory.ids_of(prefix, State.POINTER))
        audit.enter("erase", None, None, prefix)
        counts = Erased(len(erased) + len(discarded), unfinished)
        counts.waiting, counts.unreadable = waiting, unreadable
        return counts

    if unreadable:
        log.warning("erase leaves %d tasks unread, which may be the caller's.", unreadable)
    return audit.transact(erase_all)


def _tasks_of(store: Store, caller: tuple[str, ...]) -> tuple[dict[bytes, Call | None], int]:
    """Find the caller's tasks, and count the rows that cannot be read.

    A task that a view called has its request's id, which shows the caller, and maps to ``None``.
    Only the payload says whose any other task is, so every other row is read.
    """
    prefix, tasks, unreadable = identity.caller_prefix(caller), dict[bytes, Call | None](), 0
    pages = store.inventory.pages(store.tasks.table) if store.tasks else ()
    for row in chain.from_iterable(pages):
        if row.id.startswith(prefix):
            tasks[row.id] = None
            continue
        try:
            call = store.payloads.unpack(row.id, row.payload, Call)
        except UsageError:
            unreadable += 1
        else:
            if call.effective_caller == caller:
                tasks[row.id] = call
    return tasks, unreadable


def _results_pointed_to(
    store: Store, pointers: list[bytes], tasks: Collection[bytes]
) -> list[bytes]:
    """List the ids that the pointers lead to, unless another caller has since taken the key."""
    written = {
        s.record.fingerprint: s.record.written_at for s in _read(store, pointers) if s.record
    }
    return [
        id_
        for id_, record, task in _read(store, sorted(written))
        if record and record.written_at <= written[id_] and (task is None or id_ in tasks)
    ]


def _read(store: Store, ids: list[bytes]) -> Iterator[Stored]:
    for start in range(0, len(ids), PAGE):
        yield from store.cases.read(ids[start : start + PAGE], lock=True)


def _remove_task(store: Store, stored: Stored, call: Call | None) -> None:
    """Remove a task's row. A deferred task is discarded, so that its own key stays used."""
    if call:
        close(store, stored, None, call, Decision("discard"))
    else:
        store.task_queue().dismiss([stored.id])


def erase_once(runtime: Runtime, audit: Audit, name: str, key: object) -> bool:
    store, record_id = runtime.store, keys.domain_id(name, key)

    def erase_result() -> bool:
        is_known = store.inventory.erase_domain_result(
            record_id, store.payloads.pack(record_id, "null")
        )
        if is_known:
            audit.enter("erase", record_id, name, None)
        return is_known

    return audit.transact(erase_result)


def forgettable(app: Flask, runtime: Runtime, caller: object, key: str | None) -> list[bytes]:
    """Find the ids of one key of a caller's, or of all the caller's completed requests."""
    parts = caller_of(caller)
    if key is None:
        prefix = identity.caller_prefix(parts)
        return runtime.store.inventory.ids_of(prefix, State.DONE, State.FINISHED)
    return forgettable_among(keys.find_by_key(app, parts, str(key)))


def forgettable_among(stored_keys: list[StoredKey]) -> list[bytes]:
    """List the ids to delete, or raise a ``UsageError`` if one must not be forgotten."""
    stored = [stored_key for stored_key in stored_keys if stored_key.written_at]
    for stored_key in stored:
        if (state := stored_key.condition) not in _FORGETTABLE:
            raise UsageError(
                f"Record {stored_key.id.hex()} is {state!r}: a retry {stored_key.next_retry}."
            )
    return [
        id_ for stored_key in stored for id_ in (stored_key.id, identity.binding_id(stored_key.id))
    ]


def forget(runtime: Runtime, audit: Audit, ids: list[bytes]) -> int:
    store = runtime.store

    def forget_all() -> int:
        # Since the operator looked, an attempt may have begun to resume one, or made it a case.
        found = (stored for stored in _read(store, ids) if stored.record)
        records = (s.record for s in found if not (s.unsettled and s.unsettled.running))
        forgotten = []
        for record in filter(None, records):
            if record.state not in (State.UNKNOWN, State.DOMAIN):
                forgotten.append(record.id)
                is_task = record.route.startswith(TASK_ROUTE)
                prefix = None if is_task else record.id[: identity.CALLER_BYTES]
                audit.enter("forget", record.id, record.route, prefix)
        return store.inventory.forget(forgotten)

    return audit.transact(forget_all)
