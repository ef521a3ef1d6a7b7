"""Moves everything that is stored to the newest encryption key."""

from itertools import chain
from typing import NamedTuple

from ..database.compiled import Row
from ..errors import UsageError
from ..storage.fingerprints import encrypted_redirect_id
from ..storage.store import Store


class Rekeyed(NamedTuple):
    """How many rows have been moved to the newest key, and how many could not be."""

    encrypted: int
    #: How many rows need a key that is not set, or a newer version.
    unreadable: int


def rekey(store: Store) -> Rekeyed:
    """Encrypt each record and task again. One that changes meanwhile is left as it was written."""
    encrypted = unreadable = 0
    tables = [(store.database.tables.records, _rekey_record)]
    if store.tasks:
        tables.append((store.tasks.table, _rekey_task))
    for table, rekey_row in tables:
        for row in chain.from_iterable(store.inventory.pages(table)):
            try:
                encrypted += rekey_row(store, row)
            except UsageError:
                unreadable += 1
    return Rekeyed(encrypted, unreadable)


def _rekey_record(store: Store, row: Row) -> int:
    content = store.payloads.unpack(row.id, row.payload, object)
    record_id, fingerprint = row.id, store.fingerprints.encrypt(row.id, row.fingerprint, row.state)
    if row.id == encrypted_redirect_id(row.id, row.fingerprint):
        record_id = encrypted_redirect_id(row.id, fingerprint)
        if record_id != row.id and store.inventory.entry(record_id):
            return store.inventory.forget([row.id])  # A retry has stored it under the new key.
    payload = store.payloads.pack(record_id, content)
    records = store.database.tables.records
    return store.inventory.rewrite(
        records, row, id=record_id, fingerprint=fingerprint, payload=payload
    )


def _rekey_task(store: Store, row: Row) -> int:
    payload = store.payloads.pack(row.id, store.payloads.unpack(row.id, row.payload, object))
    return store.inventory.rewrite(store.task_queue().table, row, payload=payload)
