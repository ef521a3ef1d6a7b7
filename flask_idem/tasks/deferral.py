"""Writes a deferred task's row in the current transaction, and sees that it is not lost."""

import sys
from functools import cache

import sqlalchemy as sa
from flask import current_app, has_app_context
from sqlalchemy.orm import Session, SessionTransaction

from ..commits.deferred import forget_rolled_back, note_deferred
from ..commits.sessions import DEFERRED_TASKS, WRITTEN_DATABASES
from ..errors import IdempotencyError, UsageError
from ..lifecycle.context import running_attempt
from ..lifecycle.runtime import Runtime, current_runtime
from ..signals import log
from ..storage.records import Call, TaskKey

#: In a session's ``info``, from just before a commit of tasks until it is real. It is the time at
#: which the first of them was deferred.
COMMITTED_SINCE = "flask_idem.tasks_committed_since"

_APART = (
    "Task {!r} is deferred in a transaction that writes only to another bind, so the two could not"
    " commit together. Defer it beside a write to the main database, or in a transaction of its"
    " own. Idempotency(db, metadata=...) makes another bind the main one."
)
_DROPPED = (
    "Task {!r} was deferred in a transaction that ended with no commit, so it will not run. Call"
    " db.session.commit() after defer(), or db.session.rollback() if dropping it is meant."
)


def defer(runtime: Runtime, name: str, task_id: bytes, call: Call, delay_ms: int) -> None:
    """Add the task's row, unless its key is known."""
    session, connection = runtime.sessions.current(), runtime.main_connection()
    queue, payload = runtime.store.task_queue(), runtime.store.payloads.pack(task_id, call)
    written = {*session.info.get(WRITTEN_DATABASES, ())}
    if call.key is None:
        queue.add(connection, task_id, name, payload, delay_ms)
    elif not _add_with_key(runtime, connection, name, task_id, call.key, payload, delay_ms):
        return
    # The row is not one of the writes that it has to commit with.
    session.info.setdefault(WRITTEN_DATABASES, set()).intersection_update(written)
    note_deferred(session, name)


def _add_with_key(
    runtime: Runtime,
    connection: sa.Connection,
    name: str,
    task_id: bytes,
    key: TaskKey,
    payload: bytes,
    delay_ms: int,
) -> bool:
    """Return whether this has written anything."""
    store, queue = runtime.store, runtime.store.task_queue()
    is_known = False
    while True:
        # A row goes only after its record has committed, so look in that order.
        waiting = queue.read(connection, task_id, is_known=is_known)
        recorded = store.fence.read_fingerprint(connection, task_id)
        if recorded is not None:
            check_same_arguments(runtime, name, task_id, key, recorded)
        if waiting is not None:
            known = store.payloads.unpack(task_id, waiting.payload, Call).key
            if known is None:
                raise reused(runtime, name)
            check_same_arguments(runtime, name, task_id, key, known.fingerprint)
            # A call that fails takes its own row back, so make sure that this one stays.
            if not waiting.is_for_a_call:
                return False
            if queue.adopt(connection, task_id, delay_ms):
                return True
        elif recorded is not None:
            return False
        if queue.add(connection, task_id, name, payload, delay_ms):
            return True
        is_known = True  # A rival has just added it.


def check_same_arguments(
    runtime: Runtime, name: str, task_id: bytes, key: TaskKey, known: bytes
) -> None:
    is_erased = not any(known)
    if not (is_erased or runtime.store.fingerprints.is_same(task_id, known, key.fingerprint)):
        raise reused(runtime, name)


def reused(runtime: Runtime, name: str) -> IdempotencyError:
    running = running_attempt()
    policy = running.terms.policy if running else runtime.settings.policy
    return policy.error("reused", f"This key of task {name} is known, with other arguments.")


@cache
def follow_deferred_tasks() -> None:
    """Listen to every session, from an app's first task on."""
    sa.event.listen(Session, "before_commit", _before_commit)
    sa.event.listen(Session, "after_rollback", forget_rolled_back)
    sa.event.listen(Session, "after_transaction_end", _report_dropped)


def _before_commit(session: Session) -> None:
    if session.in_nested_transaction() or not session.info.get(DEFERRED_TASKS):
        return
    session.flush()
    first, databases = session.info[DEFERRED_TASKS][0], session.info.get(WRITTEN_DATABASES)
    if databases and current_runtime().store.database.engine.dialect not in databases:
        raise UsageError(_APART.format(first.name))
    session.info.setdefault(COMMITTED_SINCE, first.at)
    del session.info[DEFERRED_TASKS]


def _report_dropped(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None and (dropped := session.info.pop(DEFERRED_TASKS, None)):
        for name in dict.fromkeys(task.name for task in dropped):
            log.error("%s", _DROPPED.format(name))
        is_strict = has_app_context() and (current_app.testing or current_app.debug)
        if is_strict and sys.exception() is None:  # It must not hide the error that was the cause.
            raise UsageError(_DROPPED.format(dropped[0].name))
