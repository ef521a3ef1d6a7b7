"""Defines the Tanitar API. Routes that need a key have a decorator, and the others ignore it."""

from typing import Any
from uuid import UUID

from flask import current_app, g
from marshmallow import fields
from sqlalchemy import ForeignKey, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Mapped, mapped_column

from flask_idem import idempotent, policies

from . import ledger
from .api import Blueprint
from .auth import Operator, require_api_key
from .database import Id, Model, update_one
from .errors import Refusal
from .extensions import db, idem, limiter, per_api_key
from .ledger import Player, find_player
from .schemas import PlayerSchema, Schema, identifier, integer, money, text

blueprint = Blueprint("tanitar", __name__, url_prefix="/v1")
blueprint.before_request(require_api_key)

# Each route has `rate_limited` above `requires_key`, so a replay counts against the limit too.
rate_limited = limiter.shared_limit(lambda: current_app.config["TANITAR_RATE_LIMIT"], "tanitar")
requires_key = idempotent(policy=policies.TANITAR, scope=per_api_key, commit=True)


class Currency(Model):
    __tablename__ = "currencies"

    operator_id: Mapped[UUID] = mapped_column(ForeignKey(Operator.id), primary_key=True)
    currency_key: Mapped[str] = mapped_column(primary_key=True)
    display_name: Mapped[str]
    scope: Mapped[str]
    precision: Mapped[int]


class TournamentResult(Model):
    __tablename__ = "tournament_results"

    tournament_key: Mapped[str] = mapped_column(primary_key=True)
    player_id: Mapped[UUID] = mapped_column(ForeignKey(Player.id), primary_key=True)
    place: Mapped[int]


class Order(Model):
    __tablename__ = "orders"

    id: Mapped[Id]
    player_id: Mapped[UUID] = mapped_column(ForeignKey(Player.id))
    price: Mapped[int]
    status: Mapped[str] = mapped_column(default="paid")


class CurrencySchema(Schema):
    currency_key = identifier()
    display_name = text()
    scope = identifier()
    precision = integer(0, 18)


class AwardSchema(Schema):
    entry_id = fields.Integer(dump_only=True)
    trigger_id = identifier()
    player_id = fields.UUID(required=True)
    amount = money()


class TournamentResultSchema(Schema):
    tournament_key = identifier()
    player_id = fields.UUID(required=True)
    place = integer(1, 1_000_000)


class OrderSchema(Schema):
    id = fields.UUID(dump_only=True)
    player_id = fields.UUID(required=True)
    price = money()
    status = fields.String(dump_only=True, metadata={"enum": ["paid", "reversed"]})


@blueprint.post("/currencies")
@rate_limited
@requires_key
@blueprint.arguments(CurrencySchema)
@blueprint.response(201, CurrencySchema)
def create_currency(currency: dict[str, Any]) -> Model:
    """Create a currency."""
    row = Currency(operator_id=g.operator_id, **currency)
    return insert_new(row, Refusal(409, "CURRENCY_EXISTS", "This currencyKey is taken."))


@blueprint.post("/awards")
@rate_limited
@requires_key
@blueprint.arguments(AwardSchema, as_kwargs=True)
@blueprint.response(201, AwardSchema)
@blueprint.alt_response(200, schema=AwardSchema, description="The earlier award.", success=True)
def grant_award(trigger_id: str, player_id: UUID, amount: int) -> tuple[object, int]:
    """Grant an award, once per trigger, under any number of keys and for all time."""

    def grant() -> dict[str, Any]:
        entry = ledger.credit(find_player(player_id), amount, "award")
        return {
            "entry_id": entry.id,
            "trigger_id": trigger_id,
            "player_id": player_id,
            "amount": amount,
        }

    # Domain keys are shared by all callers, so the operator has to be part of this one.
    award, ran = idem.once("award", f"{g.operator_id}:{trigger_id}", grant)
    return award, 201 if ran else 200


@blueprint.post("/tournament-results")
@rate_limited
@requires_key
@blueprint.arguments(TournamentResultSchema, as_kwargs=True)
@blueprint.response(201, TournamentResultSchema)
def place_result(tournament_key: str, player_id: UUID, place: int) -> Model:
    """Place a player in a tournament."""
    player = find_player(player_id)
    row = TournamentResult(tournament_key=tournament_key, player_id=player.id, place=place)
    return insert_new(row, Refusal(409, "ALREADY_PLACED", "This player already has a place."))


@blueprint.post("/orders")
@rate_limited
@requires_key
@blueprint.arguments(OrderSchema, as_kwargs=True)
@blueprint.response(201, OrderSchema)
def place_order(player_id: UUID, price: int) -> Order:
    """Buy from the shop."""
    ledger.debit(find_player(player_id), price, "order")
    order = Order(player_id=player_id, price=price)
    db.session.add(order)
    db.session.flush()
    return order


@blueprint.post("/orders/<uuid:order_id>/reversal")
@rate_limited
@requires_key
@blueprint.response(200, OrderSchema)
def reverse_order(order_id: UUID) -> Order:
    """Reverse a shop order and return its price."""
    own_orders = select(Order).join(Player).where(Player.operator_id == g.operator_id)
    order: Order = db.first_or_404(own_orders.where(Order.id == order_id))
    reversal = update(Order).filter_by(id=order_id, status="paid").values(status="reversed")
    if not update_one(db, reversal):
        raise Refusal(409, "ALREADY_REVERSED", "This order has been reversed before.")
    ledger.refund(find_player(order.player_id), order.price)
    db.session.refresh(order)
    return order


@blueprint.put("/players/<uuid:player_id>/name")
@rate_limited
@blueprint.arguments(PlayerSchema, as_kwargs=True)
@blueprint.response(200, PlayerSchema)
def rename_player(player_id: UUID, name: str) -> Player:
    """Rename a player. Doing that twice is harmless, so any Idempotency-Key is ignored."""
    player = find_player(player_id)
    player.name = name
    db.session.commit()
    return player


def insert_new(row: Model, if_taken: Refusal) -> Model:
    """Insert a row, or raise `if_taken` if it breaks a constraint such as its primary key."""
    db.session.add(row)
    try:
        db.session.flush()
    except IntegrityError as error:
        db.session.rollback()
        raise if_taken from error
    return row
