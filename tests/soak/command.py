"""What the two soaks' commands share."""

import sys
from collections import Counter
from functools import wraps
from pathlib import Path

import click
from tabulate import tabulate

from tests.soak.plan import DEFAULT, FAULT_DECK, NETWORK_DECK
from tests.soak.setups import SETUPS
from tests.soak.stage import Conditions

VIOLATIONS_SHOWN = 20
POSITIVE = click.IntRange(min=1)


def soak_command(*, setups, modes, lease):
    """Make a command of a function that takes `Conditions`. Each option sets one of its fields."""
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
        click.Option(["--network"], is_flag=True, help="Add black holes and partitions."),
        click.Option(
            ["--driver"], help="Such as psycopg2 or mysqldb, in place of psycopg or pymysql."
        ),
        click.Option(["--gevent"], is_flag=True, help="Use gevent workers in place of threads."),
        click.Option(["--lease"], type=POSITIVE, default=lease, help="In seconds."),
    ]

    def decorate(main):
        @click.command(params=shared, context_settings={"show_default": True})
        @wraps(main)
        def command(**options):
            main(_conditions(**options))

        return command

    return decorate


def _conditions(network, **options):
    conditions = Conditions(deck=NETWORK_DECK if network else FAULT_DECK, **options)
    setup = SETUPS[conditions.setup]
    if network and not setup.has_one_address:
        raise click.UsageError(f"--network needs one address, which {conditions.setup} lacks.")
    if conditions.driver not in (None, *setup.drivers):
        raise click.UsageError(f"{conditions.setup} takes --driver {' or '.join(setup.drivers)}.")
    return conditions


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
