"""Plays the game platform that calls the wallet API, with a database of its own.

Run it as `flask --app example_app.game_platform send|resume|cases`.
"""

import json
import os
from collections.abc import Sequence
from typing import Any
from uuid import UUID, uuid4

import click
import requests
from flask import Blueprint, Flask, current_app
from flask_sqlalchemy import SQLAlchemy
from requests.adapters import HTTPAdapter
from sqlalchemy import JSON, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from urllib3 import Retry

from .database import create_tables
from .schemas import MAX_AMOUNT
from .signing import signed_headers

WALLET_SETTINGS = ("WALLET_URL", "WALLET_OPERATOR_ID", "WALLET_SECRET")
RETRY = Retry(
    total=5,
    backoff_factor=0.2,
    backoff_jitter=0.2,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods={"POST"},  # Safe only because each try carries the same operationId.
)
# Any other answer, such as a 401 or a proxy's 404, says nothing of what became of the operation.
REFUSALS = {"INSUFFICIENT_FUNDS", "BALANCE_LIMIT", "PLAYER_NOT_FOUND", "INVALID_BODY"}


class Model(DeclarativeBase):
    pass


class Operation(Model):
    __tablename__ = "operations"

    id: Mapped[str] = mapped_column(primary_key=True, default=lambda: str(uuid4()))
    kind: Mapped[str]
    player_id: Mapped[str]
    amount: Mapped[int]
    state: Mapped[str] = mapped_column(default="pending", index=True)  # or done, refused, recovery
    answer: Mapped[Any] = mapped_column(JSON, nullable=True)


db = SQLAlchemy(model_class=Model)
commands = Blueprint("commands", __name__, cli_group=None)


def create_app(**overrides: Any) -> Flask:
    app = Flask(__name__)
    database_url = os.environ.get("PLATFORM_DATABASE_URL", "sqlite:///platform.db")
    app.config["SQLALCHEMY_DATABASE_URI"] = database_url
    app.config.update({name: os.environ.get(name) for name in WALLET_SETTINGS}, **overrides)
    if missing := [name for name in WALLET_SETTINGS if not app.config[name]]:
        raise click.ClickException(f"Set {', '.join(missing)} in the environment.")
    db.init_app(app)
    app.register_blueprint(commands)
    with app.app_context():
        create_tables(db)
    return app


def submit(operation: Operation) -> None:
    """Save an operation and then send it, so that `resume` sends the same id after a crash."""
    db.session.add(operation)
    db.session.commit()
    deliver(operation)


def deliver(operation: Operation) -> None:
    """Send a saved operation. It stays pending unless the wallet says what became of it."""
    try:
        response = call_wallet(operation)
        operation.answer = response.json()
    except requests.RequestException as error:
        current_app.logger.warning("Operation %s has no answer yet: %r", operation.id, error)
        return

    if response.status_code == 200:
        operation.state = "done"
    elif operation.answer.get("code") in REFUSALS:
        operation.state = "refused"
    elif operation.answer.get("code") == "IDEMPOTENCY_CONFLICT":
        # The wallet knows this id as another request. No retry can tell what happened to the
        # money, and a new id could move it twice, so a person has to look.
        operation.state = "recovery"
    db.session.commit()


def call_wallet(operation: Operation) -> requests.Response:
    config, path = current_app.config, f"/wallet/{operation.kind}"
    body = json.dumps(
        {"operationId": operation.id, "playerId": operation.player_id, "amount": operation.amount}
    ).encode()
    headers = signed_headers(config["WALLET_OPERATOR_ID"], config["WALLET_SECRET"], path, body)
    with requests.Session() as http:
        http.mount(config["WALLET_URL"], HTTPAdapter(max_retries=RETRY))
        return http.post(config["WALLET_URL"] + path, body, headers=headers, timeout=10)


@commands.cli.command()
@click.argument("kind", type=click.Choice(["debit", "credit"]))
@click.argument("player_id", type=click.UUID)
@click.argument("amount", type=click.IntRange(1, MAX_AMOUNT))
def send(kind: str, player_id: UUID, amount: int) -> None:
    """Save an operation and send it to the wallet."""
    operation = Operation(kind=kind, player_id=str(player_id), amount=amount)
    submit(operation)
    show(operation)


@commands.cli.command()
def resume() -> None:
    """Send every operation that still has no outcome."""
    for operation in operations("pending"):
        deliver(operation)
        show(operation)


@commands.cli.command()
def cases() -> None:
    """List the recovery cases: operations that the wallet answered with a conflict."""
    for operation in operations("recovery"):
        show(operation)


def operations(state: str) -> Sequence[Operation]:
    return db.session.scalars(select(Operation).filter_by(state=state)).all()


def show(operation: Operation) -> None:
    row = {column.name: getattr(operation, column.name) for column in Operation.__table__.columns}
    click.echo(json.dumps(row))
