"""Defines ``flask idem history`` and ``prune-history``."""

from datetime import datetime
from itertools import islice

import click

from ..lifecycle.runtime import Runtime
from ..operations.history import entries, prune
from .common import (
    caller_option,
    command,
    iso_time,
    limit_option,
    print_fields,
    print_rows,
    record_id,
    timestamp,
    yes_option,
)


@command
@click.option("--id", "given_id", type=record_id, metavar="ID", help="A record id.")
@caller_option
@limit_option
def history(
    runtime: Runtime,
    given_id: bytes | None,
    caller: tuple[str, ...],
    limit: int | None,
    as_json: bool,
) -> None:
    """List who has resolved, forgotten and erased what, and why, newest first."""
    found = entries(runtime, given_id.hex() if given_id else None, caller or None, None)
    names = "action", "status", "by", "reason", "route", "id", "caller_hash"
    rows = (
        {"time": timestamp(entry.time)} | {name: getattr(entry, name) for name in names}
        for entry in islice(found, limit)
    )
    print_rows(rows, as_json, "The history has no such entry.")


@command
@click.option("--before", type=iso_time, metavar="TIME", required=True, help="ISO 8601.")
@yes_option
def prune_history(runtime: Runtime, before: datetime, yes: bool, as_json: bool) -> None:
    """Delete the history's entries from before a time."""
    if not yes:
        click.confirm(f"Delete the history from before {before} for good?", abort=True, err=True)
    print_fields({"entries_deleted": prune(runtime, before)}, as_json)
