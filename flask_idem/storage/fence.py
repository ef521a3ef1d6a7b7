"""Writes records so that, of two attempts that race, only one can commit. This is the fence."""

from collections.abc import Callable

import sqlalchemy as sa
from msgspec.structs import asdict
from sqlalchemy.pool import PoolProxiedConnection

from ..database.failures import Failure, Unavailable
from ..database.pool import Collect
from ..database.senders import Values
from .fingerprints import Fingerprints
from .identity import random_number
from .payloads import Payloads
from .records import Record, State
from .tables import ROUTE_LENGTH, MainDatabase


class Overtaken(BaseException):
    """Another attempt, or an operator, has written this key's record since we read it.

    It is not an ``Exception``, so that the view's ``except Exception`` does not catch it. Such a
    handler might refund a charge that the winning attempt relies on.
    """


class Fence:
    """Reads and writes records, and refuses to overwrite one that has changed.

    ``seen`` is always the revision that the writer last saw, or ``None`` for no record.
    """

    def __init__(
        self, database: MainDatabase, payloads: Payloads, fingerprints: Fingerprints
    ) -> None:
        self._database = database
        self._payloads = payloads
        self._fingerprints = fingerprints
        records = database.tables.records
        dialect, compile_ = database.dialect, database.compile
        row = {
            name: sa.bindparam(name, None, records.c[name].type)
            for name in Record.__struct_fields__
        }
        lifetime = sa.bindparam("retention_ms", None, sa.BigInteger)
        values = {**row, "written_at": dialect.now, "expires_at": dialect.now + lifetime}
        this_key = records.c.id == row["id"]
        as_seen = sa.and_(this_key, records.c.revision == sa.bindparam("seen", None, sa.BigInteger))

        insert = sa.insert(records).values(values).inline()
        self._insert = self._insert_unflushed = compile_(insert)
        # A statement on the app's connection is often planned anew, and a shorter one sooner.
        self._insert_for_ever = compile_(insert.values(expires_at=sa.null()))
        self._insert_if_absent = compile_(dialect.insert_if_absent(records).values(values).inline())
        self._replace = self._replace_unflushed = compile_(
            dialect.replace(records, values, as_seen)
        )
        self._complete = compile_(dialect.replace_present(records, values, as_seen))
        del values["id"]
        if dialect.skip_flush is not None:
            update = sa.update(records).where(as_seen).values(values)
            self._replace_unflushed = compile_(update.returning(dialect.skip_flush))
            self._insert_unflushed = compile_(insert.returning(dialect.skip_flush))
        is_spare = (records.c.fingerprint == row["fingerprint"]) | (
            records.c.expires_at <= dialect.now
        )
        self._put_again = compile_(sa.update(records).where(this_key, is_spare).values(values))
        self._delete = compile_(sa.delete(records).where(as_seen))
        self._remove = compile_(sa.delete(records).where(this_key))
        expired = records.c.expires_at <= dialect.now
        self._remove_expired = compile_(sa.delete(records).where(this_key, expired))
        revision = sa.select(records.c.revision).where(this_key)
        content = sa.select(records.c.fingerprint, records.c.payload, expired).where(this_key)
        self._peek = compile_(content)
        self._read_revision, self._read_content = (
            compile_(query.with_for_update(read=True) if dialect.stale_reads else query)
            for query in (revision, content)
        )

    def build(
        self,
        record_id: bytes,
        state: State,
        fingerprint: bytes,
        route: str,
        content: object,
        status: int | None = None,
    ) -> Record:
        """Build a record with a new random revision. Nothing is written."""
        payload = self._payloads.pack(record_id, content)
        fingerprint = self._fingerprints.encrypt(record_id, fingerprint, state)
        route = route[:ROUTE_LENGTH]
        return Record(record_id, str(state), random_number(), fingerprint, payload, route, status)

    def fits(self, size: int) -> bool:
        """Tell whether a payload of this size is small enough for the server to accept."""
        return size < 2**18 or size <= (self._database.payload_limit or size)

    def write(
        self,
        pooled: PoolProxiedConnection,
        record: Record,
        *,
        seen: int | None,
        retention_ms: int | None,
        flush: bool = True,
    ) -> None:
        """Write the record, or raise ``Overtaken``. Only on our own pool may it skip the flush."""
        if seen is None:
            statement = self._insert if flush else self._insert_unflushed
        else:
            statement = self._replace if flush else self._replace_unflushed
        try:
            if not statement.run(pooled, _values(record, seen, retention_ms)).count:
                raise Overtaken
        except self._database.driver_error as error:
            self._explain(error)
            raise

    def write_and_commit(
        self, pooled: PoolProxiedConnection, record: Record, retention_ms: int | None
    ) -> None:
        """Insert a key's first record and commit, in one round trip.

        Only an insert can do this, since its conflict is an error, which stops the COMMIT.
        """
        driver, raw = self._database.dialect.driver, pooled.dbapi_connection
        try:
            insert = self._insert_for_ever if retention_ms is None else self._insert
            insert.run_and_commit(pooled, _values(record, None, retention_ms))
        except self._database.driver_error as error:
            # A COMMIT that fails ends its transaction, and the view should get its error unchanged.
            if driver.has_failed(raw):
                self._explain(error)
            raise

    def send_replacement(
        self, record: Record, seen: int, retention_ms: int | None, tell: Callable[[int], None]
    ) -> Collect | None:
        """Replace a record without waiting for the disk or the reply."""
        values = _values(record, seen, retention_ms)
        return self._database.send_without_waiting(self._replace_unflushed, values, tell)

    def _explain(self, error: Exception) -> None:
        if self._database.dialect.failure(error) is Failure.DUPLICATE:
            raise Overtaken from error
        self._database.explain_missing_table(error)

    def revision(self, pooled: PoolProxiedConnection, record_id: bytes) -> int | None:
        rows = self._read_revision.run(pooled, {"id": record_id}).rows
        return rows[0][0] if rows else None

    def delete(self, pooled: PoolProxiedConnection, record_id: bytes, seen: int) -> bool:
        return bool(self._delete.run(pooled, {"id": record_id, "seen": seen}).count)

    def put(self, pooled: PoolProxiedConnection, record: Record, retention_ms: int | None) -> None:
        """Write a row that accompanies a record, such as a binding or a stored redirect.

        Raise ``Overtaken`` if the row exists, has not expired and has another fingerprint.
        """
        values = _values(record, None, retention_ms)
        if not any(s.run(pooled, values).count for s in (self._insert_if_absent, self._put_again)):
            raise Overtaken

    def remove(self, pooled: PoolProxiedConnection, record_id: bytes) -> None:
        self._remove.run(pooled, {"id": record_id})

    def find(self, record_id: bytes) -> tuple[bytes, bytes] | None:
        """Return the fingerprint and payload of a committed, unexpired record, as a shortcut.

        ``None`` does not prove that there is no record.
        """
        if not self._database.dialect.is_remote:
            return None  # It would save nothing, and a writer's lock might keep us waiting.
        try:
            found = self._database.run(lambda p: self._peek.run(p, {"id": record_id}).rows)
        except Unavailable:
            return None  # It is only a shortcut, and the caller's own connection may well work.
        return (bytes(found[0][0]), bytes(found[0][1])) if found and not found[0][2] else None

    def read_fingerprint(self, connection: sa.Connection, record_id: bytes) -> bytes | None:
        """Read, in the app's transaction, the fingerprint of a record that has not expired."""
        with self._database.translating(pooled := connection.connection):
            found = self._peek.run(pooled, {"id": record_id}).rows
        return bytes(found[0][0]) if found and not found[0][2] else None

    def complete(
        self, connection: sa.Connection, record: Record, taken: int, retention_ms: int | None
    ) -> bool:
        """Replace what ``insert_or_read`` inserted. Return false if that has been rolled back."""
        with self._database.translating(pooled := connection.connection):
            if self._database.dialect.is_outside_transaction(pooled):
                return False
            result = self._complete.run(pooled, _values(record, taken, retention_ms))
            return bool(result.count) and not (result.rows and result.rows[0][0])

    def insert_or_read(
        self, connection: sa.Connection, record: Record, retention_ms: int | None
    ) -> tuple[bytes, bytes] | None:
        """Insert in the app's transaction, or return the existing fingerprint and payload."""
        pooled, values = connection.connection, _values(record, None, retention_ms)
        with self._database.translating(pooled):
            # MySQL counts an ignored insert as a write, and locks the row that was in its way.
            stale_reads = self._database.dialect.stale_reads
            found = self._peek.run(pooled, values).rows if stale_reads else None
            while not found or found[0][2]:
                if found:
                    self._remove_expired.execute(connection, values)
                if self._insert_if_absent.execute(connection, values):
                    return None
                found = self._read_content.run(pooled, values).rows
        return bytes(found[0][0]), bytes(found[0][1])


def _values(record: Record, seen: int | None = None, retention_ms: int | None = None) -> Values:
    return asdict(record) | {"seen": seen, "retention_ms": retention_ms}
