"""``flask idem routes`` and ``stats``."""

from datetime import timedelta
from typing import Any

import click
from flask import current_app

from ..errors import UsageError
from ..options import Route
from ..routes import write_routes
from ..runtime import Runtime
from .shell import command, print_fields, print_rows


@command
@click.option(
    "--strict", is_flag=True, help="Exit with 1 if a write route is unprotected and not exempt."
)
def routes(runtime: Runtime, strict: bool, as_json: bool) -> None:
    """List each write route and what protects it."""
    rows, faults = [], []
    for rule, method in sorted(write_routes(current_app), key=lambda pair: (pair[0].rule, pair[1])):
        try:
            route = runtime.routes.find(current_app, rule.endpoint, method)
            guard = _describe(route)
            if route is None and runtime.routes.is_exempt(current_app, rule.endpoint, method):
                guard["guard"] = "exempt"
        except UsageError as error:
            guard = _describe(None) | {"guard": "misconfigured"}
            faults.append(str(error))
        rows.append({"method": method, "rule": rule.rule, "endpoint": rule.endpoint} | guard)
    print_rows(rows, as_json, "The app has no write routes.")
    if strict and any(row["guard"] == "unprotected" for row in rows):
        faults.append("Some write routes are unprotected.")
    if faults:
        raise click.ClickException("\n".join(faults))


def _describe(route: Route | None) -> dict[str, Any]:
    if route is None:
        return {"guard": "unprotected", "policy": None, "key": None, "retention": None}
    key = "required" if route.required else "optional" if route.reads_key else "ignored"
    retention = (
        str(timedelta(milliseconds=route.retention_ms)) if route.retention_ms else "for ever"
    )
    entrance = "decorator" if route.decorations else "hooks"
    protects = route.reads_key and route.stores
    return {
        "guard": entrance if protects else "unprotected",
        "policy": route.policy.name,
        "key": key,
        "retention": retention.removesuffix(", 0:00:00") if protects else None,
    }


@command
def stats(runtime: Runtime, as_json: bool) -> None:
    """Count records and reservations. This reads both tables in full."""
    print_fields(runtime.inventory.counts(), as_json)
