"""``flask idem cases`` and ``resolve``: attempts whose outcome is unknown."""

import json
import re
from collections.abc import Callable
from typing import Any

import click
from sqlalchemy import Row
from werkzeug.wrappers import Response

from ..errors import UsageError
from ..lifecycle.cases import close_case
from ..lifecycle.runtime import Runtime
from ..storage.inventory import as_record
from ..storage.records import Case, State
from ..wire.responses import completed, copy_head
from .shell import command, moment, print_fields, print_rows, record_id, timestamp

_HEADER = re.compile(r"([\w-]+): *([ -~]*)", re.ASCII)


def _chooses_cases(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--until", "until_ms", type=moment, metavar="TIME", help="Before this time."),
        click.option("--since", "since_ms", type=moment, metavar="TIME", help="From this time on."),
        click.option("--route", help="As `cases` prints it, such as 'POST /payments'."),
    ):
        function = option(function)
    return function


@command
@_chooses_cases
def cases(runtime: Runtime, as_json: bool, **which: Any) -> None:
    """List the open recovery cases, oldest first. Times are ISO 8601, and UTC by default."""
    rows = []
    for entry in runtime.store.inventory.cases(**which):
        try:
            case = runtime.store.payloads.unpack(entry.id, entry.payload, Case)
        except UsageError:
            case = Case((), "(cannot be read)", None)
        rows.append(
            {
                "id": entry.id.hex(),
                "opened": timestamp(entry.written_at),
                "route": entry.route,
                "caller": case.caller,
                "key": case.key,
                "commits": case.commits,
            }
        )
    print_rows(rows, as_json, "No open cases.")


@command
@click.argument("case_id", metavar="[ID]", type=record_id, required=False)
@_chooses_cases
@click.option("--free", is_flag=True, help="It did not take effect: let a retry run.")
@click.option("--status", type=click.IntRange(200, 499), help="It did: the status to replay.")
@click.option("--body", help="The JSON body to replay.")
@click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="A header to replay.")
@click.option("--yes", is_flag=True, help="Do not ask before resolving many.")
def resolve(
    runtime: Runtime,
    case_id: bytes | None,
    free: bool,
    status: int | None,
    body: str | None,
    header: tuple[str, ...],
    yes: bool,
    as_json: bool,
    **which: Any,
) -> None:
    """Close one case, or all those of a route or a time, by freeing keys or giving an outcome."""
    if free == (status is not None) or (free and (body or header)):
        raise click.UsageError("Give either --free, or --status with any --body and --header.")
    if (case_id is None) == all(value is None for value in which.values()):
        raise click.UsageError("Give either an ID, or any of --route, --since and --until.")
    outcome = None
    if status is not None:
        response = _response(status, body, header)
        outcome = completed(copy_head(response), response.get_data())
    retry = "runs" if free else f"gets {status}"
    if case_id is not None:
        if not close_case(runtime.store, as_record(_open_case(runtime, case_id)), outcome):
            raise click.ClickException("The case has just been closed. See `flask idem show`.")
        print_fields({"id": case_id.hex(), "a_retry": retry}, as_json)
        return
    if not (entries := runtime.store.inventory.cases(**which)):
        raise click.ClickException("No open case matches. `flask idem cases` lists them.")
    if not yes:
        click.confirm(
            f"Resolve {len(entries)} case(s), so that a retry {retry}?", abort=True, err=True
        )
    resolved = sum(close_case(runtime.store, as_record(entry), outcome) for entry in entries)
    print_fields({"resolved": resolved, "a_retry": retry}, as_json)


def _open_case(runtime: Runtime, case_id: bytes) -> Row[Any]:
    entry = runtime.store.inventory.entry(case_id)
    if entry is None or entry.state != State.UNKNOWN:
        raise click.ClickException("That is not an open case. `flask idem cases` lists them.")
    if entry.running:
        raise click.ClickException("That attempt is still running. Wait for it to end.")
    return entry


def _response(status: int, body: str | None, headers: tuple[str, ...]) -> Response:
    if body is not None:
        try:
            json.loads(body)
        except ValueError as error:
            raise click.BadParameter(f"not JSON: {error}", param_hint="--body") from error
    response = Response(body, status, mimetype="application/json")
    for line in headers:
        if not (header := _HEADER.fullmatch(line)):
            raise click.BadParameter("write it as 'Name: value', in ASCII", param_hint="--header")
        response.headers[header[1]] = header[2]
    return response
