"""Runs the function of ``idem.once`` once per name and key, in the caller's transaction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import flask
import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction

from ..commits.changes import WRITES, connections_of, count_of, innermost
from ..commits.confinement import Confinement
from ..commits.hold import ROLLED_BACK
from ..commits.pending import expect_commit
from ..config.options import MILLISECOND, OnceOptions, Scope, check_against, check_storable
from ..errors import UsageError
from ..storage import identity, values
from ..storage.records import State
from ..wire import exact_json
from .callbacks import CALLBACKS
from .context import current_watch, running_attempt
from .results import Results
from .runtime import Runtime

T = TypeVar("T")


#: In a session's ``vars``, the transaction in which a function is running, and that function's
#: name.
RUNNING = "flask_idem.once"


class Once(NamedTuple, Generic[T]):
    """The function's first result, and whether this call was the one that ran it."""

    value: T
    ran: bool


def run_once(
    runtime: Runtime, name: str, key: Scope, function: Callable[[], T], options: OnceOptions
) -> Once[T]:
    """Insert the domain key and run ``function``, or return the result stored under the key."""
    parts = identity.as_parts(key, "A domain key")
    if not isinstance(name, str) or not parts or not all(parts):
        raise UsageError("idem.once takes a name that is a str, and a key with no empty part.")
    check_against(OnceOptions, options)
    record_id = identity.domain_id(check_storable(name, "A domain key's name"), parts)
    # With no payload the id serves as the fingerprint, and nothing is compared.
    fingerprint = _fingerprint(record_id, options["payload"]) if "payload" in options else record_id
    retention_ms = options["retention"] // MILLISECOND if "retention" in options else None
    store, session = runtime.store, runtime.sessions.chosen(options.get("session"))
    fence, is_idle = store.fence, _is_idle(runtime, session)

    if (earlier := fence.find(record_id) if is_idle else None) is None:
        with _all_or_nothing(runtime, session, is_idle) as transaction:
            connection = runtime.main_connection(session)
            # Insert the key first, so that a concurrent call waits here and does not run too.
            taken = fence.build(record_id, State.DOMAIN, fingerprint, name, "null")
            if (earlier := fence.insert_or_read(connection, taken, retention_ms)) is None:
                what = f"idem.once({name!r}, ...)"
                result = _call(runtime, function, what, connection, transaction)
                done = fence.build(record_id, State.DOMAIN, fingerprint, name, result)
                # Written even if it is null, since that shows the transaction to be still alive.
                if not fence.complete(connection, done, taken.revision, retention_ms):
                    raise UsageError(ROLLED_BACK)
                expect_commit(session, connection, f"The key of {what}")
                return Once(values.decode(result), ran=True)
    first_fingerprint, payload = earlier
    is_compared = record_id not in (first_fingerprint, fingerprint)
    if is_compared and not store.fingerprints.is_same(record_id, first_fingerprint, fingerprint):
        running = running_attempt()
        policy = running.terms.policy if running else runtime.settings.policy
        raise policy.error("reused", f"This {name} is already known, with other details.")
    return Once(values.decode(store.payloads.unpack(record_id, payload, str)), ran=False)


def _is_idle(runtime: Runtime, session: Session) -> bool:
    """Tell whether a known key needs no transaction at all, and a new one no savepoint."""
    watch, running = current_watch(), running_attempt()
    return not (
        session.in_transaction()
        # A rollback would drop these callbacks, and expire these objects.
        or (running.callbacks if running else vars(session).get(CALLBACKS))
        or (session.identity_map and not session.expire_on_commit)
        or runtime.bound_connection(session)
        or (watch and watch.router.should_wait)
    )


@contextmanager
def _all_or_nothing(
    runtime: Runtime, session: Session, is_idle: bool
) -> Iterator[SessionTransaction]:
    """Roll the key back if the block fails, since the caller may catch the error and commit."""
    database, connection = runtime.store.database, runtime.main_connection(session)
    database.begin(connection)
    if database.dialect.is_outside_transaction(connection.connection):
        raise UsageError("idem.once needs a transaction, and this session is in AUTOCOMMIT mode.")
    if not is_idle:
        with session.begin_nested() as savepoint:
            writes = count_of(connection, WRITES)
            try:
                yield savepoint
            except BaseException:
                vars(connection)[WRITES] = writes  # Or the undone key would attract later tasks.
                raise
        return
    transaction = session.get_transaction()
    assert transaction is not None
    try:
        yield transaction
    except BaseException:
        session.rollback()
        raise


def _fingerprint(record_id: bytes, payload: object) -> bytes:
    try:
        text = flask.json.dumps(payload)
        return identity.digest((record_id, exact_json.canonical(exact_json.loads(text.encode()))))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The payload of idem.once must be JSON: {error}.") from error


def _call(
    runtime: Runtime,
    function: Callable[[], Any],
    what: str,
    connection: sa.Connection,
    transaction: SessionTransaction,
) -> str:
    """Run the function, whose writes must all be in the transaction that has its key."""
    attempt, session = running_attempt(), transaction.session
    advice = (
        "Pass the session through which it writes as session=, and write only to the main database."
        f" The default is {runtime.sessions.name}."
    )

    def refuse_write_elsewhere(other: sa.Connection) -> None:
        if other is not connection and (
            other in connections_of(session) or runtime.owns(other.engine)
        ):
            raise UsageError(
                f"The function of {what} writes through another bind, connection or session to"
                f" {other.engine.url!r}, so its write and its key could not commit together."
                f" {advice}"
            )

    earlier, vars(session)[RUNNING] = vars(session).get(RUNNING), (transaction, what)
    try:
        with Confinement(f"The function of {what}", advice, lambda: session) as confinement:
            confinement.before_write = refuse_write_elsewhere
            try:
                result = (attempt.results if attempt else Results()).encode(function(), what)
            except Exception:
                confinement.check(may_flush=False)  # They would commit later, with no key.
                raise
            if not transaction.is_active:
                raise _ended_error(what)
            session.flush()
    finally:
        vars(session)[RUNNING] = earlier
    return result


def _ended_error(what: str) -> UsageError:
    return UsageError(f"The function of {what} must not commit or roll back. Its caller does.")


def refuse_the_functions_commit(session: Session) -> None:
    """Raise if a running function is about to commit the transaction that has its key."""
    transaction, what = vars(session)[RUNNING]
    if innermost(session) is transaction:
        raise _ended_error(what)
