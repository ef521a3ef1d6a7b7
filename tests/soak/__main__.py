"""The soak command: python -m tests.soak --help."""

import sys
from collections import Counter
from pathlib import Path

import click
from tabulate import tabulate

from tests.soak import sabotage
from tests.soak.plan import DEFAULT, MODES
from tests.soak.run import soak
from tests.soak.setups import SETUPS

VIOLATIONS_SHOWN = 20
POSITIVE = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.option("--setup", type=click.Choice(list(SETUPS)), default="postgresql")
@click.option("--mode", type=click.Choice(MODES), default=DEFAULT, help="Real or held commits.")
@click.option("--operations", type=POSITIVE, default=10_000)
@click.option("--seed", type=int, default=1, help="Decides the operations and their faults.")
@click.option("--fault-every", type=POSITIVE, default=50, help="Operations to each fault.")
@click.option("--clients", type=POSITIVE, default=32, help="Operations under way at once.")
@click.option(
    "--without",
    "sabotaged",
    type=click.Choice([sabotage.SHARED_TRANSACTION, sabotage.FENCE]),
    help="Take a guarantee away, to see the checker fail. On postgresql only.",
)
@click.option(
    "--logs",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Keep the app servers' logs in this directory.",
)
def main(setup, operations, seed, **options):
    """Send duplicates while workers and the database fail, then check the ledger.

    Exits with 1 if there is a violation.
    """
    if not SETUPS[setup].installed():
        raise click.UsageError(f"The programs for {setup} are not installed: see docs/soak.md.")
    if options["sabotaged"] and setup != "postgresql":
        raise click.UsageError("--without needs --setup postgresql.")

    with click.progressbar(length=2 * operations, file=sys.stderr) as bar:
        report = soak(setup, operations, seed, progress=lambda: bar.update(1), **options)

    click.echo(
        f"{setup}, {options['mode']} mode, seed {seed}: {operations:,} operations and"
        f" {report.entries:,} ledger entries in {report.seconds:.0f} s"
    )
    click.echo(f"The app servers' clocks were ahead by {report.clock_offsets} minutes.")
    show_faults(report)
    show("Answers", report.answers)
    show("Violations", Counter(violation.kind for violation in report.violations))
    for kind, detail in report.violations[:VIOLATIONS_SHOWN]:
        click.echo(f"{kind}: {detail}")
    sys.exit(1 if report.violations else 0)


def show_faults(report):
    rows = []
    for fault in sorted(report.faults + report.cases + report.acknowledged_cases):
        count, cases = report.faults[fault], report.cases[fault]
        each = cases / count if count else None
        rows.append([*fault, count, cases, each, report.acknowledged_cases[fault]])
    headers = ["Fault", "", "Times", "Cases", "Per fault", "Acknowledged cases"]
    click.echo("\n" + tabulate(rows, headers=headers, intfmt=",", floatfmt=".2f"))
    click.echo(f"Cases that a client saw and a late finisher closed: {report.closed_cases:,}")
    click.echo(f"Operations that were answered afresh: {report.answered_afresh:,}")


def show(title, counts):
    rows = [*sorted(counts.items()), ("total", counts.total())]
    click.echo("\n" + tabulate(rows, headers=[title, ""], intfmt=","))


if __name__ == "__main__":
    main()
