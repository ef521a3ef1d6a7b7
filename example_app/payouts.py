"""A payout: money leaves through a provider, where no rollback of ours can reach it."""

from typing import Any
from uuid import UUID

import requests
from flask import current_app
from marshmallow import fields
from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column
from werkzeug.exceptions import ServiceUnavailable

from flask_idem import attempt, policies

from . import ledger, webhooks
from .api import Blueprint
from .auth import require_api_key
from .database import Id, Model
from .errors import Refusal
from .extensions import db, idem
from .ledger import Player, find_player
from .schemas import Schema, identifier, money

blueprint = Blueprint("payouts", __name__, url_prefix="/operator")
blueprint.before_request(require_api_key)
idem.protect(blueprint, policy=policies.OPERATOR, commit=True, skip_decorators=True)


class Payout(Model):
    __tablename__ = "payouts"

    id: Mapped[Id]
    player_id: Mapped[UUID] = mapped_column(ForeignKey(Player.id))
    amount: Mapped[int]
    account: Mapped[str]
    status: Mapped[str] = mapped_column(default="held")


class PayoutHeld(ServiceUnavailable):
    error_code = "PAYOUT_HELD"
    description = "The provider gave no answer, so the funds are held. Retry with the same key."


class PayoutSchema(Schema):
    id = fields.UUID(dump_only=True)
    amount = money()
    account = identifier()
    status = fields.String(dump_only=True, metadata={"enum": ["paid", "refused"]})


@blueprint.post("/players/<uuid:player_id>/payouts")
@blueprint.arguments(PayoutSchema, as_kwargs=True)
@blueprint.response(201, PayoutSchema)
def pay_out(player_id: UUID, amount: int, account: str) -> Any:
    """Pay money out to a bank account.

    After a 503 the money is held, and we go on until the payout is paid or refused. To learn which,
    retry with the same key, look that key up, or wait for the webhook.
    """
    if not current_app.config["PROVIDER_URL"]:
        raise Refusal(501, "NO_PROVIDER", "Payouts are off until PROVIDER_URL is set.")
    # A task may be finished with no request and no caller, so the view checks whose player it is.
    return make_payout(str(find_player(player_id).id), amount, account)


@idem.task
def make_payout(player_id: str, amount: int, account: str) -> dict[str, Any]:
    """Once the funds are held, a worker finishes this if no retry does."""
    player = db.session.get_one(Player, UUID(player_id))

    # Each step really commits. A later run skips the steps that are done and gets their results.
    payout_id = attempt.step("hold", lambda: hold_funds(player, amount, account))
    status = attempt.step("transfer", lambda: transfer(payout_id, amount, account))

    # The rest commits together with the task's result, so it needs no step.
    db.session.get_one(Payout, UUID(payout_id)).status = status
    if status == "refused":
        ledger.refund(player, amount)
    payout = {"id": payout_id, "amount": amount, "account": account, "status": status}
    webhooks.announce(player.operator_id, f"payout.{status}", payout)
    return payout


def hold_funds(player: Player, amount: int, account: str) -> str:
    ledger.debit(player, amount, "payout")
    payout = Payout(player_id=player.id, amount=amount, account=account)
    db.session.add(payout)
    db.session.flush()
    return str(payout.id)


def transfer(payout_id: str, amount: int, account: str) -> str:
    try:
        response = requests.post(
            f"{current_app.config['PROVIDER_URL']}/transfers",
            json={"reference": payout_id, "amount": amount, "account": account},
            # If we die before this step commits, the next run sends the provider the same key.
            headers={"Idempotency-Key": attempt.derived_key("transfer")},
            timeout=20,
        )
        response.raise_for_status()
        return str(response.json()["status"])
    except requests.RequestException as error:
        # Silence is not a refusal: the money may have left, so it must stay held.
        current_app.logger.warning("Payout %s has no answer yet: %r", payout_id, error)
        raise PayoutHeld(retry_after=1) from error
