"""Keeps players' balances and their ledger entries, in integer minor units such as cents."""

from uuid import UUID

from flask import g
from sqlalchemy import CheckConstraint, ColumnElement, ForeignKey, select, true, update
from sqlalchemy.orm import Mapped, mapped_column

from .auth import Operator
from .database import Id, Model, update_one
from .errors import Refusal
from .extensions import db

MAX_BALANCE = 10**15  # Well below 2**53, so JavaScript reads every balance exactly.


class Player(Model):
    __tablename__ = "players"
    __table_args__ = (CheckConstraint("balance >= 0", name="no_overdraft"),)

    id: Mapped[Id]
    operator_id: Mapped[UUID] = mapped_column(ForeignKey(Operator.id))
    name: Mapped[str]
    balance: Mapped[int] = mapped_column(default=0)


class Entry(Model):
    __tablename__ = "ledger_entries"

    id: Mapped[int] = mapped_column(primary_key=True)
    player_id: Mapped[UUID] = mapped_column(ForeignKey(Player.id), index=True)
    kind: Mapped[str]
    amount: Mapped[int]
    balance: Mapped[int]


def find_player(player_id: UUID) -> Player:
    """Return one of the calling operator's players, or raise 404.

    Another operator's player gets the same 404, so callers cannot learn which ids exist.
    """
    query = select(Player).filter_by(id=player_id, operator_id=g.operator_id)
    if player := db.session.scalar(query):
        return player
    raise Refusal(404, "PLAYER_NOT_FOUND", "You have no player with this id.")


def debit(player: Player, amount: int, kind: str) -> Entry:
    if entry := _post(player, -amount, kind, only_if=Player.balance >= amount):
        return entry
    raise Refusal(402, "INSUFFICIENT_FUNDS", "The balance does not cover this amount.")


def credit(player: Player, amount: int, kind: str) -> Entry:
    if entry := _post(player, amount, kind, only_if=Player.balance <= MAX_BALANCE - amount):
        return entry
    raise Refusal(409, "BALANCE_LIMIT", f"A balance cannot exceed {MAX_BALANCE}.")


def refund(player: Player, amount: int) -> None:
    """Return money that was debited. The balance limit does not apply, so this cannot fail."""
    _post(player, amount, "refund", only_if=true())


def _post(player: Player, amount: int, kind: str, only_if: ColumnElement[bool]) -> Entry | None:
    """Change the balance and add a ledger entry, or return `None` if `only_if` does not hold."""
    # Idempotency keys stop one request from running twice. Different requests still race, so the
    # database checks and adds in one statement, which also locks the row until the commit.
    change = update(Player).filter_by(id=player.id).values(balance=Player.balance + amount)
    if not update_one(db, change.where(only_if)):
        return None
    db.session.refresh(player)
    entry = Entry(player_id=player.id, kind=kind, amount=amount, balance=player.balance)
    db.session.add(entry)
    db.session.flush()
    return entry
