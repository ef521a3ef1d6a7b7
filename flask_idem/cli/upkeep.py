"""``flask idem sweep`` and ``rekey``."""

import sys

import click

from ..runtime import Runtime
from ..storage.expiry import BATCH
from .shell import command, print_fields


@command
def sweep(runtime: Runtime, as_json: bool) -> None:
    """Delete expired records and lapsed reservations."""
    expiry = runtime.expiry
    # Counting first is worth its cost only if someone is watching.
    backlog = expiry.backlog() if sys.stderr.isatty() else 0
    deleted = {"reservations": 0, "records": 0}
    with click.progressbar(
        length=backlog, label="Sweeping", file=sys.stderr, hidden=backlog <= BATCH
    ) as bar:
        for name, batches in zip(
            deleted, (expiry.sweep_reservations, expiry.sweep_records), strict=True
        ):
            for count in batches():
                deleted[name] += count
                bar.update(count)
    print_fields({f"{name}_deleted": count for name, count in deleted.items()}, as_json)


@command
def rekey(runtime: Runtime, as_json: bool) -> None:
    """Encrypt every record with the first of IDEMPOTENCY_ENCRYPTION_KEYS."""
    if not runtime.settings.encryption_keys:
        raise click.ClickException("IDEMPOTENCY_ENCRYPTION_KEYS is not set.")
    payloads, rewritten = runtime.payloads, 0
    for page in runtime.inventory.pages():
        for row in page:
            payload = payloads.pack(row.id, payloads.unpack(row.id, row.payload, object))
            rewritten += runtime.inventory.rewrite_payload(row, payload)
    print_fields({"records_encrypted": rewritten}, as_json)
