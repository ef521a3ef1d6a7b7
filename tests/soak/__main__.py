"""The soak command: python -m tests.soak --help."""

import click
from tabulate import tabulate

from tests.soak import sabotage
from tests.soak.command import exit_with_verdict, run_with_progress, show, soak_command
from tests.soak.plan import MODES
from tests.soak.run import soak
from tests.soak.setups import SETUPS


@soak_command(setups=list(SETUPS), modes=MODES, lease=3)
@click.option(
    "--without",
    "sabotaged",
    type=click.Choice(sabotage.GUARANTEES),
    help="Take a guarantee away, to see the checker fail. On postgresql only.",
)
def main(conditions):
    """Send duplicates while workers and the database fail, then check the ledger.

    Exits with 1 if there is a violation.
    """
    if conditions.sabotaged and conditions.setup != "postgresql":
        raise click.UsageError("--without needs --setup postgresql.")

    report = run_with_progress(soak, conditions, steps=2 * conditions.operations)

    click.echo(f"The app servers' clocks were ahead by {report.clock_offsets} minutes.")
    show_faults(report)
    rows = sorted(report.recoveries.items())
    headers = ["After the end of", "Longest refusal or stall, s"]
    click.echo("\n" + tabulate(rows, headers=headers, floatfmt=".2f"))
    show("Runs beside a live attempt", report.overlaps)
    show("Cases settled by", report.settled_by)
    show("Answers", report.answers)
    exit_with_verdict(report.violations)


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


if __name__ == "__main__":
    main()
