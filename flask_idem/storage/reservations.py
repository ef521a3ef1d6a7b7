"""Who may run now. A reservation spares duplicate work; safety rests on the record alone."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import scoped_session
from sqlalchemy.pool import PoolProxiedConnection

from ..records import Claim, Record, State, Ticket
from .compiled import Values
from .database import Database
from .expiry import purge_statements

#: Each try ends in an answer unless another request got in between two of our statements.
_TRIES = 6
_RESERVED, _IN_PROGRESS, _REUSED = Claim("reserved"), Claim("in_progress"), Claim("reused")


class Reservations:
    def __init__(self, database: Database) -> None:
        self._database = database
        records, reservations = database.tables
        dialect, compile_ = database.dialect, database.compile

        # SQLAlchemy keeps the columns' own names for itself in an INSERT or UPDATE.
        key = sa.bindparam("key", None, records.c.id.type)
        owner = sa.bindparam("me", None, sa.BigInteger)
        fingerprint = sa.bindparam("request", None, records.c.fingerprint.type)
        lease_end = dialect.now + sa.bindparam("lease_ms", None, sa.BigInteger)
        bid = {"owner": owner, "fingerprint": fingerprint, "expires_at": lease_end}
        this_key, lapsed = reservations.c.id == key, reservations.c.expires_at <= dialect.now
        mine = sa.and_(this_key, reservations.c.owner == owner)

        # Outer joins give one row whatever exists, and show both tables at the same instant.
        one_row = sa.select(sa.literal_column("1")).subquery("one")
        with_record = one_row.outerjoin(records, records.c.id == key)
        record = records.c.state, records.c.revision, records.c.fingerprint, records.c.payload
        expired = records.c.expires_at <= dialect.now
        self._look = compile_(
            sa.select(
                *record, expired, reservations.c.owner, reservations.c.fingerprint, lapsed
            ).select_from(with_record.outerjoin(reservations, this_key))
        )
        insert = dialect.insert_if_absent(reservations).inline()
        self._insert = compile_(insert.values(id=key, **bid))
        self._replay_or_reserve = self._reserve_if_new = None
        if dialect.skip_flush is not None:
            found = sa.select(*record, expired.label("expired")).where(records.c.id == key).cte()
            if_new = sa.select(key, *bid.values()).where(~sa.exists().select_from(found))
            reserved = insert.from_select(["id", *bid], if_new).returning(dialect.skip_flush).cte()
            # It returns the record, a row of nulls if it has reserved, or else nothing.
            nulls = sa.select(*(sa.null() for _ in found.c)).select_from(reserved)
            self._replay_or_reserve = compile_(sa.select(found).union_all(nulls), prepare=True)
        elif not dialect.single_writer:
            if_new = sa.select(key, *bid.values()).where(~sa.exists().where(records.c.id == key))
            self._reserve_if_new = compile_(insert.from_select(["id", *bid], if_new))
        # The lock and the decision share a statement, so no worker can freeze between them.
        lock = sa.select(reservations.c.id).where(this_key, lapsed).limit(1)
        locked = sa.exists().select_from(lock.with_for_update(skip_locked=True).subquery())
        self._take_over = compile_(
            sa.update(reservations).where(this_key, lapsed, locked).values(bid)
        )
        self._renew = compile_(sa.update(reservations).where(mine).values(expires_at=lease_end))
        self._release = compile_(sa.delete(reservations).where(mine))
        self._purge = [
            compile_(step) for step in purge_statements(database, lambda id_: id_ == key)
        ]

    def claim(self, ticket: Ticket, lease_ms: int, sessions: scoped_session[Any]) -> Claim:
        bid = _bid(ticket, lease_ms)
        return self._database.run(lambda pooled: self._claim(pooled, ticket, bid), sessions)

    def _claim(self, pooled: PoolProxiedConnection, ticket: Ticket, bid: Values) -> Claim:
        if self._replay_or_reserve and (row := self._replay_or_reserve.run(pooled, bid).fetchone()):
            *columns, expired = row
            if columns[0] is None:
                return _RESERVED
            if columns[0] == State.DONE and not expired:
                return _judge(ticket, _record(ticket, columns))
        elif self._reserve_if_new and self._reserve_if_new.run(pooled, bid).rowcount:
            return _RESERVED
        for _ in range(_TRIES):
            *columns, expired, owner, running, lapsed = self._look.run(pooled, bid).fetchall()[0]
            record = _record(ticket, columns) if columns[0] else None
            is_taken = owner not in (None, ticket.owner)
            if expired:
                for statement in self._purge:
                    statement.run(pooled, bid)
            elif record and (
                record.state == State.DONE or record.fingerprint != ticket.fingerprint
            ):
                return _judge(ticket, record)
            elif is_taken and not lapsed:
                return _IN_PROGRESS if bytes(running) == ticket.fingerprint else _REUSED
            elif is_taken:
                if not self._try_to_take_over(pooled, bid):
                    break
            elif record and record.state == State.UNKNOWN:
                self._release.run(pooled, bid)
                return Claim("outcome_unknown")
            elif owner == ticket.owner:
                return Claim("reserved", record)
            # With steps on record we look again, since more may have been committed by now.
            elif self._insert.run(pooled, bid).rowcount and record is None:
                return _RESERVED
        return _IN_PROGRESS

    def _try_to_take_over(self, pooled: PoolProxiedConnection, bid: Values) -> bool:
        try:
            self._take_over.run(pooled, bid)
        except sa.exc.DBAPIError as error:
            # On SQLite a view that has written locks out its own renewals. It may well be alive.
            if self._database.is_contention(error):
                return False
            raise
        return True

    def outcome(self, ticket: Ticket) -> Claim:
        """What a duplicate would be told now, for an attempt that another has beaten."""
        (row,) = self._database.run(lambda pooled: self._look.run(pooled, _bid(ticket)).fetchall())
        *columns, expired, _, _, _ = row
        return (
            _judge(ticket, _record(ticket, columns)) if columns[0] and not expired else _IN_PROGRESS
        )

    def renew(self, ticket: Ticket, lease_ms: int) -> None:
        self._database.run(lambda pooled: self._renew.run(pooled, _bid(ticket, lease_ms)))

    def release(self, ticket: Ticket) -> None:
        self._database.run(lambda pooled: self._release.run(pooled, _bid(ticket)))


def _bid(ticket: Ticket, lease_ms: int = 0) -> Values:
    return {
        "key": ticket.id,
        "me": ticket.owner,
        "request": ticket.fingerprint,
        "lease_ms": lease_ms,
    }


def _record(ticket: Ticket, columns: Sequence[Any]) -> Record:
    state, revision, fingerprint, payload = columns
    return Record(ticket.id, state, revision, bytes(fingerprint), bytes(payload))


def _judge(ticket: Ticket, record: Record) -> Claim:
    if record.fingerprint != ticket.fingerprint:
        return _REUSED
    return Claim("done", record) if record.state == State.DONE else _IN_PROGRESS
