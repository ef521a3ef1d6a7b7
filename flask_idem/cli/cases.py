"""Defines ``flask idem cases``, ``resolve`` and ``tasks``."""

from collections.abc import Callable
from itertools import islice
from typing import Any, cast, get_args

import click

from ..errors import CaseKindName, UsageError
from ..lifecycle.runtime import Runtime
from ..operations import cases as recovery
from ..operations import resolution
from ..operations import tasks as pending
from ..operations.arguments import headers_of, json_body
from ..operations.cases import Choice, RecoveryCase
from ..operations.history import Audit
from .common import (
    Json,
    audited,
    caller_option,
    command,
    iso_time,
    limit_option,
    print_fields,
    print_rows,
    printable,
    record_id,
    timestamp,
)

#: The fields that fit in a table. ``show --id`` and ``--json`` give the rest.
_COLUMNS = (
    *("id", "opened", "kind", "route", "route_arguments", "caller", "key", "commits", "steps"),
    *("task", "arguments", "error"),
)
_ACTION_FLAGS = {"free": "--free", "answer": "--status N --body JSON", "discard": "--discard"}


def _case_filter_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options that filter cases to a command."""
    for option in (
        click.option("--kind", type=click.Choice(get_args(CaseKindName))),
        caller_option,
        click.option("--until", type=iso_time, metavar="TIME", help="Opened before this time."),
        click.option(
            "--since", type=iso_time, metavar="TIME", help="Opened at this time or later."
        ),
        click.option("--route", help="As `cases` prints it, such as 'POST /payments'."),
    ):
        function = option(function)
    return function


def _filters(options: dict[str, Any]) -> Choice:
    return cast(Choice, options | {"caller": options["caller"] or None})


def fields_of(case: RecoveryCase) -> dict[str, Any]:
    """Return a case's fields, under the names by which the commands print them."""
    return {
        "id": case.id,
        "opened": timestamp(case.opened_at),
        "began": timestamp(case.began_at),
        "kind": case.kind,
        "route": case.route,
        "route_arguments": Json(case.route_arguments),
        "caller": case.caller,
        "key": case.key,
        "trace_id": case.trace_id,
        "commits": case.commits,
        "changed_rows": Json(case.changed_rows),
        "derived_keys": Json(case.derived_keys),
        "steps": case.steps,
        "results": Json(case.results),
        "notes": Json(case.notes),
        "task": case.task,
        "arguments": Json(case.arguments),
        "error": case.error,
        "error_place": case.error_place,
        "revision": case.revision,
    }


def advice_for(case: RecoveryCase) -> dict[str, str]:
    """Describe each way to resolve a case, with its effect and the command to run."""
    start = f"flask idem resolve {case.id} --revision {case.revision}"
    return {
        f"to_{action}": f"{effect} `{start} {_ACTION_FLAGS[action]}`"
        for action, effect in case.actions.items()
    }


@command
@_case_filter_options
@limit_option
def cases(runtime: Runtime, as_json: bool, limit: int | None, **which: Any) -> None:
    """List the open recovery cases, oldest first. Times are ISO 8601, and UTC by default."""
    rows = map(fields_of, islice(recovery.find(runtime, _filters(which), limit=limit), limit))
    print_rows(rows, as_json, "No open cases.", _COLUMNS)


@command
@click.argument("case_id", metavar="[ID]", type=record_id, required=False)
@_case_filter_options
@click.option("--free", is_flag=True, help="Let the work run again, or a waiting task run now.")
@click.option("--discard", is_flag=True, help="Drop a task. One that was tried becomes a case.")
@click.option("--status", type=click.IntRange(200, 499), help="The status to replay for done work.")
@click.option("--body", help="The JSON body to replay.")
@click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="A header to replay.")
@click.option("--revision", help="As `show` prints it: refuse if the case has changed since.")
@click.option("--yes", is_flag=True, help="Do not ask before resolving many.")
@audited
def resolve(
    runtime: Runtime,
    audit: Audit,
    case_id: bytes | None,
    free: bool,
    discard: bool,
    status: int | None,
    body: str | None,
    header: tuple[str, ...],
    revision: str | None,
    yes: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Close one case or many, or run or cancel the waiting task with this ID."""
    which = _filters(options)
    if (case_id is None) == all(value is None for value in which.values()):
        raise click.UsageError(
            "Give either an ID, or any of --route, --since, --until, --caller and --kind."
        )
    try:
        content, headers = None if body is None else json_body(body), headers_of(header)
        decision = resolution.decide(free, discard, status, content, headers)
    except UsageError as error:
        raise click.UsageError(str(error)) from None
    retry = "runs" if free else "is told that the key is used" if discard else f"gets {status}"
    if case_id is not None:
        before = recovery.find_one(runtime, case_id.hex())
        resolution.resolve(runtime, audit, case_id.hex(), revision, {}, decision)
        if before and (before.derived_keys if free else discard and before.steps):
            click.echo(printable(before.actions[decision.action]), err=True)
        if discard and recovery.find_one(runtime, case_id.hex()):
            retry = "is refused: the task had been tried, and is now a case"
        print_fields({"id": case_id.hex(), "a_retry": retry}, as_json)
        return
    which = resolution.until_now(runtime, which)
    if not (chosen := sum(1 for _ in recovery.find(runtime, which))):
        raise click.ClickException("No open case matches. `flask idem cases` lists them.")
    if not yes:
        click.confirm(f"Resolve {chosen} case(s), so that a retry {retry}?", abort=True, err=True)
    resolved = resolution.resolve(runtime, audit, None, revision, which, decision)
    print_fields({"resolved": resolved, "left": chosen - resolved, "a_retry": retry}, as_json)


@command
@click.option("--name", help="Only the tasks of this name.")
@click.option("--state", type=click.Choice(get_args(pending.TaskState)))
@limit_option
def tasks(
    runtime: Runtime,
    name: str | None,
    state: pending.TaskState | None,
    limit: int | None,
    as_json: bool,
) -> None:
    """List the tasks that wait, run or retry, in the order in which they are due."""
    rows = (
        {
            "id": task.id,
            "name": task.name,
            "state": task.state,
            "due": timestamp(task.due_at),
            "tries": task.tries,
            "caller": task.caller,
            "arguments": Json(task.arguments),
            "error": task.error,
        }
        for task in islice(pending.find(runtime, name, state, None), limit)
    )
    print_rows(rows, as_json, "No task waits, runs or retries.")
