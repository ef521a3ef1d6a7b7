"""Pays money out through a provider. No rollback can undo that, so it is a task with steps."""

from typing import Any
from uuid import UUID

import requests
from flask import current_app
from marshmallow import fields
from sqlalchemy import ForeignKey, select, update
from sqlalchemy.orm import Mapped, mapped_column
from werkzeug.exceptions import ServiceUnavailable

from flask_idem import GiveUp, attempt, policies

from . import ledger, webhooks
from .api import Blueprint
from .auth import require_api_key
from .database import Id, Model, update_one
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
    # It goes from "held" to "paid", or by way of "refunding" to "refused".
    status: Mapped[str] = mapped_column(default="held")


class PayoutHeld(ServiceUnavailable):
    error_code = "PAYOUT_HELD"
    description = "The provider may have paid, so the funds are held. Retry with the same key."


class PayoutSchema(Schema):
    id = fields.UUID(dump_only=True)
    amount = money()
    account = identifier()
    status = fields.String(dump_only=True, metadata={"enum": ["paid"]})


@blueprint.post("/players/<uuid:player_id>/payouts")
@blueprint.arguments(PayoutSchema, as_kwargs=True)
@blueprint.response(201, PayoutSchema)
def pay_out(player_id: UUID, amount: int, account: str) -> dict[str, Any]:
    """Pay money out to a bank account.

    After a 503 the money is held, and we go on until the payout is paid or refused. The webhook
    says which. A refused payout is refunded and never sent again, and its retries get 409.
    """
    if not current_app.config["PROVIDER_URL"]:
        raise Refusal(501, "NO_PROVIDER", "Payouts are off until PROVIDER_URL is set.")
    try:
        # Check here whose player it is, since a worker that finishes the task has no caller.
        return make_payout(find_player(player_id).id, amount, account)
    except GiveUp as error:
        raise Refusal(422, "PAYOUT_REFUSED", f"{error} The funds will be returned.") from error


@idem.task
def refund_payout(player_id: UUID, amount: int, account: str) -> None:
    """Return the funds of a payout that the provider has refused.

    This also runs when a payout has used up its retries. The provider may have paid that one, so
    it is not marked "refunding", and its funds stay held.
    """
    player = db.session.get_one(Player, player_id)
    is_due = Payout.status == "refunding"
    alike = select(Payout).filter_by(player_id=player_id, amount=amount, account=account)
    for payout in db.session.scalars(alike.where(is_due).order_by(Payout.id)).all():
        # The task of another refused payout with the same arguments may have found this one too.
        claim = update(Payout).filter_by(id=payout.id).where(is_due).values(status="refused")
        if update_one(db, claim):
            ledger.refund(player, amount)
            announce(player, payout, "refused")


@idem.task(on_give_up=refund_payout)
def make_payout(player_id: UUID, amount: int, account: str) -> dict[str, Any]:
    """Hold the funds and send them. Once they are held, a worker finishes this if no retry does."""
    player = db.session.get_one(Player, player_id)

    # Each step really commits. A later run skips the steps that are done and gets their results.
    payout_id = attempt.step("hold", lambda: hold_funds(player, amount, account))
    status = attempt.step("transfer", lambda: transfer(payout_id, amount, account))
    if status == "refused":
        raise GiveUp(f"The provider refused payout {payout_id}.")

    # The rest commits together with the task's result, so it needs no step.
    payout = db.session.get_one(Payout, payout_id)
    payout.status = status
    return announce(player, payout, status)


def hold_funds(player: Player, amount: int, account: str) -> UUID:
    ledger.debit(player, amount, "payout")
    payout = Payout(player_id=player.id, amount=amount, account=account)
    db.session.add(payout)
    db.session.flush()
    return payout.id


def transfer(payout_id: UUID, amount: int, account: str) -> str:
    """Ask the provider to send the money, and return its answer: "paid" or "refused"."""
    try:
        response = requests.post(
            f"{current_app.config['PROVIDER_URL']}/transfers",
            json={"reference": str(payout_id), "amount": amount, "account": account},
            # If we die before this step commits, the next run sends the provider the same key.
            headers={"Idempotency-Key": attempt.derived_key("transfer")},
            timeout=20,
        )
        response.raise_for_status()
        status: str = response.json()["status"]
    except requests.RequestException as error:
        # Silence is not a refusal: the money may have left, so it must stay held.
        current_app.logger.warning("Payout %s has no answer yet: %r", payout_id, error)
        raise PayoutHeld(retry_after=1) from error
    if status == "refused":
        # GiveUp rolls back whatever is uncommitted, so this mark commits with the step.
        db.session.get_one(Payout, payout_id).status = "refunding"
    return status


def announce(player: Player, payout: Payout, status: str) -> dict[str, Any]:
    """Defer the webhook for a settled payout, and return what it says."""
    data = {"id": payout.id, "amount": payout.amount, "account": payout.account, "status": status}
    webhooks.announce(player.operator_id, f"payout.{status}", data)
    return data
