"""Writing records. This is the fence: of two attempts that race, only one write can commit."""

from secrets import randbits
from typing import Any

import sqlalchemy as sa
from msgspec.structs import asdict

from ..records import Record, State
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
        now = database.dialect.now
        times = {
            "written_at": now,
            "expires_at": now + sa.bindparam("retention_ms", type_=sa.BigInteger),
        }
        this_key = records.c.id == sa.bindparam("key", type_=records.c.id.type)
        as_seen = sa.and_(this_key, records.c.revision == sa.bindparam("seen"))

        self._insert = sa.insert(records).values(times).inline()
        self._insert_if_absent = (
            database.dialect.insert_if_absent(records)
            .values(times)
            .inline()
            .execution_options(preserve_rowcount=True)
        )
        self._replace = sa.update(records).where(as_seen).values(times)
        self._delete = sa.delete(records).where(as_seen)
        self._payload = sa.select(records.c.payload).where(this_key)
        if database.dialect.stale_reads:
            self._payload = self._payload.with_for_update(read=True)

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
        return Record(record_id, state.value, randbits(63), fingerprint, route, status, payload)

    def fits(self, record: Record) -> bool:
        """Whether the server would take a statement of this size."""
        size = len(record.payload)
        return size < 2**18 or size <= (self._database.payload_limit or size)

    def write(
        self,
        connection: sa.Connection,
        record: Record,
        *,
        replacing: Record | None,
        retention_ms: int | None,
    ) -> None:
        values = asdict(record) | {"retention_ms": retention_ms}
        if replacing is not None:
            values |= {"key": values.pop("id"), "seen": replacing.revision}
            if not self._execute(connection, self._replace, values).rowcount:
                raise Superseded
            return
        try:
            self._execute(connection, self._insert, values)
        except sa.exc.IntegrityError as error:
            raise Superseded from error

    def insert_if_absent(self, connection: sa.Connection, record: Record) -> bool:
        """Waits for a transaction that has inserted the same id, and leaves ours usable."""
        values = asdict(record) | {"retention_ms": None}
        return bool(self._execute(connection, self._insert_if_absent, values).rowcount)

    def delete(self, connection: sa.Connection, record: Record) -> bool:
        values = {"key": record.id, "seen": record.revision}
        return bool(self._execute(connection, self._delete, values).rowcount)

    def payload(self, connection: sa.Connection, record_id: bytes) -> bytes:
        payload: bytes = self._execute(connection, self._payload, {"key": record_id}).scalar_one()
        return payload

    def _execute(
        self, connection: sa.Connection, statement: sa.Executable, values: dict[str, Any]
    ) -> sa.CursorResult[Any]:
        schema = self._database.schema
        options = {"schema_translate_map": {None: schema}} if schema else None
        try:
            return connection.execute(statement, values, execution_options=options)
        except sa.exc.DBAPIError as error:
            error.hide_parameters = True  # They hold a response, which has no place in a log.
            self._database.explain_missing_table(error)
            raise
