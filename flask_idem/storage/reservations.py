"""Reserves keys, to say which attempt may run now.

A reservation only avoids duplicate work. Safety rests on the record alone.
"""

from functools import partial
from typing import Any

import sqlalchemy as sa
from msgspec import Struct
from sqlalchemy.pool import PoolProxiedConnection

from ..database.failures import Failure
from ..database.pool import Work
from ..database.senders import Values
from ..database.unflushed import Unflushed
from .expiry import has_expired, purge_statements
from .fingerprints import Fingerprints
from .identity import binding_id
from .markers import Markers
from .payloads import is_known_format
from .records import Finding, Operation, Record, State
from .tables import MainDatabase

#: Each try ends in an answer unless another request got in between two of our statements.
_TRIES = 6
#: A duplicate that finds a case as young as this looks again, since its response may be coming.
JUST_COMMITTED_MS = 1000
_RESERVED, _IN_PROGRESS, _REUSED = Finding("reserved"), Finding("in_progress"), Finding("reused")


class _KeyRows(Struct):
    """A key's record, binding and reservation at one instant. Absent values are ``None``."""

    state: Any
    revision: Any
    fingerprint: Any
    payload: Any
    age_ms: Any
    expired: Any
    bound_to: Any = None
    owner: Any = None
    reserved_for: Any = None
    lapsed: Any = None

    def record(self, record_id: bytes) -> Record | None:
        if self.state is None:
            return None
        fingerprint, payload = bytes(self.fingerprint), bytes(self.payload)
        return Record(record_id, self.state, self.revision, fingerprint, payload)

    def judge(self, operation: Operation, fingerprints: Fingerprints) -> Finding | None:
        """Return the finding that keeps ``operation`` from running, other than an open case."""
        if record := self.record(operation.id):
            # A newer format may compute its fingerprints another way.
            if not is_known_format(record.payload):
                return Finding("unavailable")
            if record.state == State.ERASED:
                return Finding("not_stored")
            if not fingerprints.matches(operation, record.fingerprint):
                return Finding("reused", record)
            if record.state == State.DONE:
                return Finding("done", record, self.age_ms)
        elif self.bound_to is not None and not fingerprints.matches(operation, self.bound_to):
            return _REUSED
        if self.owner not in (None, operation.owner) and not self.lapsed:
            if not fingerprints.matches(operation, self.reserved_for):
                return _REUSED
            has_just_committed = self.state == State.UNKNOWN and self.age_ms < JUST_COMMITTED_MS
            return Finding("in_progress", has_just_committed=has_just_committed)
        return None


