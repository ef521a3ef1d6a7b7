"""``idem.once``: a function that runs once per name and key, in the caller's transaction."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import flask
from sqlalchemy.orm import Session, SessionTransaction

from ..config.options import OnceOptions, Scope, check_against
from ..errors import UsageError
from ..storage import identity
from ..storage.records import State
from ..wire import exact_json
from .results import Results
from .runtime import Runtime
from .surroundings import current_attempt

_MILLISECOND = timedelta(milliseconds=1)


class Once(NamedTuple):
    """The function's first result, and whether this call was the one that ran it."""

    value: Any
    ran: bool


def run_once(
    runtime: Runtime, name: str, key: Scope, function: Callable[[], Any], options: OnceOptions
) -> Once:
    parts = identity.as_parts(key, "A domain key")
    if not isinstance(name, str) or not parts or not all(parts):
        raise UsageError("idem.once takes a name that is a str, and a key with no empty part.")
    check_against(OnceOptions, options)
    record_id = identity.domain_id(name, parts)
    # The id stands for no payload, which is compared with none.
    fingerprint = _fingerprint(record_id, options["payload"]) if "payload" in options else record_id
    retention_ms = options["retention"] // _MILLISECOND if "retention" in options else None
    store, session = runtime.store, runtime.sessions.current()
    fence = store.fence

    # The caller may catch a failure and commit, and must not commit a key with no effect.
    store.database.begin(runtime.main_connection())
    with session.begin_nested() as savepoint:
        connection = runtime.main_connection()
        # The key is taken first, so that a rival waits here and never runs the function at all.
        taken = fence.build(record_id, State.DOMAIN, fingerprint, name, "null")
        if (earlier := fence.insert_or_read(connection, taken, retention_ms)) is None:
            result = _call(function, session, savepoint, f"idem.once({name!r}, ...)")
            if result != "null":
                done = fence.build(record_id, State.DOMAIN, fingerprint, name, result)
                pooled = connection.connection
                with store.database.translating(pooled):
                    fence.write(pooled, done, seen=taken.revision, retention_ms=retention_ms)
            return Once(json.loads(result), ran=True)
    first_fingerprint, payload = earlier
    if first_fingerprint != fingerprint and record_id not in (first_fingerprint, fingerprint):
        running = current_attempt.get()
        policy = running.terms.policy if running else runtime.settings.policy
        raise policy.error("reused", f"This {name} is already known, with other details.")
    return Once(json.loads(store.payloads.unpack(record_id, payload, str)), ran=False)


def _fingerprint(record_id: bytes, payload: object) -> bytes:
    try:
        text = flask.json.dumps(payload)
        return identity.digest((record_id, exact_json.canonical(exact_json.loads(text.encode()))))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The payload of idem.once must be JSON: {error}.") from error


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
