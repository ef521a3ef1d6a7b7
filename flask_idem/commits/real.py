"""Real commits: the first one that wrote carries the key's record."""

from collections.abc import Callable
from contextlib import suppress
from threading import RLock
from typing import TYPE_CHECKING, Protocol

from sqlalchemy.pool import PoolProxiedConnection

from ..storage.records import Record, Written

if TYPE_CHECKING:
    from .connection import WatchedConnection


class Recorder(Protocol):
    """Keeps the key's record in step with the view's commits."""

    lock: RLock
    #: Grows with each record that commits.
    version: int
    has_written: bool

    @property
    def has_no_record(self) -> bool: ...

    def record_ahead(self, written: Written) -> None:
        """Commit a record by itself, for writes whose transaction it cannot join."""

    def record_to_carry(self, written: Written, *, is_last: bool = False) -> Record | None:
        """What has to commit with ``written``, if anything has."""

    def join(
        self, pooled: PoolProxiedConnection, record: Record, *, and_commit: bool = False
    ) -> None:
        """Put ``record`` in ``pooled``'s transaction."""

    def after_commit(
        self, written: Written, carried: Record | None = None, *, is_certain: bool = True
    ) -> None: ...


def commit_with_record(
    connection: "WatchedConnection",
    pooled: PoolProxiedConnection,
    written: Written,
    commit: Callable[[], None],
) -> None:
    """Commit the view's writes and the record together, or neither."""
    watch, raw, dialect = connection.watch, connection.raw, connection.site.dialect
    recorder, database = watch.recorder, watch.database
    record, is_commit_sent = None, False
    with recorder.lock:
        try:
            watch.raise_if_doomed()
            connection.renew_joined_lease(pooled)
            if connection.can_carry_record:
                is_last = watch.is_answered and not watch.has_uncommitted_writes(besides=connection)
                record = recorder.record_to_carry(written, is_last=is_last)
            else:
                recorder.record_ahead(written)
            if record:
                is_commit_sent = recorder.has_no_record and database.can_share_a_trip(raw, commit)
                recorder.join(pooled, record, and_commit=is_commit_sent)
            is_commit_sent = True
            commit()  # If it has gone with the record, the driver sends nothing more.
        except BaseException as error:
            # A refused record leaves its transaction aborted, where a failed COMMIT ends it.
            if is_commit_sent and not dialect.driver.has_failed(raw):
                if not dialect.proves_rollback(error):
                    recorder.after_commit(written, record, is_certain=False)
                _after_failed_commit(connection, error)
            else:
                _after_refused_record(connection)
            raise
        recorder.after_commit(written, record)
    connection.end_transaction()


def _after_failed_commit(connection: "WatchedConnection", error: BaseException) -> None:
    connection.failed(error)
    if not connection.site.dialect.single_writer:  # SQLite alone leaves the transaction open.
        connection.end_transaction(is_lost=True)


def _after_refused_record(connection: "WatchedConnection") -> None:
    watch = connection.watch
    watch.has_failed_writes |= not watch.authors.is_in_view
    # SQLAlchemy takes a failed commit to have ended its transaction.
    if watch.enclosing() is None:
        with suppress(Exception):
            connection.raw.rollback()
    connection.end_transaction(is_lost=True)
