"""Defines the commands that show, forget and erase keys."""

from collections.abc import Callable
from typing import Any

import click
from flask import current_app

from ..lifecycle.runtime import Runtime
from ..operations import cases, keys, removal
from ..operations.arguments import WHOLE_SCOPES_ONLY
from ..operations.history import Audit
from ..operations.keys import StoredKey
from .cases import advice_for, fields_of
from .common import (
    Json,
    audited,
    caller_option,
    command,
    print_fields,
    print_rows,
    printable,
    record_id,
    timestamp,
    yes_option,
)


def _key_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options that identify a key to a command: ``--caller`` and ``--key``, or ``--id``."""
    for option in (
        click.option("--id", "given_id", type=record_id, metavar="ID", help="A record id."),
        click.option("--key", help="The key as the caller sent it, without quotes."),
        caller_option,
    ):
        function = option(function)
    return function


def _traces(
    runtime: Runtime, caller: tuple[str, ...], key: str | None, given_id: bytes | None
) -> list[StoredKey]:
    """Find what is stored for the key that the options identify."""
    if given_id is not None and not caller and key is None:
        return list(filter(None, [keys.find_by_id(runtime, given_id, None)]))
    if given_id is not None or not caller or key is None:
        raise click.UsageError("Give --caller and --key, or --id.")
    return keys.find_by_key(current_app, caller, key)


@command
@_key_options
@click.option("--response", is_flag=True, help="Print the stored headers and body too.")
def show(runtime: Runtime, response: bool, as_json: bool, **which: Any) -> None:
    """Tell what happened to one caller's key. Exits with 1 if there is no trace of it."""
    by_id = {trace.id.hex(): _report(trace, response) for trace in _traces(runtime, **which)}
    # A failed task can be a case without having a record, so try the given id too.
    for id_ in list(by_id) or ([which["given_id"].hex()] if which["given_id"] else []):
        if case := cases.find_one(runtime, id_):
            filled = {name: value for name, value in fields_of(case).items() if value}
            by_id[id_] = by_id.get(id_, {}) | filled | advice_for(case)
    if not (reports := list(by_id.values())):
        raise click.ClickException(
            "There is no trace of that key, so a request with it would run. It may still have gone"
            " through, since records expire and a route may store none. `flask idem history` shows"
            " whether it was freed."
        )
    # A key has a record for each version of a form, and for each place in which it was sent.
    if as_json and len(reports) > 1:
        print_rows(reports, as_json, "")
    else:
        for report in reports:
            print_fields(report, as_json)


def _report(trace: StoredKey, with_response: bool) -> dict[str, Any]:
    """Build the fields that ``show`` prints for one record or reservation."""
    report: dict[str, Any] = {"id": trace.id.hex(), "state": trace.condition}
    report["a_retry"] = trace.next_retry
    if trace.written_at is None:
        return report | {"lease_ends": timestamp(trace.expires_at)}
    report |= {"route": trace.route, "status": trace.status}
    report |= {"written": timestamp(trace.written_at), "expires": timestamp(trace.expires_at)}
    if trace.fault:
        return report | {"a_retry": "gets an error", "error": trace.fault}
    if case := trace.case:
        return report | {"steps": list(case.steps), "commits": case.commits}
    if (stored := trace.response) is None:
        is_sealed = with_response and trace.condition == "completed"
        return report | ({"body": "(sealed: give --caller and --key)"} if is_sealed else {})
    if stored.is_supplied:
        report["supplied"] = "by an operator: see `flask idem history`"
    if stored.body is None:
        return report | {"a_retry": "is told that the response could not be stored"}
    if with_response:
        report["headers"] = [f"{name}: {value}" for name, value in stored.headers]
        report["body"] = stored.body.decode(errors="backslashreplace")
    return report


@command
@_key_options
@yes_option
@audited
def forget(runtime: Runtime, audit: Audit, yes: bool, as_json: bool, **which: Any) -> None:
    """Delete one key's record or, given only --caller, all of that caller's completed requests."""
    if which["caller"] and which["key"] is None and which["given_id"] is None:
        ids = removal.forgettable(current_app, runtime, which["caller"], None)
        subject = f"{len(ids)} completed request(s) of caller {printable(which['caller'])}"
    else:
        traces = [trace for trace in _traces(runtime, **which) if trace.written_at]
        ids = removal.forgettable_among(traces)
        subject = printable([f"{trace.route} ({trace.condition})" for trace in traces])
    if not ids:
        raise click.ClickException("Nothing is stored for that.")
    click.echo(f"Once forgotten, a retry runs again and repeats its writes: {subject}.", err=True)
    if not yes:
        click.confirm("Forget?", abort=True, err=True)
    print_fields({"forgotten": removal.forget(runtime, audit, ids)}, as_json)


@command
@caller_option
@yes_option
@audited
def erase(
    runtime: Runtime, audit: Audit, caller: tuple[str, ...], yes: bool, as_json: bool
) -> None:
    """Remove everything readable that is stored for a caller. Their keys stay used."""
    if not caller:
        raise click.UsageError("Give --caller.")
    if not yes:
        question = f"Erase the records of {printable(caller)}, and drop their unfinished work?"
        click.confirm(question, abort=True, err=True)
    erased = removal.erase(runtime, audit, caller)
    if not (erased.records or erased.waiting or erased.unreadable):
        advice = f"{WHOLE_SCOPES_ONLY} Erase each of a tenant's callers in turn."
        raise click.ClickException(f"Nothing is stored for that caller. {advice}")
    left = {"waiting_tasks_left": erased.waiting} if erased.waiting else {}
    print_fields(erased._asdict() | left, as_json)
    if erased.unreadable:
        raise click.ClickException(
            f"{erased.unreadable} tasks cannot be read, and may be this caller's. Add their"
            " encryption key or upgrade flask_idem, and erase again."
        )


def _domain_key_arguments(function: Callable[..., None]) -> Callable[..., None]:
    return click.argument("name")(click.argument("key", nargs=-1, required=True)(function))


_NO_SUCH_DOMAIN_KEY = "That domain key is not known: idem.once would run its function."


@command
@_domain_key_arguments
def show_once(runtime: Runtime, name: str, key: tuple[str, ...], as_json: bool) -> None:
    """Show a domain key's result. Exits with 1 if the key is not known."""
    if (record := keys.lookup_once(runtime, name, key)) is None:
        raise click.ClickException(_NO_SUCH_DOMAIN_KEY)
    times = {"written": timestamp(record.written_at), "expires": timestamp(record.expires_at)}
    print_fields({"id": record.id, "value": Json(record.value)} | times, as_json)


@command
@_domain_key_arguments
@yes_option
@audited
def erase_once(
    runtime: Runtime, audit: Audit, name: str, key: tuple[str, ...], yes: bool, as_json: bool
) -> None:
    """Blank a domain key's result. The key stays used."""
    if not yes:
        click.confirm(f"Erase the result of {printable((name, *key))}?", abort=True, err=True)
    if not removal.erase_once(runtime, audit, name, key):
        raise click.ClickException(_NO_SUCH_DOMAIN_KEY)
    print_fields({"erased": 1}, as_json)
