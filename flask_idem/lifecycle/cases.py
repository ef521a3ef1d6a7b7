"""Closing a recovery case, on an operator's word."""

from ..storage.fence import Overtaken
from ..storage.records import Case, Record, State, StoredResponse
from ..storage.store import Store


def close_case(store: Store, seen: Record, outcome: StoredResponse | None) -> bool:
    """Store ``outcome``, or with none let a retry run. False if the case has changed meanwhile."""
    case, fence = store.payloads.unpack(seen.id, seen.payload, Case), store.fence
    if outcome is not None:
        status = int(outcome.status[:3])
        record = fence.build(seen.id, State.DONE, seen.fingerprint, seen.route, outcome, status)
    elif case.steps:
        record = fence.build(seen.id, State.STEPS, seen.fingerprint, seen.route, case.steps)
    else:
        return store.database.run(lambda pooled: fence.delete(pooled, seen.id, seen.revision))
    try:
        store.database.run(
            lambda pooled: fence.write(
                pooled, record, seen=seen.revision, retention_ms=case.retention_ms
            )
        )
    except Overtaken:
        return False
    return True
