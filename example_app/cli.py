"""Defines the set-up commands: `flask --app example_app init-db` and `add-operator`."""

import json

import click
from flask import Blueprint
from marshmallow import ValidationError

from . import auth
from .database import create_tables
from .extensions import db
from .schemas import text

blueprint = Blueprint("cli", __name__, cli_group=None)


@blueprint.cli.command("init-db")
def init_db() -> None:
    """Create the tables that are missing, those of flask_idem among them."""
    create_tables(db)


@blueprint.cli.command("add-operator")
@click.argument("name")
def add_operator(name: str) -> None:
    """Add an operator and print its credentials. The API key is shown only now."""
    try:
        text().deserialize(name)
    except ValidationError as error:
        raise click.BadParameter(" ".join(error.messages), param_hint="NAME") from error
    click.echo(json.dumps(auth.add_operator(name)._asdict(), indent=2))
