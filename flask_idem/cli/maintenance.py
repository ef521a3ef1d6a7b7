"""Defines ``flask idem sweep`` and ``rekey``."""

import io
import sys

import click

from ..lifecycle.runtime import Runtime
from ..operations import encryption
from ..storage.expiry import BATCH
from .common import command, print_fields


@command
def sweep(runtime: Runtime, as_json: bool) -> None:
    """Delete expired records and lapsed reservations."""
    expiry = runtime.store.expiry
    # The count is slow and only sizes the progress bar, so skip it when there is no terminal.
    backlog = expiry.backlog() if sys.stderr.isatty() else 0
    deleted = {"reservations": 0, "records": 0}
    screen = sys.stderr if backlog > BATCH else io.StringIO()
    with click.progressbar(length=backlog, label="Sweeping", file=screen) as bar:
        for name, batches in zip(
            deleted, (expiry.sweep_reservations, expiry.sweep_records), strict=True
        ):
            for count in batches():
                deleted[name] += count
                bar.update(count)
    print_fields({f"{name}_deleted": count for name, count in deleted.items()}, as_json)


@command
def rekey(runtime: Runtime, as_json: bool) -> None:
    """Encrypt every record and waiting task with the first of IDEMPOTENCY_ENCRYPTION_KEYS."""
    if not runtime.settings.encryption_keys:
        raise click.ClickException(
            "IDEMPOTENCY_ENCRYPTION_KEYS is not set in app.config. flask_idem does not read"
            " environment variables, so copy it to app.config before init_app runs."
        )
    encrypted, unreadable = encryption.rekey(runtime.store)
    print_fields({"records_encrypted": encrypted, "records_unreadable": unreadable}, as_json)
    if unreadable:
        raise click.ClickException("Some records need a key that is not set. Add it and run again.")
