"""Defines the operator API. One call to `idem.protect` guards every write in it."""

from collections.abc import Sequence
from uuid import UUID

from flask import g
from marshmallow import fields
from sqlalchemy import select

from flask_idem import idempotent, policies

from . import ledger
from .api import Blueprint
from .auth import ApiKey, add_api_key, require_api_key
from .extensions import db, idem, per_operator
from .ledger import Entry, Player, find_player
from .schemas import PlayerSchema, Schema, money

blueprint = Blueprint("operator", __name__, url_prefix="/operator")
blueprint.before_request(require_api_key)
# The views leave the commit to flask_idem, which commits their writes with the response, so every
# retry is answered. Their decorators only parse and serialise, so the key is checked before them.
idem.protect(blueprint, policy=policies.OPERATOR, commit=True, skip_decorators=True)


class AmountSchema(Schema):
    amount = money()


class EntrySchema(Schema):
    id = fields.Integer()
    kind = fields.String()
    amount = fields.Integer(metadata={"description": "Negative when money left the balance."})
    balance = fields.Integer(metadata={"description": "The balance after this entry."})


class ApiKeySchema(Schema):
    id = fields.UUID()
    api_key = fields.String(allow_none=True, metadata={"description": "Null in a replay."})


class CallerSchema(Schema):
    caller = fields.String()


@blueprint.get("/caller")
@blueprint.response(200, CallerSchema)
def show_caller() -> dict[str, str]:
    """Show the caller under which the console finds the keys that you send to this API."""
    return {"caller": per_operator()}


@blueprint.post("/players")
@blueprint.arguments(PlayerSchema, as_kwargs=True)
@blueprint.response(201, PlayerSchema)
def create_player(name: str) -> Player:
    """Create a player."""
    player = Player(operator_id=g.operator_id, name=name)
    db.session.add(player)
    db.session.flush()
    return player


@blueprint.get("/players/<uuid:player_id>")
@blueprint.response(200, PlayerSchema)
def show_player(player_id: UUID) -> Player:
    """Show a player and the balance."""
    return find_player(player_id)


@blueprint.get("/players/<uuid:player_id>/entries")
@blueprint.response(200, EntrySchema(many=True))
def list_entries(player_id: UUID) -> Sequence[Entry]:
    """List the latest 100 ledger entries, newest first."""
    entries = select(Entry).filter_by(player_id=find_player(player_id).id)
    return db.session.scalars(entries.order_by(Entry.id.desc()).limit(100)).all()


@blueprint.post("/players/<uuid:player_id>/deposits")
@blueprint.arguments(AmountSchema, as_kwargs=True)
@blueprint.response(201, EntrySchema)
def deposit(player_id: UUID, amount: int) -> Entry:
    """Add money to the balance."""
    return ledger.credit(find_player(player_id), amount, "deposit")


@blueprint.post("/players/<uuid:player_id>/withdrawals")
@blueprint.arguments(AmountSchema, as_kwargs=True)
@blueprint.response(201, EntrySchema)
def withdraw(player_id: UUID, amount: int) -> Entry:
    """Take money from the balance."""
    return ledger.debit(find_player(player_id), amount, "withdrawal")


@blueprint.post("/api-keys")
@idempotent(secrets=["apiKey"])
@blueprint.response(201, ApiKeySchema)
def issue_api_key() -> dict[str, object]:
    """Issue an API key.

    It is shown once. If that response is lost, retry to learn the key's id, and revoke it.
    """
    key, token = add_api_key(g.operator_id)
    db.session.flush()
    return {"id": key.id, "api_key": token}


@blueprint.delete("/api-keys/<uuid:key_id>")
@blueprint.response(204)
def revoke_api_key(key_id: UUID) -> None:
    """Revoke an API key."""
    db.session.delete(
        db.first_or_404(select(ApiKey).filter_by(id=key_id, operator_id=g.operator_id))
    )
