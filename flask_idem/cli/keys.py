"""``flask idem show``, ``forget`` and ``erase``."""

from collections.abc import Callable
from typing import Any

import click
from flask import current_app

from ..lifecycle.runtime import Runtime
from ..operations import keys
from ..operations.keys import Trace
from ..storage import identity
from ..storage.records import State
from .shell import command, print_fields, print_rows, printable, record_id, timestamp

_NEXT_RETRY = {
    "completed": "gets the stored response",
    "finished": "gets an answer built from the task's stored result",
    "running": "is told that the request is in progress",
    "partly done": "resumes after the committed steps",
    "outcome unknown": "is refused until `flask idem resolve`",
    "bound": "runs, if it is the same request; a derived key has been handed out",
    "erased": "is told that the key has been used",
    "expired": "runs as a new operation",
    "abandoned": "runs; the earlier attempt committed nothing",
    "domain key": "gets the stored result",
}
_FORGETTABLE = "completed", "finished", "partly done", "bound", "erased", "expired"

_caller = click.option("--caller", multiple=True, help="What scope returns. Repeat it for a tuple.")
_yes = click.option("--yes", is_flag=True, help="Do not ask first.")


def _names_a_key(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--id", "given_id", type=record_id, metavar="ID", help="A record id."),
        click.option("--key", help="The key as the caller sent it, without quotes."),
        _caller,
    ):
        function = option(function)
    return function


def _traces(
    runtime: Runtime, caller: tuple[str, ...], key: str | None, given_id: bytes | None
) -> list[Trace]:
    if given_id is not None and not caller and key is None:
        return list(filter(None, [keys.trace_of(runtime, given_id, None)]))
    if given_id is not None or not caller or key is None:
        raise click.UsageError("Give --caller and --key, or --id.")
    return keys.traces_of(current_app, caller, key)


@command
@_names_a_key
@click.option("--response", is_flag=True, help="Print the stored headers and body too.")
def show(runtime: Runtime, response: bool, as_json: bool, **which: Any) -> None:
    """Tell what happened to one caller's key. Exits with 1 if there is no trace of it."""
    reports = [_report(trace, response) for trace in _traces(runtime, **which)]
    if not reports:
        raise click.ClickException(
            "There is no trace of that key: it was never sent, it failed and was freed, or it has"
            " expired. A request with it would run."
        )
    # There are several for the versions of a form, or for one key in a header and in a body.
    if as_json and len(reports) > 1:
        print_rows(reports, as_json, "")
    else:
        for report in reports:
            print_fields(report, as_json)


def _report(trace: Trace, with_response: bool) -> dict[str, Any]:
    report: dict[str, Any] = {"id": trace.id.hex(), "state": trace.condition}
    report["a_retry"] = _NEXT_RETRY[trace.condition]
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
    if stored.body is None:
        return report | {"a_retry": "is told that the response could not be stored"}
    if with_response:
        report["headers"] = [f"{name}: {value}" for name, value in stored.headers]
        report["body"] = stored.body.decode(errors="backslashreplace")
    return report


@command
@_names_a_key
@_yes
def forget(runtime: Runtime, yes: bool, as_json: bool, **which: Any) -> None:
    """Delete one key's record or, given only --caller, all of that caller's completed requests."""
    inventory = runtime.store.inventory
    if which["caller"] and which["key"] is None and which["given_id"] is None:
        ids = inventory.ids_of(identity.caller_prefix(which["caller"]), State.DONE, State.FINISHED)
        subject = f"{len(ids)} completed request(s) of caller {printable(which['caller'])}"
    else:
        traces = [trace for trace in _traces(runtime, **which) if trace.written_at]
        for trace in traces:
            if (state := trace.condition) not in _FORGETTABLE:
                raise click.ClickException(
                    f"Record {trace.id.hex()} is {state!r}: a retry {_NEXT_RETRY[state]}."
                )
        ids = [id_ for trace in traces for id_ in (trace.id, identity.binding_id(trace.id))]
        subject = printable([f"{trace.route} ({trace.condition})" for trace in traces])
    if not ids:
        raise click.ClickException("Nothing is stored for that.")
    click.echo(f"Once forgotten, a retry runs again and repeats its writes: {subject}.", err=True)
    if not yes:
        click.confirm("Forget?", abort=True, err=True)
    print_fields({"forgotten": inventory.forget(ids)}, as_json)


@command
@_caller
@_yes
def erase(runtime: Runtime, caller: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Remove everything readable that is stored for a caller. Their keys stay used."""
    if not caller:
        raise click.UsageError("Give --caller.")
    if not yes:
        question = f"Erase the records of {printable(caller)}, and drop their unfinished work?"
        click.confirm(question, abort=True, err=True)
    if not (erased := keys.erase(runtime, caller)).records:
        raise click.ClickException(f"Nothing is stored for that caller. {keys.WHOLE_SCOPES_ONLY}")
    print_fields(erased._asdict(), as_json)
