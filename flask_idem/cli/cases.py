"""``flask idem cases`` and ``resolve``."""

import json
import re
from collections.abc import Callable
from typing import Any, cast

import click

from ..errors import UsageError
from ..lifecycle.runtime import Runtime
from ..operations import cases as recovery
from ..operations.cases import Choice
from .shell import command, moment, print_fields, print_rows, record_id, timestamp

_HEADER = re.compile(r"([\w-]+): *([ -~]*)", re.ASCII)


def _chooses_cases(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--until", type=moment, metavar="TIME", help="Opened before this time."),
        click.option("--since", type=moment, metavar="TIME", help="Opened at this time or later."),
        click.option("--route", help="As `cases` prints it, such as 'POST /payments'."),
    ):
        function = option(function)
    return function


@command
@_chooses_cases
def cases(runtime: Runtime, as_json: bool, **which: Any) -> None:
    """List the open recovery cases, oldest first. Times are ISO 8601, and UTC by default."""
    rows = [
        {
            "id": case.id,
            "opened": timestamp(case.opened_at),
            "kind": case.kind,
            "route": case.route,
            "caller": case.caller,
            "key": case.key,
            "commits": case.commits,
            "steps": case.steps,
            "task": case.task,
            "arguments": case.arguments
            if as_json
            else case.arguments and json.dumps(case.arguments, default=str),
            "error": case.error,
        }
        for case in recovery.find(runtime, cast(Choice, which))
    ]
    if rows and not as_json:
        filled = [name for name in rows[0] if any(row[name] for row in rows)]
        rows = [{name: row[name] for name in filled} for row in rows]
    print_rows(rows, as_json, "No open cases.")


@command
@click.argument("case_id", metavar="[ID]", type=record_id, required=False)
@_chooses_cases
@click.option("--free", is_flag=True, help="It did not take effect: let it run again.")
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
    """Close one case, or all those of a route or a time, by freeing them or giving an outcome."""
    if (case_id is None) == all(value is None for value in which.values()):
        raise click.UsageError("Give either an ID, or any of --route, --since and --until.")
    try:
        outcome = recovery.outcome_of(free, status, _json(body), dict(map(_header, header)))
    except UsageError:
        raise click.UsageError(
            "Give either --free, or --status with any --body and --header."
        ) from None
    retry = "runs" if free else f"gets {status}"
    if case_id is not None:
        recovery.resolve(runtime, case_id.hex(), {}, outcome)
        print_fields({"id": case_id.hex(), "a_retry": retry}, as_json)
        return
    if not (chosen := recovery.find(runtime, cast(Choice, which))):
        raise click.ClickException("No open case matches. `flask idem cases` lists them.")
    if not yes:
        question = f"Resolve {len(chosen)} case(s), so that a retry {retry}?"
        click.confirm(question, abort=True, err=True)
    resolved = recovery.resolve(runtime, chosen, {}, outcome)
    print_fields({"resolved": resolved, "left": len(chosen) - resolved, "a_retry": retry}, as_json)


def _json(body: str | None) -> bytes | None:
    if body is None:
        return None
    try:
        json.loads(body)
    except ValueError as error:
        raise click.BadParameter(f"not JSON: {error}", param_hint="--body") from error
    return body.encode()


def _header(line: str) -> tuple[str, str]:
    if not (header := _HEADER.fullmatch(line)):
        raise click.BadParameter("write it as 'Name: value', in ASCII", param_hint="--header")
    return header[1], header[2]
