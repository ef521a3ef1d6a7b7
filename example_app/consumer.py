"""Books deposits from messages that may arrive more than once.

Run it as `flask --app example_app consume FILE`.
"""

import json
from codecs import BOM_UTF8
from typing import Any, BinaryIO
from uuid import UUID

import click
from flask import Blueprint
from marshmallow import ValidationError, fields

from flask_idem import IdempotencyError

from . import ledger
from .errors import Refusal
from .extensions import db, idem, operator_scope
from .ledger import Player
from .schemas import Schema, identifier, money

blueprint = Blueprint("consumer", __name__, cli_group=None)

ADVICE = {
    "reused": "Its id is known, with another player or amount.",
    "in_progress": "Another run has it, or was killed a moment ago. Consume the file again later.",
}


class NotBooked(Exception):
    """Raised for a line that this run cannot book. The message says why."""


class DepositSchema(Schema):
    id = identifier()
    player_id = fields.UUID(required=True)
    amount = money()


@blueprint.cli.command("consume")
@click.argument("file", type=click.File("rb"))
def consume(file: BinaryIO) -> None:
    """Book each deposit in FILE once, however often it is listed or the file is consumed.

    Each line is a JSON object with "id", "playerId" and "amount". A FILE of - is standard input.
    """
    failures = 0
    for number, raw in enumerate(file, 1):
        if not (line := raw.removeprefix(BOM_UTF8).strip()):
            continue
        try:
            message = parse(line)
            click.echo(f"Line {number}: {message['id']} is ledger entry {book(message)}.")
        except NotBooked as error:
            click.echo(f"Line {number} failed. {error}", err=True)
            failures += 1
        db.session.rollback()  # Each message starts with a transaction of its own.
    if failures:
        raise click.ClickException(f"{failures} of the lines failed. Any others are booked.")


def parse(line: bytes) -> Any:
    try:
        return DepositSchema().load(json.loads(line.decode()))
    except (ValueError, RecursionError) as error:
        raise NotBooked(f"It is not JSON in UTF-8: {getattr(error, 'msg', error)}.") from error
    except ValidationError as error:
        raise NotBooked(f"It is not a deposit: {json.dumps(error.messages)}") from error


def book(message: dict[str, Any]) -> int | None:
    """Return the id of the message's ledger entry, whether this call or an earlier one made it."""
    if (player := db.session.get(Player, message["player_id"])) is None:
        raise NotBooked("There is no player with this playerId.")
    # A task's key is shared by all callers. That is safe here, since one sender makes all the ids.
    keyed = book_deposit.using(key=message["id"], caller=operator_scope(player.operator_id))
    try:
        return keyed(player.id, message["amount"])
    except IdempotencyError as error:
        raise NotBooked(ADVICE.get(error.reason, error.description)) from error
    except Refusal as error:
        raise NotBooked(error.description) from error


@idem.task
def book_deposit(player_id: UUID, amount: int) -> int:
    """Credit the player. The entry commits together with the record of the message's id."""
    return ledger.credit(db.session.get_one(Player, player_id), amount, "deposit").id
