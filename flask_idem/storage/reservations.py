"""Who may run now. A reservation spares duplicate work; safety rests on the record alone."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ..records import Claim, Record, State, Ticket
from .database import Database
from .expiry import Expiry

#: Each try ends in an answer unless another request got in between two of our statements.
_TRIES = 6
_RECORD_FIELDS = len(Record.__struct_fields__)


class Reservations:
    def __init__(self, database: Database, expiry: Expiry) -> None:
        self._database = database
        self._expiry = expiry
        records, reservations = database.tables
        dialect = database.dialect

        # SQLAlchemy keeps the columns' own names for itself in an INSERT or UPDATE.
        key = sa.bindparam("key", type_=reservations.c.id.type)
        owner = sa.bindparam("me", type_=sa.BigInteger)
        fingerprint = sa.bindparam("request", type_=reservations.c.fingerprint.type)
        lease_end = dialect.now + sa.bindparam("lease_ms", type_=sa.BigInteger)
        bid = {"owner": owner, "fingerprint": fingerprint, "expires_at": lease_end}
        lapsed = reservations.c.expires_at <= dialect.now
        mine = sa.and_(reservations.c.id == key, reservations.c.owner == owner)

        # Outer joins give one row whatever exists, and show both tables at the same instant.
        wanted = sa.select(key.label("id")).subquery("wanted")
        with_record = wanted.outerjoin(records, records.c.id == wanted.c.id)
        record = [records.c[name] for name in Record.__struct_fields__]
        expired = (records.c.expires_at <= dialect.now).label("expired")
        self._look = sa.select(
            *record,
            expired,
            reservations.c.owner,
            reservations.c.fingerprint.label("running"),
            lapsed.label("lapsed"),
        ).select_from(with_record.outerjoin(reservations, reservations.c.id == wanted.c.id))
        insert = dialect.insert_if_absent(reservations)
        self._insert = insert.values(id=key, **bid).execution_options(preserve_rowcount=True)
        self._replay_or_reserve = None
        if dialect.skip_flush is not None:
            unless_recorded = sa.select(key, *bid.values()).where(
                ~sa.exists().where(records.c.id == key)
            )
            reserved = (
                insert.from_select(["id", *bid], unless_recorded)
                .returning(dialect.skip_flush)
                .cte("reserved")
            )
            self._replay_or_reserve = sa.select(
                *record, expired, sa.exists().select_from(reserved).label("reserved")
            ).select_from(with_record)
        # The lock and the decision share a statement, so no worker can freeze between them.
        locked = (
            sa.select(reservations.c.id)
            .where(reservations.c.id == key, lapsed)
            .limit(1)
            .with_for_update(skip_locked=True)
            .subquery("locked")
        )
        self._take_over = (
            sa.update(reservations)
            .where(reservations.c.id == key, lapsed, sa.exists().select_from(locked))
            .values(bid)
        )
        self._renew = sa.update(reservations).where(mine).values(expires_at=lease_end)
        self._release = sa.delete(reservations).where(mine)

    def claim(self, ticket: Ticket, lease_ms: int, session: Session | None) -> Claim:
        bid = {
            "key": ticket.id,
            "me": ticket.owner,
            "request": ticket.fingerprint,
            "lease_ms": lease_ms,
        }
        return self._database.run(lambda connection: self._claim(connection, ticket, bid), session)

    def _claim(self, connection: sa.Connection, ticket: Ticket, bid: dict[str, Any]) -> Claim:
        if self._replay_or_reserve is not None:
            row = connection.execute(self._replay_or_reserve, bid).one()
            if row[-1]:
                return Claim("reserved")
            if row.state == State.DONE and not row.expired:
                return _judge(ticket, _record(row))
        for _ in range(_TRIES):
            row = connection.execute(self._look, bid).one()
            record = _record(row) if row.id is not None else None
            if row.expired:
                self._expiry.purge(connection, [ticket.id])
            elif record and (
                record.state == State.DONE or record.fingerprint != ticket.fingerprint
            ):
                return _judge(ticket, record)
            elif row.owner not in (None, ticket.owner) and not row.lapsed:
                return Claim("in_progress" if row.running == ticket.fingerprint else "reused")
            elif record and record.state == State.UNKNOWN and row.owner in (None, ticket.owner):
                connection.execute(self._release, bid)
                return Claim("outcome_unknown", record)
            elif row.owner == ticket.owner:
                return Claim("reserved", record)
            elif row.owner is None:
                # With steps on record we look again, since more may have been committed by now.
                if connection.execute(self._insert, bid).rowcount and record is None:
                    return Claim("reserved")
            elif not self._try_to_take_over(connection, bid):
                break
        return Claim("in_progress")

    def _try_to_take_over(self, connection: sa.Connection, bid: dict[str, Any]) -> bool:
        try:
            connection.execute(self._take_over, bid)
        except sa.exc.DBAPIError as error:
            # On SQLite a view that has written locks out its own renewals. It may well be alive.
            if self._database.is_contention(error):
                return False
            raise
        return True

    def outcome(self, ticket: Ticket) -> Claim:
        """What a duplicate would be told now, for an attempt that another has beaten."""
        (row,) = self._database.rows(self._look.params(key=ticket.id))
        if row.id is None or row.expired:
            return Claim("in_progress")
        return _judge(ticket, _record(row))

    def renew(self, ticket: Ticket, lease_ms: int) -> None:
        lease = {"key": ticket.id, "me": ticket.owner, "lease_ms": lease_ms}
        self._database.execute(self._renew, lease)

    def release(self, ticket: Ticket) -> None:
        self._database.execute(self._release, {"key": ticket.id, "me": ticket.owner})


def _record(row: Sequence[Any]) -> Record:
    return Record(*row[:_RECORD_FIELDS])


def _judge(ticket: Ticket, record: Record) -> Claim:
    if record.fingerprint != ticket.fingerprint:
        return Claim("reused")
    return Claim("done", record) if record.state == State.DONE else Claim("in_progress")
