"""``idem.once``: a function that runs once per name and key, in the caller's transaction."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy.orm import Session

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
    records, session = runtime.records, runtime.db.session()
    record_id = identity.domain_id(name, identity.as_parts(key, "A domain key"))
    transaction = current_transaction.get()
    pinned = transaction.connection if transaction and transaction.owns(session) else None
    connection = session.connection(bind_arguments={"bind": pinned or runtime.database.engine})

    # The key is taken first, so that a rival waits here and never runs the function at all.
    taken = records.build(record_id, State.DOMAIN, record_id, name, "null")
    if earlier := records.insert_or_read(connection, taken):
        return Once(json.loads(runtime.payloads.unpack(record_id, earlier, str)), ran=False)
    try:
        result = _run_under_savepoint(session, function, f"idem.once({name!r}, ...)")
    except Exception as error:
        # The caller may catch this and commit, and must not commit a key with no effect.
        if connection.in_transaction() and not runtime.database.is_transient(error):
            records.delete(connection.connection, taken)
        raise
    if result != "null":
        done = records.build(record_id, State.DOMAIN, record_id, name, result)
        records.write(connection.connection, done, replacing=taken, retention_ms=None)
    return Once(json.loads(result), ran=True)


def _run_under_savepoint(session: Session, function: Callable[[], Any], what: str) -> str:
    fault = f"The function of {what} must not commit or roll back. Its caller does that."

    def refuse_commit() -> None:
        raise UsageError(fault)

    with session.begin_nested() as savepoint:
        outermost = vars(session).setdefault("commit", refuse_commit) is refuse_commit
        try:
            result = encode_result(function(), what)
        finally:
            if outermost:
                del vars(session)["commit"]
        if not savepoint.is_active:
            raise UsageError(fault)
    return result
