"""Defines ``flask idem routes`` and ``stats``."""

from datetime import timedelta
from typing import Any

import click
from flask import current_app

from ..config.terms import Mode
from ..lifecycle.runtime import Runtime
from ..operations.stats import stats as count_everything
from ..routing.routes import Route, routes_of, write_routes
from ..tasks.outbox import outbox_of
from .common import command, print_fields, print_rows

_ADVICE = {
    "cases": "case(s) need a person: see `flask idem cases`.",
    "unknown_tasks": "task(s) wait for code that this app lacks: see `flask idem tasks`.",
    "overdue_tasks": "task(s) may be stuck: see `flask idem tasks --state running`.",
    "retrying_tasks": "task(s) have failed and will be tried again: see `flask idem tasks`.",
}
_TITLES = {"expired": "records to sweep", "lapsed_reservations": "reservations to sweep"}


@command
@click.option(
    "--strict", is_flag=True, help="Exit with 1 if a write route is unprotected and not exempt."
)
def routes(runtime: Runtime, strict: bool, as_json: bool) -> None:
    """List each write route and what protects it."""
    rows, faults, known = [], [], routes_of(current_app)
    for rule, method in sorted(write_routes(current_app), key=lambda pair: (pair[0].rule, pair[1])):
        route = known.check(current_app, rule.endpoint, method)
        guard = _describe(route)
        if route is None and known.is_exempt(current_app, rule.endpoint, method):
            guard["guard"] = "exempt"
        elif route and route.fault:
            guard["guard"] = "misconfigured"
            faults.append(route.fault)
        if guard["guard"] == "hooks" and not as_json:
            guard["guard"] = "protect()"
        rows.append({"method": method, "rule": rule.rule, "endpoint": rule.endpoint} | guard)
    print_rows(rows, as_json, "The app has no write routes.")
    if strict and any(row["guard"] == "unprotected" for row in rows):
        faults.append("Some write routes are unprotected.")
    if faults:
        raise click.ClickException("\n".join(dict.fromkeys(faults)))


def _describe(route: Route | None) -> dict[str, Any]:
    """Return the columns that say how a route is guarded."""
    if route is None:
        return {"guard": "unprotected"} | dict.fromkeys(("policy", "key", "mode", "retention"))
    terms = route.terms
    retention = (
        str(timedelta(milliseconds=terms.retention_ms)) if terms.retention_ms else "for ever"
    )
    guard = "decorator" if route.decorations else "hooks"
    return {
        "guard": guard if terms.stores else "unprotected",
        "policy": terms.policy.name,
        "key": "required" if terms.required else "optional" if terms.reads_key else "ignored",
        "mode": _mode(route) if terms.stores else None,
        "retention": retention.removesuffix(", 0:00:00") if terms.stores else None,
    }


def _mode(route: Route) -> str:
    """Spell a route's mode as the options that select it."""
    terms = route.terms
    options = [] if terms.mode is Mode.DEFAULT else [f"atomic={terms.mode.value}"]
    flags = ["commit"] if route.decorations else ["commit", "skip_decorators", "repeat_decorators"]
    options += [f"{flag}=True" for flag in flags if terms.options.get(flag)]
    return ", ".join(options) or "default"


@command
def stats(runtime: Runtime, as_json: bool) -> None:
    """Count records, reservations and tasks. This reads the tables in full."""
    counts = count_everything(runtime, outbox_of(current_app).tasks.names)
    if as_json:
        print_fields(counts, as_json)
        return
    to_do = [f"{counts[name]} {advice}" for name, advice in _ADVICE.items() if counts[name]]
    lines = {_TITLES.get(name, name): count for name, count in counts.items()}
    print_fields(lines, as_json)
    click.echo("\n" + ("\n".join(to_do) or "Nothing needs a person."))
