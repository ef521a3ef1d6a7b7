"""The shop's soak command: python -m tests.soak.orders --help."""

from collections import Counter

import click

from tests.soak.command import exit_with_verdict, run_with_progress, show, soak_command
from tests.soak.orders.run import soak
from tests.soak.orders.sabotage import SABOTAGES
from tests.soak.plan import ATOMIC, DEFAULT


@soak_command(setups=["postgresql", "mariadb", "mysql", "sqlite"], modes=[DEFAULT, ATOMIC], lease=2)
@click.option(
    "--sabotage",
    "sabotaged",
    type=click.Choice(SABOTAGES),
    help="Take a guarantee away, to see the checker fail. Not on sqlite.",
)
def main(conditions):
    """Place orders and ask for payouts while workers and the database fail, then check the ledger.

    Exits with 1 if there is a violation.
    """
    if conditions.sabotaged and conditions.setup == "sqlite":
        raise click.UsageError("--sabotage may need a second writer, which sqlite does not allow.")

    report = run_with_progress(soak, conditions, steps=conditions.operations)

    click.echo(f"Payouts that a view began and a worker settled: {report.resumed:,}")
    by_moment, by_victim = Counter(), Counter()
    for (kind, moment, victim), count in report.faults.items():
        by_moment[moment] += count
        by_victim[f"{kind}: {victim}" if victim else kind] += count
    show("Faults", by_victim)
    show("Their moments", by_moment)
    show("Answers", report.answers)
    show("Ledger entries", report.entries)
    show("Cases", report.cases)
    exit_with_verdict(report.violations)


if __name__ == "__main__":
    main()
