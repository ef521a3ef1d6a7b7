"""Runs the function of ``idem.once`` once per name and key, in the caller's transaction."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import flask
import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction

from ..commits.hold import ROLLED_BACK
from ..commits.sessions import innermost
from ..commits.watch import IGNORE
from ..config.options import MILLISECOND, OnceOptions, Scope, check_against
from ..errors import UsageError
from ..storage import identity, values
from ..storage.records import State
from ..wire import exact_json
from .callbacks import CALLBACKS
from .context import current_watch, running_attempt
from .results import Results
from .runtime import Runtime

T = TypeVar("T")


class _Running(NamedTuple):
    """A running function of ``idem.once``, and the transaction in which its key was inserted."""

    what: str
    runtime: Runtime
    connection: sa.Connection
    transaction: SessionTransaction
    #: False inside ``attempt.outside_transaction()``.
    refuses_writes_elsewhere: bool = True


#: Each thread's innermost running function, by thread id.
running_functions: dict[int, _Running] = {}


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
    record_id = identity.domain_id(name, parts)
    # With no payload the id serves as the fingerprint, and nothing is compared.
    fingerprint = _fingerprint(record_id, options["payload"]) if "payload" in options else record_id
    retention_ms = options["retention"] // MILLISECOND if "retention" in options else None
    store, session = runtime.store, runtime.sessions.current()
    fence, is_idle = store.fence, _is_idle(runtime, session)

    if (earlier := fence.find(record_id) if is_idle else None) is None:
        with _all_or_nothing(runtime, session, is_idle) as transaction:
            connection = runtime.main_connection()
            # Insert the key first, so that a concurrent call waits here and does not run too.
            taken = fence.build(record_id, State.DOMAIN, fingerprint, name, "null")
            if (earlier := fence.insert_or_read(connection, taken, retention_ms)) is None:
                what = f"idem.once({name!r}, ...)"
                result = _call(function, _Running(what, runtime, connection, transaction))
                done = fence.build(record_id, State.DOMAIN, fingerprint, name, result)
                # Written even if it is null, since that shows the transaction to be still alive.
                if not fence.complete(connection, done, taken.revision, retention_ms):
                    raise UsageError(ROLLED_BACK)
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
    database, connection = runtime.store.database, runtime.main_connection()
    database.begin(connection)
    if database.dialect.is_outside_transaction(connection.connection):
        raise UsageError("idem.once needs a transaction, and this session is in AUTOCOMMIT mode.")
    if not is_idle:
        with session.begin_nested() as savepoint:
            yield savepoint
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


def _call(function: Callable[[], Any], running: _Running) -> str:
    attempt, transaction = running_attempt(), running.transaction
    with _marked_as_running(running):
        result = (attempt.results if attempt else Results()).encode(function(), running.what)
        if not transaction.is_active:
            raise _ended_error(running)
        transaction.session.flush()
    return result


@contextmanager
def _marked_as_running(running: _Running | None) -> Iterator[None]:
    thread = threading.get_ident()
    earlier = running_functions.get(thread)
    if running:
        running_functions[thread] = running
    try:
        yield
    finally:
        running_functions.pop(thread, None)
        if earlier:
            running_functions[thread] = earlier


def outside_function() -> AbstractContextManager[None]:
    """Let the block write elsewhere, although a function of ``idem.once`` may be running."""
    running = running_functions.get(threading.get_ident())
    return _marked_as_running(running and running._replace(refuses_writes_elsewhere=False))


def refuse_write_elsewhere(connection: sa.Connection) -> None:
    """Raise if a running function's write would not commit with its key."""
    running = running_functions.get(threading.get_ident())
    if not (running and running.refuses_writes_elsewhere) or connection is running.connection:
        return
    engine = connection.engine
    if not engine.get_execution_options().get(IGNORE) and running.runtime.owns(engine):
        raise UsageError(
            f"The function of {running.what} writes through another bind, connection or session,"
            " so its write and its key could not commit together. Write through db.session to the"
            " main database. Idempotency(db, metadata=...) makes another bind the main one."
        )


def _ended_error(running: _Running) -> UsageError:
    return UsageError(
        f"The function of {running.what} must not commit or roll back. Its caller does."
    )


def refuse_the_functions_commit(session: Session) -> None:
    """Raise if a running function is about to commit the transaction that has its key."""
    running = running_functions.get(threading.get_ident())
    if running and innermost(session) is running.transaction:
        raise _ended_error(running)
