"""Writes a deferred task's row in the current transaction."""

from functools import partial
from time import monotonic

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ..commits.changes import WRITES, count_of
from ..commits.pending import expect_commit
from ..errors import IdempotencyError, UsageError
from ..lifecycle.context import running_attempt
from ..lifecycle.runtime import Runtime
from ..storage.records import Call, TaskKey
from ..storage.store import Store

_IN_MEMORY = (
    "SQLite in memory has no background worker, so a deferred task runs only when you call"
    " flask_idem.testing.run_tasks(app). Use a file or a server to have tasks run by themselves."
)

#: In a session's ``vars``, the time at which it deferred the first task that no worker has heard
#: of.
DEFERRED_AT = "flask_idem.deferred_at"


def defer(
    runtime: Runtime, session: Session, name: str, task_id: bytes, call: Call, delay_ms: int
) -> None:
    """Add the task's row in the session's transaction, unless its key is known."""
    attempt = running_attempt()
    if attempt and attempt.writes_only_outside(session):
        raise UsageError(
            f"Task {name!r} is deferred while the view's uncommitted writes are in another session"
            " or connection, so the two could not commit together. Pass the session that has them,"
            f" as in {name}.using(session=...).defer(). The default is {runtime.sessions.name}."
        )
    if runtime.store.database.in_memory:
        runtime.warn_once(_IN_MEMORY)
    connection = runtime.main_connection(session)
    queue, payload = runtime.store.task_queue(), runtime.store.payloads.pack(task_id, call)
    writes = count_of(connection, WRITES)
    if call.key is None:
        queue.add(connection, task_id, name, payload, delay_ms)
    elif not _add_with_key(runtime, connection, name, task_id, call.key, payload, delay_ms):
        return
    # The row does not count as a write, or a transaction that writes only to another bind would
    # seem to write to the main database too.
    vars(connection)[WRITES] = writes
    vars(session).setdefault(DEFERRED_AT, monotonic())
    find_row = partial(queue.read, connection, task_id, is_known=False)
    expect_commit(session, connection, f"Task {name!r}", find_row)


def _add_with_key(
    runtime: Runtime,
    connection: sa.Connection,
    name: str,
    task_id: bytes,
    key: TaskKey,
    payload: bytes,
    delay_ms: int,
) -> bool:
    """Add the row unless the key is known, and return whether anything was written."""
    store, queue = runtime.store, runtime.store.task_queue()
    is_known = False
    while True:
        # A row is deleted only after its record has committed, so in this order we see one of them.
        waiting = queue.read(connection, task_id, is_known=is_known)
        recorded = _recorded_fingerprint(store, connection, task_id)
        if recorded is not None:
            check_same_arguments(runtime, name, task_id, key, recorded)
        if waiting is not None:
            known = store.payloads.unpack(task_id, waiting.payload, Call).key
            if known is None:
                raise reused(runtime, name)
            check_same_arguments(runtime, name, task_id, key, known.fingerprint)
            # A call that fails deletes its own row, so make that row a deferred task's.
            if not waiting.is_for_a_call:
                return False
            if queue.make_deferred(connection, task_id, delay_ms):
                return True
        elif recorded is not None:
            return False
        if queue.add(connection, task_id, name, payload, delay_ms):
            return True
        is_known = True  # Another transaction has just added it.


def _recorded_fingerprint(store: Store, connection: sa.Connection, task_id: bytes) -> bytes | None:
    """Read the fingerprint of the task's record on our own pool, which has no old snapshot.

    If there is no connection to spare and the record is missed, the worker finds it and does not
    run the task again.
    """
    if not store.database.has_spare_connection:
        return store.fence.read_fingerprint(connection, task_id)
    found = store.fence.find(task_id)
    return found[0] if found else None


def check_same_arguments(
    runtime: Runtime, name: str, task_id: bytes, key: TaskKey, known: bytes
) -> None:
    """Raise the policy's ``reused`` error unless ``known`` is the fingerprint of ``key``.

    An erased record has lost its fingerprint, and matches any arguments.
    """
    is_erased = not any(known)
    if not (is_erased or runtime.store.fingerprints.is_same(task_id, known, key.fingerprint)):
        raise reused(runtime, name)


def reused(runtime: Runtime, name: str) -> IdempotencyError:
    running = running_attempt()
    policy = running.terms.policy if running else runtime.settings.policy
    return policy.error("reused", f"This key of task {name} is known, with other arguments.")
