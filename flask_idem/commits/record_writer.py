"""Writes one attempt's versions of the key's record, unless another attempt has written it."""

from collections.abc import Callable

from msgspec import Struct
from sqlalchemy.pool import PoolProxiedConnection

from ..database.failures import Failure
from ..database.pool import Collect, Work
from ..storage.fence import Overtaken
from ..storage.markers import Marker
from ..storage.records import UNSETTLED, Record
from ..storage.store import Store
from .router import StatementRouter


class Revision(Struct, frozen=True):
    """One version of the record. Both fields are ``None`` if there is no record."""

    number: int | None = None
    state: str | None = None


NO_RECORD = Revision()


class RecordWriter:
    """Replaces only the revision that this attempt last saw or wrote, or raises ``Overtaken``.

    A write that joined a transaction is *unconfirmed* until we see that transaction commit. While
    there is one, we read the revision before we rely on it.
    """

    #: How many of this attempt's records have committed.
    commit_count = 0
    is_overtaken = False
    #: The revision of the case that this attempt has saved as a marker, until a record commits.
    _marked: int | None = None

    def __init__(
        self,
        store: Store,
        router: StatementRouter,
        record_id: bytes,
        found: Record | None,
        retention_ms: int | None,
    ) -> None:
        #: The last revision that is known to have committed.
        self.confirmed = Revision(found.revision, found.state) if found else NO_RECORD
        #: The state of each unconfirmed write, by its revision.
        self.unconfirmed: dict[int | None, str] = {}
        self._fence = store.fence
        self._database = store.database
        self._markers = router.markers
        self._router = router
        self._id = record_id
        self._retention_ms = retention_ms

    def write_alone(
        self, record: Record, *, flush: bool = True, in_same_transaction: Work[None] | None = None
    ) -> None:
        """Commit ``record`` by itself if that can be done, with any ``in_same_transaction`` work.

        ``flush`` waits for the disk.
        """

        def write(pooled: PoolProxiedConnection, must_flush: bool) -> None:
            if in_same_transaction is None:
                self._write(pooled, record, must_flush)
                return
            with self._database.all_or_nothing(pooled):
                self._write(pooled, record, must_flush)
                in_same_transaction(pooled)

        if self._router.write(write, flush=flush or self.has_marker):
            self.confirm(record)

    def write_ahead(self, case: Record) -> None:
        """Make a case last through a crash, before a write that it cannot join."""

        def write(pooled: PoolProxiedConnection) -> None:
            self._write(pooled, case, True)
            self._stop_at_anothers_marker()

        if self._router.write_ahead(write, Marker(case, None), self.check_fence):
            self.confirm(case)
        elif self._markers:
            self._marked, self.unconfirmed[case.revision] = case.revision, case.state

    def check_fence(self, pooled: PoolProxiedConnection) -> None:
        """Raise ``Overtaken`` if another attempt has written a record or saved a marker."""
        self._read(pooled)
        self._stop_at_anothers_marker()

    @property
    def has_marker(self) -> bool:
        return self._marked is not None

    def remove_marker(self) -> None:
        if self._markers and self._marked is not None:
            self._markers.remove(self._id, self._marked)
            self._marked = None

    def _stop_at_anothers_marker(self) -> None:
        marker = self._markers.read(self._id) if self._markers else None
        if marker and marker.record.revision != self._marked:
            self.is_overtaken = True
            raise Overtaken

    def send(self, record: Record, tell: Callable[[int], None]) -> Collect | None:
        """Start to replace the confirmed record, as ``Database.send_without_waiting`` does."""
        seen = self.confirmed.number
        assert seen is not None
        return self._fence.send_replacement(record, seen, self._retention_ms, tell)

    def run_unless_overtaken(self, work: Work[None]) -> None:
        def check_and_run(pooled: PoolProxiedConnection, _flush: bool) -> None:
            self._read(pooled)
            work(pooled)

        self._router.write(check_and_run, flush=True)

    def join(self, pooled: PoolProxiedConnection, record: Record, *, and_commit: bool) -> None:
        """Put ``record`` in the connection's transaction."""
        database = self._database
        try:
            self._write(pooled, record, True, and_commit=and_commit)
            self._stop_at_anothers_marker()
        except database.driver_error as error:
            is_contention = database.dialect.failure(error) is Failure.CONTENTION
            if is_contention and not self._router.joins_the_app:
                self.read()  # At REPEATABLE READ, this is how the fence's refusal looks.
            raise

    def confirm(self, record: Record) -> None:
        self.confirmed = Revision(record.revision, record.state)
        self.unconfirmed.clear()
        self.commit_count += 1
        self.remove_marker()

    def read(self) -> Revision:
        """Return the stored revision. That takes a statement if a write is unconfirmed."""
        return self._router.run(self._read) if self.unconfirmed else self.confirmed

    def delete(self, revision: Revision) -> None:
        self._router.run(lambda p: self._fence.delete(p, self._id, revision.number or 0))
        self.confirmed = NO_RECORD

    def _write(
        self, pooled: PoolProxiedConnection, record: Record, flush: bool, and_commit: bool = False
    ) -> None:
        fence = self._fence
        seen = self._read(pooled) if self.unconfirmed else self.confirmed
        self.unconfirmed[record.revision] = record.state
        retention_ms = None if record.state in UNSETTLED else self._retention_ms
        try:
            if and_commit:
                fence.write_and_commit(pooled, record, retention_ms)
            else:
                fence.write(
                    pooled, record, seen=seen.number, retention_ms=retention_ms, flush=flush
                )
        except Overtaken:
            # The conflict may be with this same write, from an earlier try that seemed to fail.
            is_alone = self._database.dialect.is_outside_transaction(pooled)
            if not (is_alone and fence.revision(pooled, record.id) == record.revision):
                self.is_overtaken = True
                raise

    def _read(self, pooled: PoolProxiedConnection) -> Revision:
        number = self._fence.revision(pooled, self._id)
        if number in self.unconfirmed:
            return Revision(number, self.unconfirmed[number])
        if number not in (None, self.confirmed.number):
            self.is_overtaken = True
            raise Overtaken
        return self.confirmed if number else NO_RECORD
