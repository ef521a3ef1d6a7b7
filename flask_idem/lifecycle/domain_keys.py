"""``idem.once``: a function that runs once per name and key, in the caller's transaction."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy.orm import Session, SessionTransaction

from ..config.options import Scope
from ..errors import UsageError
from ..storage import identity
from ..storage.records import State
from .attempt import current_attempt
from .results import Results
from .runtime import Runtime


class Once(NamedTuple):
    """The function's first result, and whether this call was the one that ran it."""

    value: Any
    ran: bool


def run_once(runtime: Runtime, name: str, key: Scope, function: Callable[[], Any]) -> Once:
    parts = identity.as_parts(key, "A domain key")
    if not isinstance(name, str) or not parts or not all(parts):
        raise UsageError("idem.once takes a name that is a str, and a key with no empty part.")
    record_id = identity.domain_id(name, parts)
    store, session = runtime.store, runtime.sessions.current()
    fence = store.fence

    # The caller may catch a failure and commit, and must not commit a key with no effect.
    store.database.begin(runtime.main_connection())
    with session.begin_nested() as savepoint:
        connection = runtime.main_connection()
        # The key is taken first, so that a rival waits here and never runs the function at all.
        taken = fence.build(record_id, State.DOMAIN, record_id, name, "null")
        if earlier := fence.insert_or_read(connection, taken):
            return Once(json.loads(store.payloads.unpack(record_id, earlier, str)), ran=False)
        result = _call(function, session, savepoint, f"idem.once({name!r}, ...)")
        if result != "null":
            done = fence.build(record_id, State.DOMAIN, record_id, name, result)
            fence.write(connection.connection, done, seen=taken.revision, retention_ms=None)
    return Once(json.loads(result), ran=True)


def _call(
    function: Callable[[], Any], session: Session, savepoint: SessionTransaction, what: str
) -> str:
    def refuse() -> None:
        raise UsageError(f"The function of {what} must not commit or roll back. Its caller does.")

    running = current_attempt.get()
    outermost = vars(session).setdefault("commit", refuse) is refuse
    try:
        result = (running.results if running else Results()).encode(function(), what)
    finally:
        if outermost:
            del vars(session)["commit"]
    if not savepoint.is_active:
        refuse()
    return result
