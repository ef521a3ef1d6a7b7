"""Provides the decorators, options and output functions that the commands share."""

import getpass
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from itertools import islice
from textwrap import indent
from typing import Any

import click
from flask.cli import with_appcontext
from sqlalchemy.exc import DBAPIError
from tabulate import tabulate

from ..errors import UsageError
from ..lifecycle.runtime import Runtime, current_runtime
from ..operations.history import Audit
from ..storage.identity import parse_id

Fields = Mapping[str, Any]

#: A longer list is printed as several tables, so that it need not be held in memory.
_TABLE_ROWS = 1000

caller_option = click.option(
    "--caller", multiple=True, help="Who sent it, as scope returns it. Repeat it for each part."
)
limit_option = click.option("--limit", type=click.IntRange(1, 2**31), help="At most this many.")
yes_option = click.option("--yes", is_flag=True, help="Do not ask first.")


@dataclass(frozen=True)
class Json:
    """Wraps a value that is to be printed as JSON even in a table."""

    value: object

    def __bool__(self) -> bool:
        return bool(self.value)


def command(function: Callable[..., None]) -> click.Command:
    """Make a command that has a ``--json`` flag and runs in an app context.

    The function is passed the app's runtime and ``as_json``. A ``UsageError`` or a database error
    is printed as a message, with no traceback.
    """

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


def audited(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command ``--by`` and ``--reason``, and pass it an ``Audit`` in their place."""

    @click.option("--by", help="Who does this, for the history. The default is the system's user.")
    @click.option("--reason", help="Why, for the history.")
    @wraps(function)
    def run(runtime: Runtime, by: str | None, reason: str | None, **arguments: Any) -> None:
        try:
            operator = by or getpass.getuser()
        except (KeyError, OSError):
            raise click.UsageError("This process's user has no name. Give --by.") from None
        function(runtime, Audit(runtime, operator, reason), **arguments)

    return run


def record_id(text: str) -> bytes:
    return parse_id(text)  # click names the type after this function.


def iso_time(text: str) -> datetime:
    return datetime.fromisoformat(text)


def timestamp(time: datetime | None) -> str | None:
    return time.isoformat(timespec="seconds") if time else None


def print_rows(
    rows: Iterable[Fields], as_json: bool, if_empty: str, columns: Collection[str] | None = None
) -> None:
    """Print rows as a table or as a JSON array, without holding them all in memory.

    If ``columns`` is given, a table shows only those of them that have a value in some row.
    """
    rest, count = iter(rows), 0
    if as_json:
        for count, row in enumerate(rest, 1):
            click.echo(("[\n" if count == 1 else ",\n") + indent(_dumps(row, 2), "  "), nl=False)
        click.echo("\n]" if count else "[]")
        return
    while page := list(islice(rest, _TABLE_ROWS)):
        names = [n for n in columns if any(row[n] for row in page)] if columns else list(page[0])
        cells = [[printable(row[name]) for name in names] for row in page]
        click.echo(tabulate(cells, headers=list(map(_title, names)), disable_numparse=True))
        count += len(page)
    if not count:
        click.echo(if_empty)


def print_fields(fields: Fields, as_json: bool) -> None:
    """Print one item, as a line for each field or as a JSON object."""
    if as_json:
        click.echo(_dumps(fields, 2))
    else:
        cells = [(_title(name), printable(value)) for name, value in fields.items()]
        click.echo(tabulate(cells, tablefmt="plain", disable_numparse=True))


def printable(value: object) -> str:
    """Format a value for a table, with its control characters escaped.

    Keys and bodies come from callers, who must not be able to control the operator's terminal.
    """
    if isinstance(value, Json):
        return "-" if value.value in (None, {}) else _dumps(value, None)
    if isinstance(value, list | tuple):
        return ", ".join(map(printable, value))
    if isinstance(value, dict):
        parts = (f"{name} [{printable(item)}]" if item else name for name, item in value.items())
        return printable(" + ".join(parts) or "(unknown)")
    text = "-" if value is None else str(value)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _dumps(value: object, spaces: int | None) -> str:
    return json.dumps(
        value, indent=spaces, default=lambda v: v.value if type(v) is Json else str(v)
    )


def _title(name: str) -> str:
    return name.replace("_", " ").capitalize()
