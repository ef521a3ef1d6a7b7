"""Mounts the operator's console for the demo, and has the failures that the demo shows."""

from collections.abc import Callable
from uuid import UUID, uuid4

import requests
from flask import Blueprint, Flask

from flask_idem import GiveUp, RecoveryCase, attempt, idempotent

from . import ledger
from .auth import require_api_key
from .errors import Refusal
from .extensions import db, idem

blueprint = Blueprint("bonuses", __name__, url_prefix="/operator")
blueprint.before_request(require_api_key)


@blueprint.post("/players/<uuid:player_id>/bonuses/<int:campaign>")
@idempotent
def grant_bonus(player_id: UUID, campaign: int) -> None:
    """Commit a bonus and then fail, which is how a request becomes a case."""
    attempt.note(player=player_id, amount=250)
    ledger.credit(ledger.find_player(player_id), 250, "bonus")
    db.session.commit()
    raise Refusal(502, "CAMPAIGN_SERVICE_DOWN", f"Campaign {campaign} could not be told.")


def find_cashback(case: RecoveryCase) -> tuple[dict[str, int], int] | None:
    """Answer from the entry that the case names. The view commits nothing after it."""
    entry = db.session.get(ledger.Entry, int(case.commits[0][ledger.Entry.__tablename__][0]))
    return ({"balance": entry.balance}, 201) if entry else None


@blueprint.post("/players/<uuid:player_id>/cashback")
@idempotent(recover=find_cashback)
def pay_cashback(player_id: UUID) -> None:
    """Commit a cashback and then fail. Its retry settles the case."""
    ledger.credit(ledger.find_player(player_id), 50, "cashback")
    db.session.commit()
    raise Refusal(502, "MAILER_DOWN", "The player could not be told.")


@idem.task
def send_statement(player_id: str, address: str) -> None:
    """Give up, which is how a task becomes a case."""
    raise GiveUp(f"There is no mailbox {address}.")


def mount(app: Flask) -> None:
    app.register_blueprint(blueprint)
    # The demo serves this machine only. A real app returns the name of whoever is signed in.
    app.register_blueprint(idem.console(authorize=lambda: "Demo operator"))


def create_sample_cases(app: Flask, send: Callable[[str, object, str], requests.Response]) -> None:
    """Send a bonus that fails after its commit, and defer a task that will give up."""
    player_id = send("/operator/players", {"name": "Unlucky player"}, str(uuid4())).json()["id"]
    send(f"/operator/players/{player_id}/bonuses/7", {}, str(uuid4()))
    with app.app_context():
        send_statement.defer(player_id, address="unlucky@example.invalid")
        db.session.commit()


def is_ready(app: Flask) -> bool:
    """Return whether a worker has run the task that gives up, so that both cases are open."""
    with app.app_context():
        return not idem.tasks(name=send_statement.name)
