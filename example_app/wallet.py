"""Defines the wallet API, which takes signed calls from a game platform with the key in the body.

Refusals are stored here. A debit that found too little money is refused again on every retry, even
after a deposit, because the game has already told the player so.
"""

from uuid import UUID

from flask import g, request
from marshmallow import fields

from flask_idem import policies

from . import ledger
from .api import Blueprint
from .auth import Operator
from .errors import Refusal
from .extensions import db, idem
from .ledger import Entry, find_player
from .schemas import Schema, money
from .signing import is_signed


def require_signature() -> None:
    operator_id = request.headers.get("X-Operator-Id", type=UUID)
    operator = db.session.get(Operator, operator_id) if operator_id else None
    if not (operator and is_signed(request, operator.wallet_secret)):
        raise Refusal(401, "INVALID_SIGNATURE", "The signature is missing, wrong or too old.")
    g.operator_id = operator.id


blueprint = Blueprint("wallet", __name__, url_prefix="/wallet")
blueprint.before_request(require_signature)
# The key is checked before the schemas run, so that their refusals are stored too.
idem.protect(blueprint, policy=policies.WALLET, commit=True, skip_decorators=True)


class OperationSchema(Schema):
    # The policy has checked this field before the schema sees it.
    operation_id = fields.Raw(required=True, metadata={"type": ["string", "integer"]})
    player_id = fields.UUID(required=True)
    amount = money()


class ReceiptSchema(Schema):
    operation_id = fields.Raw(metadata={"type": ["string", "integer"]})
    entry_id = fields.Integer()
    balance = fields.Integer()
    already_processed = fields.Boolean(dump_default=False)  # The policy sets it in a replay.


@blueprint.post("/debit")
@blueprint.doc(security=[{"signature": []}])
@blueprint.arguments(OperationSchema, as_kwargs=True)
@blueprint.response(200, ReceiptSchema)
def debit(operation_id: str | int, player_id: UUID, amount: int) -> dict[str, object]:
    """Take a stake from the balance."""
    return receipt(operation_id, ledger.debit(find_player(player_id), amount, "debit"))


@blueprint.post("/credit")
@blueprint.doc(security=[{"signature": []}])
@blueprint.arguments(OperationSchema, as_kwargs=True)
@blueprint.response(200, ReceiptSchema)
def credit(operation_id: str | int, player_id: UUID, amount: int) -> dict[str, object]:
    """Add winnings to the balance."""
    return receipt(operation_id, ledger.credit(find_player(player_id), amount, "credit"))


def receipt(operation_id: str | int, entry: Entry) -> dict[str, object]:
    return {"operation_id": operation_id, "entry_id": entry.id, "balance": entry.balance}
