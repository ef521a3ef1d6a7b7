"""Writing records. This is the fence: of two attempts that race, only one write can commit."""

from secrets import randbits

import sqlalchemy as sa
from msgspec.structs import asdict
from sqlalchemy.pool import PoolProxiedConnection

from ..records import Record, State
from .compiled import Values
from .database import Database
from .payloads import Payloads
from .tables import ROUTE_LENGTH


class Superseded(Exception):
    """Another attempt, or an operator, has written this key's record since we looked."""


class Records:
    def __init__(self, database: Database, payloads: Payloads) -> None:
        self._database = database
        self._payloads = payloads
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

        self._insert = compile_(sa.insert(records).values(values).inline())
        self._insert_if_absent = compile_(dialect.insert_if_absent(records).values(values).inline())
        del values["id"]
        self._replace = compile_(sa.update(records).where(as_seen).values(values))
        self._delete = compile_(sa.delete(records).where(as_seen))
        payload = sa.select(records.c.revision, records.c.payload).where(this_key)
        self._read = compile_(
            payload.with_for_update(read=True) if dialect.stale_reads else payload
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
        payload = self._payloads.pack(record_id, content)
        route = route[:ROUTE_LENGTH]
        return Record(record_id, state.value, randbits(63), fingerprint, payload, route, status)

    def fits(self, record: Record) -> bool:
        """Whether the server would take a statement of this size."""
        size = len(record.payload)
        return size < 2**18 or size <= (self._database.payload_limit or size)

    def write(
        self,
        pooled: PoolProxiedConnection,
        record: Record,
        *,
        replacing: Record | None,
        retention_ms: int | None,
    ) -> None:
        values = _values(record, replacing, retention_ms)
        try:
            if not (self._replace if replacing else self._insert).run(pooled, values).rowcount:
                raise Superseded
        except sa.exc.IntegrityError as error:
            raise Superseded from error

    def write_alone(
        self, record: Record, *, replacing: Record | None, retention_ms: int | None
    ) -> None:
        """Write and commit on our own pool."""

        def write(pooled: PoolProxiedConnection) -> None:
            try:
                self.write(pooled, record, replacing=replacing, retention_ms=retention_ms)
            except Superseded:
                # If the reply to a first try was lost, the record in the way is our own.
                found = self._read.run(pooled, _values(record)).fetchall()
                if not found or found[0][0] != record.revision:
                    raise

        self._database.run(write)

    def delete(self, pooled: PoolProxiedConnection, record: Record) -> bool:
        return bool(self._delete.run(pooled, _values(record, record)).rowcount)

    def insert_or_read(self, connection: sa.Connection, record: Record) -> bytes | None:
        """Insert as the view would, or return the payload of the record that is in the way."""
        try:
            if self._insert_if_absent.execute(connection, _values(record)).rowcount:
                return None
        except sa.exc.DBAPIError as error:
            self._database.explain_missing_table(error)
            raise
        return bytes(self._read.run(connection.connection, _values(record)).fetchall()[0][1])


def _values(record: Record, seen: Record | None = None, retention_ms: int | None = None) -> Values:
    return asdict(record) | {"seen": seen and seen.revision, "retention_ms": retention_ms}
