"""What the two soaks' commands share."""

import sys
from collections import Counter
from pathlib import Path

import click
from tabulate import tabulate

from tests.soak.plan import DEFAULT
from tests.soak.setups import SETUPS

VIOLATIONS_SHOWN = 20
POSITIVE = click.IntRange(min=1)


def soak_command(*, setups, modes):
    """Make a command whose options, its own included, are the fields of `Conditions`."""
    directory = click.Path(exists=True, file_okay=False, path_type=Path)
    shared = [
        click.Option(
            ["--setup"], type=click.Choice(setups), default="postgresql", callback=_installed
        ),
        click.Option(["--mode"], type=click.Choice(modes), default=DEFAULT),
        click.Option(["--operations"], type=POSITIVE, default=1000),
        click.Option(["--seed"], default=1, help="Decides the operations and their faults."),
        click.Option(["--fault-every"], type=POSITIVE, default=20, help="Operations to a fault."),
        click.Option(["--clients"], type=POSITIVE, default=16, help="Operations under way."),
        click.Option(["--logs"], type=directory, help="Keep the servers' logs here."),
    ]
    return click.command(params=shared, context_settings={"show_default": True})


def _installed(context, option, setup):
    if not SETUPS[setup].installed():
        raise click.BadParameter(f"The programs for {setup} are not installed: see docs/soak.md.")
    return setup


def run_with_progress(soak, conditions, steps):
    with click.progressbar(length=steps, file=sys.stderr) as bar:
        report = soak(conditions, progress=lambda: bar.update(1))
    click.echo(
        f"{conditions.setup}, {conditions.mode} mode, seed {conditions.seed}:"
        f" {conditions.operations:,} operations in {report.seconds:.0f} s"
    )
    return report


def show(title, counts):
    rows = [*sorted(counts.items()), ("total", counts.total())]
    click.echo("\n" + tabulate(rows, headers=[title, ""], intfmt=","))


def exit_with_verdict(violations):
    show("Violations", Counter(violation.kind for violation in violations))
    for kind, detail in violations[:VIOLATIONS_SHOWN]:
        click.echo(f"{kind}: {detail}")
    sys.exit(1 if violations else 0)
