"""``idem.once``: a function that runs once per name and key, in the caller's transaction."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import flask
import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction

from ..commits.held import ROLLED_BACK
from ..commits.pin import pin_of
from ..commits.sessions import innermost
from ..commits.watch import current_watch
from ..config.options import OnceOptions, Scope, check_against
from ..errors import UsageError
from ..storage import identity
from ..storage.records import State
from ..wire import exact_json
from .callbacks import callbacks_of
from .results import Results
from .runtime import Runtime
from .surroundings import current_attempt

_MILLISECOND = timedelta(milliseconds=1)
#: Each transaction or savepoint in which a function is running, with the error for ending it.
_running_in: dict[SessionTransaction | None, str] = {}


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
    fence, is_idle = store.fence, _is_idle(runtime, session)

    if (earlier := fence.find(record_id) if is_idle else None) is None:
        with _all_or_nothing(runtime, session, is_idle) as transaction:
            connection = runtime.main_connection()
            # The key is taken first, so that a rival waits here and never runs the function.
            taken = fence.build(record_id, State.DOMAIN, fingerprint, name, "null")
            if (earlier := fence.insert_or_read(connection, taken, retention_ms)) is None:
                result = _call(function, transaction, f"idem.once({name!r}, ...)")
                done = fence.build(record_id, State.DOMAIN, fingerprint, name, result)
                # Written even if it is null, since that shows the transaction to be still alive.
                if not fence.complete(connection, done, taken.revision, retention_ms):
                    raise UsageError(ROLLED_BACK)
                return Once(json.loads(result), ran=True)
    first_fingerprint, payload = earlier
    if first_fingerprint != fingerprint and record_id not in (first_fingerprint, fingerprint):
        running = current_attempt.get()
        policy = running.terms.policy if running else runtime.settings.policy
        raise policy.error("reused", f"This {name} is already known, with other details.")
    return Once(json.loads(store.payloads.unpack(record_id, payload, str)), ran=False)


def _is_idle(runtime: Runtime, session: Session) -> bool:
    """If so, a known key needs no transaction at all, and a new one no savepoint."""
    watch = current_watch.get()
    return not (
        session.in_transaction()
        # A rollback would drop these callbacks, and expire these objects.
        or callbacks_of(session)
        or (session.identity_map and not session.expire_on_commit)
        or runtime.enclosing()
        or pin_of(session)
        or (watch and watch.holds_a_connection_we_need)
    )


@contextmanager
def _all_or_nothing(
    runtime: Runtime, session: Session, is_idle: bool
) -> Iterator[SessionTransaction]:
    """The caller may catch a failure and commit, and must not commit a key with no effect."""
    database, connection = runtime.store.database, runtime.main_connection()
    database.begin(connection)
    if database.dialect.commits_at_once(connection.connection.dbapi_connection, "INSERT"):
        raise UsageError("idem.once needs a transaction, and this session is in AUTOCOMMIT mode.")
    if not is_idle:
        with session.begin_nested() as savepoint:
            yield savepoint
        return
    transaction = session.get_transaction()
    assert transaction is not None
    try:
        yield transaction
        session.flush()
    except BaseException:
        session.rollback()
        raise


def _fingerprint(record_id: bytes, payload: object) -> bytes:
    try:
        text = flask.json.dumps(payload)
        return identity.digest((record_id, exact_json.canonical(exact_json.loads(text.encode()))))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The payload of idem.once must be JSON: {error}.") from error


def _call(function: Callable[[], Any], transaction: SessionTransaction, what: str) -> str:
    running = current_attempt.get()
    refusal = f"The function of {what} must not commit or roll back. Its caller does."
    _running_in[transaction] = refusal
    try:
        result = (running.results if running else Results()).encode(function(), what)
    finally:
        del _running_in[transaction]
    if not transaction.is_active:
        raise UsageError(refusal)
    return result


@sa.event.listens_for(Session, "before_commit")
def _refuse_the_functions_commit(session: Session) -> None:
    if _running_in and (refusal := _running_in.get(innermost(session))):
        raise UsageError(refusal)
