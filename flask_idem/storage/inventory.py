"""Reads, counts and removes records for the operator's API and the test helpers."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from ..database.compiled import Row
from .expiry import BATCH, has_expired
from .identity import ID_BYTES, last_with, random_number
from .records import UNSETTLED, Record, State
from .tables import MainDatabase


def as_record(entry: Row) -> Record:
    return Record(*(getattr(entry, name) for name in Record.__struct_fields__))


class Inventory:
    """Holds the statements on records that are not on the path of a request."""

    def __init__(self, database: MainDatabase) -> None:
        self._database = database
        self._records, self._reservations, _ = database.tables
        self._now = now = database.dialect.now
        self._expired = sa.func.coalesce(has_expired(database), sa.false())
        self._live = self._reservations.c.expires_at > now
        self._running = sa.exists().where(self._reservations.c.id == self._records.c.id, self._live)
        self.entries = sa.select(
            self._records, self._expired.label("expired"), self._running.label("running")
        )
        # An app may look keys up as often as it takes them, so these are compiled once.
        first, last = (sa.bindparam(name, None, self._records.c.id.type) for name in ("id", "last"))
        records, reservations = self._records.c, self._reservations.c
        lease = sa.select(reservations.expires_at, self._live.label("live"))
        ranges = (sa.select(c.id).where(c.id.between(first, last)) for c in (records, reservations))
        self._entry = database.compile(self.entries.where(records.id == first))
        self._reservation = database.compile(lease.where(reservations.id == first))
        self._ids = database.compile(sa.union(*ranges))

    def entry(self, record_id: bytes) -> Row | None:
        """Read a record's columns, and whether it has ``expired`` and is ``running``."""
        rows = self._database.rows(self._entry, {"id": record_id})
        return rows[0] if rows else None

    def reservation(self, record_id: bytes) -> Row | None:
        """Read a reservation's ``expires_at``, with whether it is still ``live``."""
        rows = self._database.rows(self._reservation, {"id": record_id})
        return rows[0] if rows else None

    def counts(self) -> dict[str, int]:
        records, reservations = self._records, self._reservations
        current = ~self._expired
        kinds = {
            "outcomes": self._is(State.DONE, State.FINISHED, State.ERASED) & current,
            "unfinished_steps": self._is(State.STEPS),
            "bindings": self._is(State.BOUND) & current,
            "domain_keys": self._is(State.DOMAIN) & current,
            "expired": self._expired,
        }
        has_outcome = sa.exists().where(records.c.id == reservations.c.id, self._is(State.DONE))
        leases = {"running": sa.and_(self._live, ~has_outcome), "lapsed_reservations": ~self._live}
        return self._count(records, kinds) | self._count(reservations, leases)

    def age_of_oldest_unsettled(self) -> int | None:
        age = self._now - sa.func.min(self._records.c.written_at)
        ((oldest,),) = self._database.rows(sa.select(age).where(self._is(*UNSETTLED)), scans=True)
        return None if oldest is None else int(oldest)

    def ids_from(self, prefix: bytes) -> set[bytes]:
        """Return the ids of the records and the reservations that start with ``prefix``."""
        bounds = {"id": prefix, "last": last_with(prefix)}
        return {row.id for row in self._database.rows(self._ids, bounds)}

    def ids_of(self, caller_prefix: bytes, *states: State) -> list[bytes]:
        """List the ids of one caller's records that are in any of these states."""
        ids = self._records.c.id
        is_callers = ids.between(caller_prefix, last_with(caller_prefix))
        query = sa.select(ids).where(is_callers, self._is(*states))
        return [row.id for row in self._database.rows(query, scans=True)]

    def forget(self, ids: list[bytes]) -> int:
        """Delete records, except for cases and domain keys, and return how many were deleted."""
        forgettable = ~self._is(State.UNKNOWN, State.DOMAIN)
        records, reservations = self._records, self._reservations
        has_record = sa.exists().where(records.c.id == reservations.c.id, forgettable)
        forgotten = 0
        for batch in _batches(ids):
            # A finished attempt leaves its reservation, which would block the key.
            self._database.execute(
                sa.delete(reservations).where(reservations.c.id.in_(batch), has_record)
            )
            forgotten += self._database.execute(
                sa.delete(records).where(records.c.id.in_(batch), forgettable)
            )
        return forgotten

    def erase(self, ids: list[bytes], payload: bytes) -> int:
        """Remove the content of records, and leave their keys used.

        Each gets a new revision, which stops any attempt that is still running.
        """
        columns = self._records.c
        # MySQL reads a column's new value in the assignments after its own, so the order matters.
        values = [
            (columns.expires_at, sa.case((~self._is(*UNSETTLED), columns.expires_at))),
            (columns.state, State.ERASED.value),
            (columns.revision, random_number()),
            (columns.fingerprint, bytes(ID_BYTES)),
            (columns.payload, payload),
        ]
        update = sa.update(self._records).ordered_values(*values)
        return sum(self._database.execute(update.where(columns.id.in_(b))) for b in _batches(ids))

    def erase_domain_result(self, domain_id: bytes, payload: bytes) -> bool:
        """Replace a domain key's result, and return whether the key is known.

        Its fingerprint becomes its id, which matches any payload that a later call gives.
        """
        is_known = (self._records.c.id == domain_id) & self._is(State.DOMAIN) & ~self._expired
        values = {"payload": payload, "fingerprint": domain_id, "revision": random_number()}
        return bool(self._database.execute(sa.update(self._records).where(is_known).values(values)))

    def expire_all(self) -> int:
        """Make every lease lapse, and every record that has a retention expire."""
        self._database.execute(sa.update(self._reservations).values(expires_at=0))
        expires = self._records.c.expires_at.is_not(None) & ~self._is(State.STEPS)
        return self._database.execute(sa.update(self._records).where(expires).values(expires_at=0))

    def pages(self, table: sa.Table) -> Iterator[list[Row]]:
        """Yield every row of a table in small pages, since a row may hold megabytes."""
        ids, after = table.c.id, b""
        query = sa.select(table).where(ids > sa.bindparam("after", None, ids.type)).order_by(ids)
        page = self._database.compile(query.limit(sa.literal_column("50")))
        while rows := self._database.rows(page, {"after": after}):
            yield rows
            after = rows[-1].id

    def rewrite(self, table: sa.Table, row: Row, **values: bytes) -> int:
        """Store a row's content in another form, unless it has changed since it was read.

        A record keeps its revision, so that a running attempt is not disturbed.
        """
        version = "revision" if table is self._records else "created_at"
        as_seen = (table.c.id == row.id) & (table.c[version] == getattr(row, version))
        return self._database.execute(sa.update(table).where(as_seen).values(values))

    def _is(self, *states: State) -> sa.ColumnElement[bool]:
        return self._records.c.state.in_([state.value for state in states])

    def _count(self, table: sa.Table, kinds: dict[str, Any]) -> dict[str, int]:
        counts = (sa.func.count(sa.case((test, 1))) for test in kinds.values())
        (row,) = self._database.rows(sa.select(*counts).select_from(table), scans=True)
        return dict(zip(kinds, row, strict=True))


def _batches(ids: list[bytes]) -> Iterator[list[bytes]]:
    return (ids[start : start + BATCH] for start in range(0, len(ids), BATCH))
