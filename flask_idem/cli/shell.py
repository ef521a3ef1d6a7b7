"""What the commands share: their context, their arguments and their output."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import wraps
from typing import Any

import click
from flask.cli import with_appcontext
from sqlalchemy.exc import DBAPIError
from tabulate import tabulate

from ..errors import UsageError
from ..lifecycle.runtime import current_runtime
from ..storage.identity import parse_id

Fields = Mapping[str, Any]


def command(function: Callable[..., None]) -> click.Command:
    """A command that is passed the app's runtime and ``as_json``, and shows no traceback."""

    @wraps(function)
    def run(**arguments: Any) -> None:
        try:
            function(current_runtime(), **arguments)
        except UsageError as error:
            raise click.ClickException(str(error)) from error
        except DBAPIError as error:
            raise click.ClickException(f"The database failed: {error.orig}") from error

    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    return click.command()(as_json(with_appcontext(run)))


def record_id(text: str) -> bytes:
    return parse_id(text)  # click names the type after this function.


def moment(text: str) -> datetime:
    return datetime.fromisoformat(text)


def timestamp(time: datetime | None) -> str | None:
    return time.isoformat(timespec="seconds") if time else None


def print_rows(rows: Sequence[Fields], as_json: bool, if_empty: str) -> None:
    if as_json:
        click.echo(json.dumps(rows, indent=2, default=str))
    elif rows:
        cells = [map(printable, row.values()) for row in rows]
        click.echo(tabulate(cells, headers=list(map(_title, rows[0])), disable_numparse=True))
    else:
        click.echo(if_empty)


def print_fields(fields: Fields, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(fields, indent=2, default=str))
    else:
        cells = [(_title(name), printable(value)) for name, value in fields.items()]
        click.echo(tabulate(cells, tablefmt="plain", disable_numparse=True))


def printable(value: object) -> str:
    """Callers choose keys and bodies, and must not get to steer the operator's terminal."""
    if isinstance(value, list | tuple):
        return ", ".join(map(printable, value))
    if isinstance(value, dict):
        parts = (f"{name} [{printable(item)}]" if item else name for name, item in value.items())
        return printable(" + ".join(parts) or "(unknown)")
    text = "-" if value is None else str(value)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _title(name: str) -> str:
    return name.replace("_", " ").capitalize()
