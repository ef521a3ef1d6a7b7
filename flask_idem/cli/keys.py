"""``flask idem show`` and ``forget``."""

from collections.abc import Callable
from typing import Any

import click
from flask import current_app
from sqlalchemy import Row

from ..errors import UsageError
from ..lifecycle.runtime import Runtime, runtime_of
from ..policies import BUILT_IN
from ..routing.admission import KEY_PREFIX_BYTES
from ..routing.routes import routes_of, write_routes
from ..storage import identity
from ..storage.inventory import as_record
from ..storage.records import Case, State
from .shell import command, print_fields, print_rows, printable, record_id, timestamp

_NEXT_RETRY = {
    "completed": "gets the stored response",
    "running": "is told that the request is in progress",
    "partly done": "resumes after the committed steps",
    "outcome unknown": "is refused until `flask idem resolve`",
    "bound": "runs, if it is the same request; a derived key has been handed out",
    "expired": "runs as a new operation",
    "abandoned": "runs; the earlier attempt committed nothing",
    "domain key": "gets the stored result",
}
_UNFINISHED = {State.STEPS: "partly done", State.BOUND: "bound", State.UNKNOWN: "outcome unknown"}


def _names_a_key(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--id", "given_id", type=record_id, metavar="ID", help="A record id."),
        click.option("--key", help="The key as the caller sent it, without quotes."),
        click.option("--caller", multiple=True, help="What scope returns. Repeat it for a tuple."),
    ):
        function = option(function)
    return function


def _ids(
    caller: tuple[str, ...], key: str | None, given_id: bytes | None
) -> dict[bytes, bytes | None]:
    """The ids that a key can have, one for each place that the app reads keys in, with secrets."""
    if given_id is not None and not caller and key is None:
        return {given_id: None}
    if given_id is not None or not caller or key is None:
        raise click.UsageError("Give --caller and --key, or --id.")
    policies = [*BUILT_IN.values()]
    for rule, method in write_routes(current_app):
        if route := routes_of(current_app).find(current_app, rule.endpoint, method):
            policies.append(route.terms.policy)
    sources = sorted({policy.key.source for policy in policies})
    ids: dict[bytes, bytes | None] = {}
    for source in sources:
        plain = identity.request_id(caller, source, key)
        # Each version of a form has an id of its own. Of an id and its binding's, one is enough.
        versions = runtime_of(current_app).store.inventory.ids_from(plain[:KEY_PREFIX_BYTES])
        for id_ in (plain, *sorted(versions)):
            if identity.binding_id(id_) not in ids:
                ids[id_] = identity.request_secret(caller, source, key)
    return ids


@command
@_names_a_key
@click.option("--response", is_flag=True, help="Print the stored headers and body too.")
def show(runtime: Runtime, response: bool, as_json: bool, **which: Any) -> None:
    """Tell what happened to one caller's key. Exits with 1 if there is no trace of it."""
    found = (_report(runtime, id_, secret, response) for id_, secret in _ids(**which).items())
    reports = list(filter(None, found))
    if not reports:
        raise click.ClickException(
            "There is no trace of that key: it was never sent, it failed and was freed, or it has"
            " expired. A request with it would run."
        )
    # There are several only if the caller has used one key both in a header and in a body.
    if as_json and len(reports) > 1:
        print_rows(reports, as_json, "")
    else:
        for report in reports:
            print_fields(report, as_json)


def _report(
    runtime: Runtime, id_: bytes, secret: bytes | None, with_response: bool
) -> dict[str, Any] | None:
    entry = runtime.store.inventory.entry(id_) or runtime.store.inventory.entry(
        identity.binding_id(id_)
    )
    if entry is None:
        lease = runtime.store.inventory.reservation(id_)
        if lease is None:
            return None
        state = "running" if lease.live else "abandoned"
        details = {"lease_ends": timestamp(lease.expires_at)}
    else:
        state = _state(entry)
        details = {
            "route": entry.route,
            "status": entry.status,
            "written": timestamp(entry.written_at),
            "expires": timestamp(entry.expires_at),
        } | _content(runtime, entry, secret, with_response)
    return {"id": id_.hex(), "state": state, "a_retry": _NEXT_RETRY[state]} | details


def _state(entry: Row[Any]) -> str:
    if entry.expired:
        return "expired"
    if entry.state in (State.DONE, State.DOMAIN):
        return "completed" if entry.state == State.DONE else "domain key"
    if entry.running:
        return "running"
    return _UNFINISHED[entry.state]


def _content(
    runtime: Runtime, entry: Row[Any], secret: bytes | None, with_response: bool
) -> dict[str, Any]:
    payloads = runtime.store.payloads
    try:
        if entry.state == State.UNKNOWN:
            return {"commits": payloads.unpack(entry.id, entry.payload, Case).commits}
        if entry.state == State.STEPS:
            return {"steps": list(payloads.unpack(entry.id, entry.payload, dict[str, str]))}
        if entry.state != State.DONE:
            return {}
        stored = payloads.response(as_record(entry), secret)
    except UsageError as error:
        return {"a_retry": "gets a 500", "error": str(error)}
    if stored is None:
        return {"body": "(sealed: give --caller and --key to open it)"} if with_response else {}
    if stored.body is None:
        return {"a_retry": "is told that the response could not be stored"}
    if not with_response:
        return {}
    return {
        "headers": [f"{name}: {value}" for name, value in stored.headers],
        "body": stored.body.decode(errors="backslashreplace"),
    }


@command
@_names_a_key
@click.option("--yes", is_flag=True, help="Do not ask first.")
def forget(runtime: Runtime, yes: bool, as_json: bool, **which: Any) -> None:
    """Delete one key's record or, given only --caller, all of that caller's stored responses."""
    if which["caller"] and which["key"] is None and which["given_id"] is None:
        ids = runtime.store.inventory.outcomes_of(identity.caller_prefix(which["caller"]))
        subject = f"{len(ids)} completed request(s) of caller {printable(which['caller'])}"
    else:
        ids = [id_ for key_id in _ids(**which) for id_ in (key_id, identity.binding_id(key_id))]
        entries = list(filter(None, map(runtime.store.inventory.entry, ids)))
        for entry in entries:
            if (state := _state(entry)) not in ("completed", "partly done", "bound", "expired"):
                raise click.ClickException(
                    f"Record {entry.id.hex()} is {state!r}: a retry {_NEXT_RETRY[state]}."
                )
        ids = [entry.id for entry in entries]
        subject = printable([f"{entry.route} ({_state(entry)})" for entry in entries])
    if not ids:
        raise click.ClickException("Nothing is stored for that.")
    click.echo(f"Once forgotten, a retry runs again and repeats its writes: {subject}.", err=True)
    if not yes:
        click.confirm("Forget?", abort=True, err=True)
    print_fields({"forgotten": runtime.store.inventory.forget(ids)}, as_json)
