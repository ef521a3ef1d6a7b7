"""Runs our statements on the app's database, and translates their errors."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from .compiled import OWN_SESSION, Compiled, CompileTarget, Row
from .dialects import UNKNOWN_DIALECT, SQLite, dialect_of
from .drivers import DRIVERS
from .failures import ConnectionLost, Failure, Unavailable
from .pool import Collect, Isolated, NoConnection, OwnPool, PendingReply, SharedConnection, Work
from .senders import Values
from .watchdog import Watchdog

T = TypeVar("T")

#: The connection whose transaction a statement has to join, or ``None`` for our own pool.
Via = PoolProxiedConnection | None

#: How long we try again while other writers are in the way.
_PATIENCE_SECONDS = 5.0
#: How long a pooler is given to spare a second session, and how long its refusal is remembered.
_SECOND_SESSION_SECONDS, _CROWDED_SECONDS = 0.25, 5.0

#: A database is idle if its app has not used it for this long. So many are treated as usual.
_IDLE_SECONDS, _MOST_IDLE = 60, 8
_idle: WeakSet["Database"] = WeakSet()
_numbers = count()

#: A parent process's pools. Closing or collecting them would end its connections.
_inherited: list[object] = []


class Deadlines(NamedTuple):
    """The seconds allowed for work on the connection at hand, and for a retry on a new one."""

    first: float
    second: float


#: The deadlines for an operator's statement that reads a whole table.
_SCAN = Deadlines(600, 600)

#: The connection that takes all of a database's statements, during ``Database.together``.
_together: ContextVar[tuple["Database", PoolProxiedConnection] | None] = ContextVar(
    "flask_idem.together", default=None
)


class Database:
    """Runs our statements on our own pool, or on one of the app's connections.

    Every statement is for the schema in which our own connections find the table ``landmark``.
    ``enclosing`` finds the connection of a test's transaction, which must see and undo what we do.
    """

    #: What to tell the app if a statement's table or column does not exist.
    missing_table_advice: str

    def __init__(
        self,
        engine: sa.Engine,
        landmark: sa.Table,
        deadlines: Deadlines,
        enclosing: Callable[[], sa.Connection | None],
        isolated: Isolated,
    ) -> None:
        self.dialect = dialect_of(engine)
        if self.dialect is UNKNOWN_DIALECT:
            raise UsageError(
                f"flask_idem does not support {engine.name}+{engine.driver}. Use PostgreSQL, MySQL,"
                f" MariaDB or SQLite, with one of these drivers: {', '.join(DRIVERS)}."
            )
        self.engine = engine
        self._landmark = landmark
        self.enclosing = enclosing
        self._isolated = isolated
        self.in_memory = self.dialect.is_in_memory(engine)
        self.driver_error: type[Exception] = engine.dialect.loaded_dbapi.Error
        self.is_behind_pooler = False
        self._deadlines = deadlines
        self._pools: dict[int, OwnPool | SharedConnection] = {}
        self._target: CompileTarget | None = None
        if not self.dialect.is_remote:
            self.dialect.refuse_an_old_server(engine.dialect)
            self._target = self._target_with(None)
        self._needs_survey = self._target is None
        self._crowded_until = 0.0
        #: When the app or one of its tasks last used it. Polls and sweeps do not count.
        self.used_at, self._number = time.monotonic(), next(_numbers)
        # What invalidates one of the app's connections, such as a failover, affects ours too.
        sa.event.listen(engine, "invalidate", lambda *_: self.close())

    # Statements

    def compile(self, statement: sa.ClauseElement) -> Compiled:
        return Compiled(statement, lambda: self._target or self.run(self._surveyed))

    def run(self, work: Work[T], deadlines: Deadlines | None = None) -> T:
        """Run ``work``, which must be safe to repeat, for code that has no attempt."""
        if (together := _together.get()) and together[0] is self:
            return work(together[1])
        if enclosing := self.enclosing():
            return self.run_in(enclosing.connection, work)
        return self.run_alone(work, deadlines)

    def together(self, function: Callable[[], T], deadlines: Deadlines, via: Via = None) -> T:
        """Run all the statements of ``function`` on one connection, and under one deadline."""
        work = partial(self.on, function=function)
        return self.run_in(via, work) if via else self.run(work, deadlines)

    def on(self, pooled: PoolProxiedConnection, function: Callable[[], T]) -> T:
        """Run all the statements of ``function`` on this connection."""
        token = _together.set((self, pooled))
        try:
            return function()
        finally:
            _together.reset(token)

    def transact(self, function: Callable[[], T], via: Via = None) -> T:
        """Run all the statements of ``function`` in one transaction: ours, or that of ``via``."""

        def work(pooled: PoolProxiedConnection) -> T:
            with self.all_or_nothing(pooled):
                return function()

        return self.together(partial(self.run, work), _SCAN, via)

    def run_in(self, pooled: PoolProxiedConnection, work: Work[T]) -> T:
        """Run ``work`` in the app's transaction."""
        with self.translating(pooled):
            return work(pooled)

    def run_beside(self, work: Work[T], transaction: PoolProxiedConnection) -> T:
        """Behind a pooler, run ``work`` on our own pool if we can, and else in ``transaction``.

        Each of the pooler's sessions may be held by a request that is waiting for a second one.
        """
        if time.monotonic() > self._crowded_until:
            try:
                return self.run_alone(work, Deadlines(_SECOND_SESSION_SECONDS, 0))
            except Unavailable:
                self._crowded_until = time.monotonic() + _CROWDED_SECONDS
        descriptor = self.dialect.driver.socket(transaction.dbapi_connection)
        assert descriptor is not None
        with self.translating(transaction, is_rejection_temporary=True):
            limit = Watchdog.of_process().limit
            return limit(transaction, descriptor, work, self._deadlines.second)

    def execute(self, statement: sa.ClauseElement) -> int:
        """Run a write that is not on the path of a request, and count the rows it touched."""
        return self.run(partial(self.compile(statement).fetch, {}))[0]

    def rows(
        self,
        query: sa.ClauseElement | Compiled,
        values: Values | None = None,
        *,
        scans: bool = False,
    ) -> list[Row]:
        if isinstance(query, Compiled):
            return self.run(partial(query.fetch, values or {}))[1]
        return self.run(partial(self.compile(query).fetch, {}), _SCAN if scans else None)[1]

    @contextmanager
    def all_or_nothing(self, pooled: PoolProxiedConnection) -> Iterator[None]:
        """Make one transaction of the block's statements, if each would commit by itself."""
        raw, send = pooled.dbapi_connection, self.dialect.send
        if not self.dialect.is_outside_transaction(pooled):
            yield
            return
        send(raw, "BEGIN")
        try:
            yield
            send(raw, "COMMIT")
        except BaseException as error:
            if pooled.is_valid:
                pooled.invalidate(error)  # The server rolls back what a closed connection leaves.
            raise

    def can_share_a_trip(self, raw: Any, commit: object) -> bool:
        """Tell whether our statement and the COMMIT can be sent in one round trip."""
        # A pipeline's last message gets no answer, and a pooler might keep a session waiting on it.
        return not self.is_behind_pooler and self.dialect.driver.can_share_a_trip(raw, commit)

    def has_written(self, pooled: PoolProxiedConnection, *, has_called: bool) -> bool:
        """Ask whether the app's transaction has written, although no statement has shown that.

        Where the database cannot tell, it has if a query of it ``has_called`` a function.
        """
        dialect, raw = self.dialect, pooled.dbapi_connection
        if not dialect.driver.in_transaction(raw) or dialect.driver.has_failed(raw):
            return False
        if isinstance(dialect, SQLite):
            return self.in_memory or self.run_alone(dialect.is_locked)
        with suppress(self.driver_error):
            if not (dialect.detection_is_costly or dialect.driver.is_busy(raw)):
                return dialect.detector(raw, False)(not has_called)
        return has_called

    def begin(self, connection: sa.Connection) -> None:
        with self.translating(connection.connection):
            self.dialect.begin(connection.connection.dbapi_connection)

    # Our own pool

    @property
    def has_spare_connection(self) -> bool:
        """Whether a read on our pool never waits for the app's open transaction to end."""
        return self.dialect.is_remote and not self.is_behind_pooler

    @property
    def sends_without_waiting(self) -> bool:
        """Whether that can be done. A pooler may drop a statement whose client has gone."""
        return self.dialect.driver.sends_without_waiting and not self.is_behind_pooler

    def send_without_waiting(
        self, write: Compiled, values: Values, tell: Callable[[int], None]
    ) -> Collect | None:
        """Send a write on our own pool without waiting, or return ``None`` if that cannot be done.

        The function that is returned waits for the row count. If the connection is needed before
        that is called, ``tell`` is given the count instead. A write that has failed counts as 0.
        """

        def start(pooled: PoolProxiedConnection) -> PendingReply | None:
            if not pooled.info[OWN_SESSION]:
                return None
            return PendingReply(write.send(pooled, values), tell, threading.get_ident())

        pool = self._pool()
        assert isinstance(pool, OwnPool)
        try:
            return pool.send(start, self._deadlines.first)
        except (self.driver_error, TimeoutError):
            return None

    def run_alone(self, work: Work[T], deadlines: Deadlines | None = None) -> T:
        """Run ``work``, which must be safe to repeat, on our own pool.

        It gets one more try on a new connection, since the first may date from before a failover.
        """
        if self._target is None and work != self._survey:
            self.run_alone(self._survey, deadlines)  # Now, before ``work`` holds a connection.
        (seconds, on_new_connection), since = deadlines or self._deadlines, time.monotonic()
        while True:
            pool = self._pool()
            try:
                return pool.use(work, seconds)
            except (self.driver_error, TimeoutError) as error:
                failure = self._failure(error)
                if failure is Failure.CONTENTION and time.monotonic() < since + _PATIENCE_SECONDS:
                    time.sleep(0.002)
                    continue
                if failure in (Failure.OUTAGE, Failure.SERVER_REJECTED):
                    if not isinstance(error, NoConnection):
                        pool.close()
                    seconds, on_new_connection = on_new_connection, 0
                    if seconds:
                        continue
                raise self._translated(error, failure) from error

    def _pool(self) -> OwnPool | SharedConnection:
        """Return this process's pool. It is made at first use, to get listeners added later."""
        pid, engine = os.getpid(), self.engine
        pool = self._pools.get(pid)
        if pool is not None and pool.is_open and pool.model is engine.pool:
            return pool
        self.close()
        _inherited.extend(self._pools.pop(other) for other in self._pools.keys() - {pid})
        if self.in_memory:
            pool = SharedConnection(engine, self._isolated)
        else:
            lock_seconds = 0.8 * self._deadlines.first
            pool = OwnPool(engine, self.dialect, lock_seconds, self._isolated, self.is_resting)
        return self._pools.setdefault(pid, pool)

    def close_unused(self) -> None:
        """Close those of our connections that have been idle for too long."""
        if time.monotonic() - self.used_at > _IDLE_SECONDS:
            _idle.add(self)
        else:
            _idle.discard(self)
        if isinstance(pool := self._pools.get(os.getpid()), OwnPool):
            pool.close_unused()

    def is_resting(self) -> bool:
        """Tell whether this is one of many idle databases, as a process with many tenants has.

        Those keep no connection, and take turns to be polled.
        """
        return time.monotonic() - self.used_at > _IDLE_SECONDS and len(_idle) > _MOST_IDLE

    def has_turn(self, poll: int) -> bool:
        turns = -(-len(_idle) // _MOST_IDLE) if self.is_resting() else 1
        return (poll + self._number) % turns == 0

    def close(self) -> None:
        """Close our connections. The next statement opens a new one."""
        _idle.discard(self)
        if pool := self._pools.pop(os.getpid(), None):
            pool.close()

    # What we have to ask once

    def survey_once(self) -> None:
        """Find our tables' schema and any pooler, before the request holds the pooler's session."""
        if self._needs_survey:
            with suppress(sa.exc.DBAPIError, UsageError):  # The gate reports the same error.
                self.run(self._surveyed)
            self._needs_survey = False

    def _surveyed(self, pooled: PoolProxiedConnection) -> CompileTarget:
        return self._target or self._survey(pooled)

    def _survey(self, pooled: PoolProxiedConnection) -> CompileTarget:
        raw, landmark = pooled.dbapi_connection, self._landmark
        self.dialect.refuse_an_old_server(self.engine.dialect)
        schema, self.is_behind_pooler = self.dialect.survey(raw, landmark.name)
        target = self._target_with(schema)
        if not (landmark.schema or None in target.schemas):
            raise UsageError(self.missing_table_advice)
        self._target = target
        return target

    def _target_with(self, schema: str | None) -> CompileTarget:
        """Return how to compile our statements, for tables that our pool finds in ``schema``.

        The statements name that schema, because a request's search_path may differ.
        """
        engine = self.engine
        schemas = dict(engine.get_execution_options().get("schema_translate_map") or {})
        if schema:
            schemas.setdefault(None, schema)
        return CompileTarget(engine.dialect, self.dialect.driver, schemas, self.is_behind_pooler)

    @property
    def location(self) -> Hashable:
        """A value that is equal for apps that share our tables, once each has run a statement."""
        schemas = self._target.schemas.items() if self._target else ()
        database = self.engine.pool if self.in_memory else self.engine.url
        return database, self._landmark.schema, *schemas

    @cached_property
    def payload_limit(self) -> int | None:
        query = self.dialect.payload_limit
        return None if query is None else int(self.rows(query)[0][0])

    # Errors

    @contextmanager
    def translating(
        self, pooled: PoolProxiedConnection, *, is_rejection_temporary: bool = False
    ) -> Iterator[None]:
        """Handle the errors of our statements on the app's connection as SQLAlchemy would.

        There it may be the app's transaction, and not the server, that is read-only or out of time.
        So such an error counts as temporary only with ``is_rejection_temporary``.
        """
        try:
            yield
        except sa.exc.DBAPIError as error:
            self.explain_missing_table(error)
            raise
        except (self.driver_error, TimeoutError) as error:
            failure = self._failure(error, pooled if pooled.is_valid else None)
            if failure is Failure.OUTAGE and pooled.is_valid:
                pooled.invalidate(error)
            if failure is Failure.SERVER_REJECTED and not is_rejection_temporary:
                failure = None
            raise self._translated(error, failure) from error

    def _failure(self, error: Any, pooled: Via = None) -> Failure | None:
        is_disconnect = self.engine.dialect.is_disconnect
        if isinstance(error, TimeoutError) or is_disconnect(error, pooled, None):
            return Failure.OUTAGE
        return self.dialect.failure(error)

    def _translated(self, error: Exception, failure: Failure | None) -> Exception:
        if failure is Failure.MISSING_TABLE:
            return UsageError(self.missing_table_advice)
        if failure in (Failure.CONTENTION, Failure.OUTAGE, Failure.SERVER_REJECTED):
            return Unavailable(error)
        wrapped: Exception = sa.exc.DBAPIError.instance(
            None, None, error, self.driver_error, dialect=self.engine.dialect
        )
        return wrapped

    def explain_missing_table(self, error: BaseException) -> None:
        """Raise a ``UsageError`` that says what to do, if our table or column is missing."""
        if self.dialect.failure(getattr(error, "orig", error)) is Failure.MISSING_TABLE:
            raise UsageError(self.missing_table_advice) from error

    def is_transient(self, error: BaseException | None) -> bool:
        """Tell whether a request that failed with ``error`` may well succeed in a moment."""
        if isinstance(error, Unavailable | ConnectionLost | sa.exc.TimeoutError):
            return True
        if not isinstance(error, sa.exc.DBAPIError) or error.orig is None:
            return False
        failure = self.dialect.failure(error.orig)
        # With no code, over a connection that lives, it is the driver that refused the statement.
        is_real_outage = error.statement is None or self.dialect.driver.code(error.orig)
        return (
            error.connection_invalidated
            or failure is Failure.CONTENTION
            or (failure is Failure.OUTAGE and bool(is_real_outage))
            # InnoDB drops its savepoints in a deadlock, and the failed rollback hides the cause.
            or self.is_transient(error.orig.__context__)
        )
