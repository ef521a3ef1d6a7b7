"""``flask idem cases`` and ``resolve``: ``atomic=False`` attempts whose outcome is unknown."""

import json
import re
from functools import partial

import click
from werkzeug.wrappers import Response

from ..errors import UsageError
from ..records import Case, Record, State
from ..runtime import Runtime
from ..storage.records import Superseded
from ..wire.responses import capture
from .shell import command, print_fields, print_rows, record_id, timestamp

_HEADER = re.compile(r"([\w-]+): *([ -~]*)", re.ASCII)


@command
def cases(runtime: Runtime, as_json: bool) -> None:
    """List the open recovery cases, oldest first."""
    rows = []
    for entry in runtime.inventory.cases():
        try:
            case = runtime.payloads.unpack(entry.id, entry.payload, Case)
        except UsageError:
            case = Case((), "(cannot be read)", None)
        rows.append(
            {
                "id": entry.id.hex(),
                "opened": timestamp(entry.written_at),
                "route": entry.route,
                "caller": case.caller,
                "key": case.key,
            }
        )
    print_rows(rows, as_json, "No open cases.")


@command
@click.argument("case_id", metavar="ID", type=record_id)
@click.option("--free", is_flag=True, help="It did not take effect: let a retry run.")
@click.option("--status", type=click.IntRange(200, 499), help="It did: the status to replay.")
@click.option("--body", help="The JSON body to replay.")
@click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="A header to replay.")
def resolve(
    runtime: Runtime,
    case_id: bytes,
    free: bool,
    status: int | None,
    body: str | None,
    header: tuple[str, ...],
    as_json: bool,
) -> None:
    """Close a case, by freeing its key or by supplying its outcome."""
    if free == (status is not None) or (free and (body or header)):
        raise click.UsageError("Give either --free, or --status with any --body and --header.")
    entry = runtime.inventory.entry(case_id)
    if entry is None or entry.state != State.UNKNOWN:
        raise click.ClickException("That is not an open case. `flask idem cases` lists them.")
    if entry.running:
        raise click.ClickException("That attempt is still running. Wait for it to end.")
    seen = Record(*(getattr(entry, name) for name in Record.__struct_fields__))
    try:
        if status is None:
            if not runtime.database.run(partial(runtime.records.delete, record=seen)):
                raise Superseded
        else:
            _supply(runtime, seen, _response(status, body, header))
    except Superseded:
        raise click.ClickException(
            "The case has just been closed. See `flask idem show`."
        ) from None
    print_fields({"id": case_id.hex(), "a_retry": "runs" if free else f"gets {status}"}, as_json)


def _supply(runtime: Runtime, seen: Record, response: Response) -> None:
    retention_ms = runtime.payloads.unpack(seen.id, seen.payload, Case).retention_ms
    stored = capture(response, runtime.settings.max_response_bytes)
    records = runtime.records
    done = records.build(
        seen.id, State.DONE, seen.fingerprint, seen.route, stored, response.status_code
    )
    records.write_alone(done, replacing=seen, retention_ms=retention_ms)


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
