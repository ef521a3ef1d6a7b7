"""``idem.once``: a function that runs once per name and key, in the caller's transaction."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy.orm import Session, SessionTransaction

from . import identity
from .attempts import encode_result
from .errors import UsageError
from .records import State
from .runtime import Runtime
from .storage.transaction import current_transaction


class Once(NamedTuple):
    """The function's first result, and whether this call was the one that ran it."""

    value: Any
    ran: bool


def run_once(runtime: Runtime, name: str, key: identity.Scope, function: Callable[[], Any]) -> Once:
    parts = identity.as_parts(key, "A domain key")
    if not isinstance(name, str) or not parts or not all(parts):
        raise UsageError("idem.once takes a name that is a str, and a key with no empty part.")
    record_id = identity.domain_id(name, parts)
    records, session = runtime.records, runtime.db.session()
    transaction = current_transaction.get()
    bind = transaction.connection if transaction and transaction.owns(session) else None
    primary = {"bind": bind or runtime.database.engine}

    # The caller may catch a failure and commit, and must not commit a key with no effect.
    runtime.database.begin(session.connection(dict(primary)))
    with session.begin_nested() as savepoint:
        connection = session.connection(primary)
        # The key is taken first, so that a rival waits here and never runs the function at all.
        taken = records.build(record_id, State.DOMAIN, record_id, name, "null")
        if earlier := records.insert_or_read(connection, taken):
            return Once(json.loads(runtime.payloads.unpack(record_id, earlier, str)), ran=False)
        result = _call(function, session, savepoint, f"idem.once({name!r}, ...)")
        if result != "null":
            done = records.build(record_id, State.DOMAIN, record_id, name, result)
            records.write(connection.connection, done, replacing=taken, retention_ms=None)
    return Once(json.loads(result), ran=True)


def _call(
    function: Callable[[], Any], session: Session, savepoint: SessionTransaction, what: str
) -> str:
    def refuse() -> None:
        raise UsageError(f"The function of {what} must not commit or roll back. Its caller does.")

    outermost = vars(session).setdefault("commit", refuse) is refuse
    try:
        result = encode_result(function(), what)
    finally:
        if outermost:
            del vars(session)["commit"]
    if not savepoint.is_active:
        refuse()
    return result
