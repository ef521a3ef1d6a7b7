"""The queries behind the command line and the test helpers."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from .database import Database
from .expiry import BATCH, Expiry
from .identity import ID_BYTES
from .records import Record, State


def as_record(entry: sa.Row[Any]) -> Record:
    return Record(*(getattr(entry, name) for name in Record.__struct_fields__))


class Inventory:
    def __init__(self, database: Database, expiry: Expiry) -> None:
        self._database = database
        self._expiry = expiry
        self._records, self._reservations = database.tables
        now = database.dialect.now
        self._expired = sa.func.coalesce(self._records.c.expires_at <= now, sa.false())
        self._live = self._reservations.c.expires_at > now
        self._running = sa.exists().where(self._reservations.c.id == self._records.c.id, self._live)
        self._entries = sa.select(
            self._records, self._expired.label("expired"), self._running.label("running")
        )

    def entry(self, record_id: bytes) -> sa.Row[Any] | None:
        """A record's columns, with ``expired`` and ``running``."""
        rows = self._database.rows(self._entries.where(self._records.c.id == record_id))
        return rows[0] if rows else None

    def reservation(self, record_id: bytes) -> sa.Row[Any] | None:
        query = sa.select(self._reservations.c.expires_at, self._live.label("live"))
        rows = self._database.rows(query.where(self._reservations.c.id == record_id))
        return rows[0] if rows else None

    def cases(
        self, route: str | None = None, since_ms: int | None = None, until_ms: int | None = None
    ) -> list[sa.Row[Any]]:
        columns = self._records.c
        query = self._entries.where(self._is_case()).order_by(columns.written_at)
        if route is not None:
            query = query.where(columns.route == route)
        if since_ms is not None:
            query = query.where(columns.written_at >= since_ms)
        if until_ms is not None:
            query = query.where(columns.written_at < until_ms)
        return self._database.rows(query)

    def counts(self) -> dict[str, int]:
        records, reservations = self._records, self._reservations
        current = ~self._expired
        kinds = {
            "outcomes": sa.and_(records.c.state == State.DONE.value, current),
            "unfinished_steps": sa.and_(records.c.state == State.STEPS.value, current),
            "bindings": sa.and_(records.c.state == State.BOUND.value, current),
            "domain_keys": records.c.state == State.DOMAIN.value,
            "cases": self._is_case(),
            "expired": self._expired,
        }
        has_outcome = sa.exists().where(
            records.c.id == reservations.c.id, records.c.state == State.DONE.value
        )
        leases = {"running": sa.and_(self._live, ~has_outcome), "lapsed_reservations": ~self._live}
        return self._count(records, kinds) | self._count(reservations, leases)

    def ids_from(self, prefix: bytes) -> set[bytes]:
        """Of records and of reservations."""
        last = prefix.ljust(ID_BYTES, b"\xff")
        columns = self._records.c.id, self._reservations.c.id
        query = sa.union(*(sa.select(ids).where(ids.between(prefix, last)) for ids in columns))
        return {bytes(row.id) for row in self._database.rows(query)}

    def outcomes_of(self, caller_prefix: bytes) -> list[bytes]:
        ids = self._records.c.id
        in_range = ids.between(caller_prefix, caller_prefix.ljust(ID_BYTES, b"\xff"))
        query = sa.select(ids).where(in_range, self._records.c.state == State.DONE.value)
        return [row.id for row in self._database.rows(query)]

    def forget(self, ids: list[bytes]) -> int:
        forgotten = 0
        for start in range(0, len(ids), BATCH):
            batch = ids[start : start + BATCH]
            self._database.execute(self._expire().where(self._records.c.id.in_(batch)))
            forgotten += self._expiry.purge(batch)
        return forgotten

    def expire_all(self) -> int:
        """Bring forward the end of every retention and every lease."""
        self._database.execute(sa.update(self._reservations).values(expires_at=0))
        return self._database.execute(self._expire().where(self._records.c.expires_at.is_not(None)))

    def pages(self) -> Iterator[list[sa.Row[Any]]]:
        """Every record, a few at a time, since each may hold megabytes."""
        ids, after = self._records.c.id, b""
        query = sa.select(ids, self._records.c.revision, self._records.c.payload).order_by(ids)
        while rows := self._database.rows(query.where(ids > after).limit(50)):
            yield rows
            after = rows[-1].id

    def rewrite_payload(self, row: sa.Row[Any], payload: bytes) -> int:
        """The revision stays, because the content does: a running attempt is not disturbed."""
        columns = self._records.c
        as_seen = sa.and_(columns.id == row.id, columns.revision == row.revision)
        return self._database.execute(
            sa.update(self._records).where(as_seen).values(payload=payload)
        )

    def _is_case(self) -> sa.ColumnElement[bool]:
        records = self._records.c
        # Cases never expire, and saying so lets the index pass over everything that does.
        unknown = sa.and_(records.expires_at.is_(None), records.state == State.UNKNOWN.value)
        return sa.and_(unknown, ~self._running)

    def _expire(self) -> sa.Update:
        expirable = self._records.c.state.not_in([State.UNKNOWN.value, State.DOMAIN.value])
        return sa.update(self._records).where(expirable).values(expires_at=0)

    def _count(self, table: sa.Table, kinds: dict[str, Any]) -> dict[str, int]:
        counts = (sa.func.count(sa.case((test, 1))).label(name) for name, test in kinds.items())
        return self._database.rows(sa.select(*counts).select_from(table))[0]._asdict()