class Reservations:
    """Reserves, renews and releases keys."""

    def __init__(
        self, database: MainDatabase, fingerprints: Fingerprints, markers: Markers | None
    ) -> None:
        self._markers = markers
        self._database = database
        self._fingerprints = fingerprints
        records, reservations, _ = database.tables
        dialect, compile_ = database.dialect, database.compile
        unflushed = partial(Unflushed, database)

        # In an INSERT or UPDATE, SQLAlchemy reserves the columns' names for its own parameters.
        key, binding = (sa.bindparam(name, None, records.c.id.type) for name in ("key", "binding"))
        owner = sa.bindparam("me", None, sa.BigInteger)
        fingerprint = sa.bindparam("request", None, records.c.fingerprint.type)
        lease_end = dialect.now + sa.bindparam("lease_ms", None, sa.BigInteger)
        row = {"owner": owner, "fingerprint": fingerprint, "expires_at": lease_end}
        this_key, lapsed = reservations.c.id == key, reservations.c.expires_at <= dialect.now
        mine = sa.and_(this_key, reservations.c.owner == owner)

        record = records.c.state, records.c.revision, records.c.fingerprint, records.c.payload
        age = (dialect.now - records.c.written_at).label("age")
        expired = has_expired(database).label("expired")
        bound = records.alias("bound")
        holds = sa.or_(bound.c.expires_at.is_(None), bound.c.expires_at > dialect.now)
        # Outer joins give one row whatever exists, and show both tables at the same instant.
        everything = (
            sa.select(sa.literal_column("1"))
            .subquery("one")
            .outerjoin(records, records.c.id == key)
            .outerjoin(bound, sa.and_(bound.c.id == binding, holds))
            .outerjoin(reservations, this_key)
        )
        reservation = reservations.c.owner, reservations.c.fingerprint, lapsed
        look = sa.select(*record, age, expired, bound.c.fingerprint, *reservation)
        self._look = compile_(look.select_from(everything))

        insert = dialect.insert_if_absent(reservations).inline()
        self._insert = unflushed(insert.values(id=key, **row))
        if_unbound = sa.select(key, *row.values()).where(~sa.exists().where(bound.c.id == binding))
        self._replay_or_reserve = self._reserve_if_new = None
        if dialect.skip_flush is not None:
            found = sa.select(*record, age, expired).where(records.c.id == key).cte()
            if_new = if_unbound.where(~sa.exists().select_from(found))
            reserved = insert.from_select(["id", *row], if_new).returning(dialect.skip_flush).cte()
            # It returns the record, a row of nulls if it has reserved, or else nothing.
            nulls = sa.select(*(sa.null() for _ in found.c)).select_from(reserved)
            self._replay_or_reserve = compile_(sa.select(found).union_all(nulls))
        elif not dialect.single_writer:
            if_new = if_unbound.where(~sa.exists().where(records.c.id == key))
            self._reserve_if_new = compile_(insert.from_select(["id", *row], if_new))
        # The lock and the decision share a statement, so no worker can freeze between them.
        lock = sa.select(reservations.c.id).where(this_key, lapsed).limit(1)
        locked = sa.exists().select_from(lock.with_for_update(skip_locked=True).subquery())
        self._take_over = unflushed(
            sa.update(reservations).where(this_key, lapsed, locked).values(row)
        )
        self._try_lock = None if dialect.try_lock is None else compile_(dialect.try_lock)
        self._renew = unflushed(sa.update(reservations).where(mine).values(expires_at=lease_end))
        self._release = unflushed(sa.delete(reservations).where(mine))
        self._purge = [
            unflushed(step) for step in purge_statements(database, lambda id_: id_ == key)
        ]

    def reserving(self, operation: Operation, lease_ms: int) -> Work[Finding]:
        """Return work that reserves the key, or finds what prevents that."""
        reserve = partial(self._reserve, operation, self._values(operation, lease_ms))
        if (markers := self._markers) is None:
            return reserve

        def reserve_after_markers(pooled: PoolProxiedConnection) -> Finding:
            finding = reserve(pooled)
            if finding.verdict != "reserved" or not markers.restore(pooled, operation.id):
                return finding
            self.releasing(operation)(pooled)
            return reserve(pooled)

        return reserve_after_markers

    def _reserve(
        self, operation: Operation, values: Values, pooled: PoolProxiedConnection
    ) -> Finding:
        # In the app's transaction, skipping the flush would skip it for the app's writes too.
        is_alone = self._database.dialect.is_outside_transaction(pooled)
        quick = self._replay_or_reserve if is_alone else None
        if quick and (rows := quick.run(pooled, values).rows):
            if rows[0][0] is None:
                return _RESERVED
            look = _KeyRows(*rows[0])
            if not look.expired and (finding := look.judge(operation, self._fingerprints)):
                return finding
        elif self._reserve_if_new and self._reserve_if_new.run(pooled, values).count:
            return _RESERVED
        for _ in range(_TRIES):
            look = self._read_rows(pooled, values)
            if look.expired:
                for statement in self._purge:
                    statement.run(pooled, values)
            elif finding := look.judge(operation, self._fingerprints):
                return finding
            elif not (is_alone or self._try_to_lock(pooled, operation)):
                break
            elif look.owner not in (None, operation.owner):
                if not self._try_to_take_over(pooled, values):
                    break
            elif look.state == State.UNKNOWN and not operation.may_recover:
                self._release.run(pooled, values)
                return Finding("outcome_unknown")
            elif look.owner == operation.owner:
                is_bound = look.bound_to is not None
                return Finding("reserved", look.record(operation.id), is_bound=is_bound)
            # With an earlier attempt on record we look again, since it may have done more by now.
            elif self._insert.run(pooled, values).count and not (look.state or look.bound_to):
                return _RESERVED
        return _IN_PROGRESS

    def _read_rows(self, pooled: PoolProxiedConnection, values: Values) -> _KeyRows:
        return _KeyRows(*self._look.run(pooled, values).rows[0])

    def _try_to_lock(self, pooled: PoolProxiedConnection, operation: Operation) -> bool:
        """Behind a pooler, try to take the key's advisory lock. Return whether to go on.

        Without the lock, a duplicate would wait for an uncommitted reservation, and would get the
        key at any rollback.
        """
        if not (self._try_lock and self._database.is_behind_pooler):
            return True
        number = int.from_bytes(operation.id[-8:], signed=True)
        return bool(self._try_lock.run(pooled, {"lock": number}).rows[0][0])

    def _try_to_take_over(self, pooled: PoolProxiedConnection, values: Values) -> bool:
        try:
            self._take_over.run(pooled, values)
        except self._database.driver_error as error:
            # On SQLite a view that has written blocks its own renewals, so it may still be running.
            if self._database.dialect.failure(error) is Failure.CONTENTION:
                return False
            raise
        return True

    def finding(self, operation: Operation) -> Work[Finding | None]:
        """Return work that looks the key up without reserving it. A free key gives ``None``."""

        def find(pooled: PoolProxiedConnection) -> Finding | None:
            look = self._read_rows(pooled, self._values(operation))
            if look.expired:
                return None
            case = Finding("outcome_unknown") if look.state == State.UNKNOWN else None
            return look.judge(operation, self._fingerprints) or case

        return find

    def renew(self, operation: Operation, lease_ms: int) -> bool:
        """Renew the lease, or reserve again if it was lost. Return whether the key is ours."""
        values = self._values(operation, lease_ms)
        statements = self._renew, self._insert, self._take_over
        return self._database.run(
            lambda pooled: any(statement.run(pooled, values).count for statement in statements)
        )

    def renew_in(self, pooled: PoolProxiedConnection, operation: Operation, lease_ms: int) -> bool:
        """Renew the lease inside a transaction, and return whether the key is still ours."""
        return bool(self._renew.run(pooled, self._values(operation, lease_ms)).count)

    def releasing(self, operation: Operation) -> Work[object]:
        return lambda pooled: self._release.run(pooled, self._values(operation))

    def _values(self, operation: Operation, lease_ms: int = 0) -> Values:
        return {
            "key": operation.id,
            "binding": binding_id(operation.id),
            "me": operation.owner,
            "request": self._fingerprints.encrypt(operation.id, operation.fingerprint),
            "lease_ms": lease_ms,
        }
