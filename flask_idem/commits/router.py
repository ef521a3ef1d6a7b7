"""Chooses where an attempt's own statements run."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection

from ..database.database import Via
from ..database.failures import Unavailable
from ..database.pool import Work
from ..jobs.leases import Leases
from ..storage.fence import Overtaken
from ..storage.markers import Marker
from ..storage.records import Operation
from ..storage.store import Store
from .authors import Authors
from .connection import TrackedConnection

T = TypeVar("T")


class StatementRouter:
    """Runs our statements on our own pool, or inside the app's transaction where it must.

    That is so in three situations. A test's transaction has to see and undo them. On SQLite, the
    app's open transaction holds a lock that would block them. And behind a pooler with no free
    session, the gate cannot wait for the request to release one.
    """

    _test_transaction: sa.RootTransaction | None = None
    #: The app's connection in whose open transaction the gate has made the reservation.
    reserved_in: PoolProxiedConnection | None = None
    _renew_lease: Callable[[Via], None] | None = None
    _to_repeat: tuple[Callable[[], None], ...] = ()

    def __init__(
        self, store: Store, authors: Authors, connections: dict[int, TrackedConnection]
    ) -> None:
        self.database = store.database
        #: There are none inside a test's transaction, whose rollback would leave them behind.
        self.markers = store.markers
        self._authors = authors
        #: The connections of this request, after those of any request that it is making.
        self._connections = [connections]

    def include(self, connections: dict[int, TrackedConnection]) -> None:
        """Take the connections of an inner request into account, since they may hold the lock."""
        self._connections = [connections, *self._connections]

    def exclude(self, connections: dict[int, TrackedConnection]) -> None:
        self._connections = [each for each in self._connections if each is not connections]

    def enclose_in(self, connection: sa.Connection) -> None:
        self._test_transaction, self.markers = connection.get_transaction(), None

    @property
    def enclosing(self) -> sa.Connection | None:
        """The connection of a test's transaction, for as long as that encloses the request."""
        transaction = self._test_transaction
        return transaction.connection if transaction and transaction.is_active else None

    @property
    def joins_the_app(self) -> bool:
        """Whether a statement that ran now would commit only with the app's transaction."""
        return self._via() is not None

    @property
    def has_open_transaction(self) -> bool:
        return self._open_transaction() is not None

    @property
    def should_wait(self) -> bool:
        """Whether a statement that is not urgent should wait until the app's transaction ends."""
        is_short_of_sessions = self.database.is_behind_pooler and self._open_transaction()
        return bool(is_short_of_sessions or self._via() or (self.markers and self._is_reading()))

    def run(self, work: Work[T]) -> T:
        """Run ``work``, which must be safe to repeat."""
        via = self._via()
        return self.database.run_in(via, work) if via else self.database.run_alone(work)

    def write(self, work: Callable[[PoolProxiedConnection, bool], object], *, flush: bool) -> bool:
        """Run ``work``, and return whether it has committed.

        ``flush`` asks that the commit wait for the disk, and is passed on to ``work``. In the app's
        transaction ``work`` always gets true, or the app's own writes would skip the flush too.
        """
        database = self.database
        if via := self._via():
            database.run_in(via, lambda pooled: work(pooled, True))
            return False

        def write_alone(pooled: PoolProxiedConnection) -> None:
            raw, must_flush = pooled.dbapi_connection, flush and not database.in_memory
            with database.dialect.flushing(raw) if must_flush else nullcontext():
                work(pooled, flush)

        database.run_alone(write_alone)
        return True

    def write_ahead(self, work: Work[object], marker: Marker, check_fence: Work[object]) -> bool:
        """Run ``work`` so that a crash cannot lose it, and return whether it has committed.

        On SQLite, ``marker`` takes its place where a commit would wait for the request or upset it.
        If ``work`` cannot even be tried, ``check_fence`` does by reading what it would have done.
        """
        database, markers = self.database, self.markers
        if markers is None:
            return self.write(lambda pooled, _: work(pooled), flush=True)
        is_open = self.has_open_transaction
        if is_open and database.run_alone(markers.is_locked):
            # If a write cannot join the request's transaction, the lock is another request's.
            with suppress(Unavailable):
                if via := self._via():
                    database.run_in(via, work)
                else:  # Another thread may not use the request's connection.
                    database.run_alone(check_fence)
                markers.save(marker)
                return False
        may_commit = not (is_open or self._is_reading())
        return database.run_alone(
            partial(markers.commit_or_save, work, marker, may_commit=may_commit)
        )

    def repeat_after_transaction(self, *writes: Callable[[], None]) -> None:
        """If our statements are joining the app's transaction, call these once that has ended."""
        self._to_repeat = writes if self.joins_the_app and not self.enclosing else ()

    def roll_back(self, connection: TrackedConnection) -> None:
        """Roll back beneath SQLAlchemy, unless the transaction may be a test's."""
        if self._test_transaction is None:
            with suppress(Exception):
                connection.raw.rollback()

    def run_at_gate(self, work: Work[T]) -> T:
        """Run ``work``, which cannot wait and is safe in any transaction."""
        connection = self._open_transaction() if self.database.is_behind_pooler else None
        if connection is None or self.enclosing or not (held := connection.pooled):
            return self.run(work)

        def beside_or_inside(pooled: PoolProxiedConnection) -> T:
            if pooled is held:
                self.reserved_in = held
                connection.note_other_write()
            return work(pooled)

        return self.database.run_beside(beside_or_inside, held)

    # A reservation in the app's transaction, which no other connection can renew

    def keep_lease(self, leases: Leases, operation: Operation) -> None:
        """Behind a pooler, take over the renewals while the reservation is uncommitted."""
        if self.database.is_behind_pooler:
            leases.pause_while(
                operation, lambda: bool(self.reserved_in and self.reserved_in.is_valid)
            )
            self._renew_lease = partial(leases.renew_now, operation)

    def before_commit(self, pooled: PoolProxiedConnection) -> None:
        """Renew a lease that is in this transaction, so that it has not lapsed when it commits."""
        if pooled is self.reserved_in and self._renew_lease:
            self._renew_lease(pooled)

    def transaction_ended(self, pooled: PoolProxiedConnection, *, reserve_again: bool) -> None:
        """Forget a reservation that was in this transaction, and with ``reserve_again`` remake it.

        Raise ``Overtaken`` if another attempt has reserved the key meanwhile.
        """
        if self._to_repeat and not self.joins_the_app:
            writes, self._to_repeat = self._to_repeat, ()
            with suppress(sa.exc.DBAPIError, Overtaken):  # As after a crash, a retry takes over.
                for write in writes:
                    write()
        if pooled is self.reserved_in:
            self.reserved_in = None
            if reserve_again and self._renew_lease:
                self._renew_lease(None)

    def _via(self) -> Via:
        """Return the app's connection that our statements must use, or ``None`` for our pool."""
        if self._test_transaction and (enclosing := self.enclosing):
            return enclosing.connection
        database = self.database
        # Another thread may not use the request's connection, unless there is only that one.
        if database.dialect.single_writer and (
            database.in_memory or self._authors.is_on_own_thread()
        ):
            connection = self._open_transaction()
            return connection.pooled if connection else None
        return None

    def _open_transaction(self) -> TrackedConnection | None:
        for connection in self._connections_to_main_database():
            if connection.driver.in_transaction(connection.raw):
                return connection
        return None

    def _is_reading(self) -> bool:
        return any(connection.cursors for connection in self._connections_to_main_database())

    def _connections_to_main_database(self) -> list[TrackedConnection]:
        main = self.database.engine.dialect
        every = (each for group in self._connections for each in list(group.values()))
        return [each for each in every if each.engine.dialect is main and each.pooled]
