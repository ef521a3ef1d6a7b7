"""The shop's soak command: python -m tests.soak.orders --help."""

import sys
from collections import Counter
from pathlib import Path

import click

from tests.soak.__main__ import POSITIVE, VIOLATIONS_SHOWN, show
from tests.soak.orders.run import soak
from tests.soak.orders.sabotage import SABOTAGES
from tests.soak.plan import DEFAULT, MODES
from tests.soak.setups import SETUPS


@click.command(context_settings={"show_default": True})
@click.option(
    "--setup", type=click.Choice(["postgresql", "mariadb", "sqlite"]), default="postgresql"
)
@click.option("--mode", type=click.Choice(MODES), default=DEFAULT, help="Real or held commits.")
@click.option("--operations", type=POSITIVE, default=5000)
@click.option("--seed", type=int, default=1, help="Decides the operations and their faults.")
@click.option("--fault-every", type=POSITIVE, default=50, help="Operations to each fault.")
@click.option("--clients", type=POSITIVE, default=16, help="Operations under way at once.")
@click.option(
    "--enqueue",
    "sabotaged",
    type=click.Choice(list(SABOTAGES)),
    help="Commit the outbox row before or after its order, to see the checker fail. Not on sqlite.",
)
@click.option(
    "--logs",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Keep the logs of the app servers and the task workers in this directory.",
)
def main(setup, operations, seed, **options):
    """Place orders and ask for payouts while workers and the database fail, then check the ledger.

    Exits with 1 if there is a violation.
    """
    if not SETUPS[setup].installed():
        raise click.UsageError(f"The programs for {setup} are not installed: see docs/soak.md.")
    if options["sabotaged"] and setup == "sqlite":
        raise click.UsageError("--enqueue needs a second writer, which sqlite does not allow.")

    with click.progressbar(length=operations, file=sys.stderr) as bar:
        report = soak(setup, operations, seed, progress=lambda: bar.update(1), **options)

    click.echo(
        f"{setup}, {options['mode']} mode, seed {seed}: {operations:,} operations"
        f" in {report.seconds:.0f} s. Payouts settled with no client waiting: {report.resumed:,}"
    )
    by_moment, by_victim = Counter(), Counter()
    for (kind, moment, victim), count in report.faults.items():
        by_moment[moment] += count
        by_victim[f"{kind}: {victim}" if victim else kind] += count
    show("Faults", by_victim)
    show("Their moments", by_moment)
    show("Answers", report.answers)
    show("Ledger entries", report.entries)
    show("Cases", report.cases)
    show("Violations", Counter(violation.kind for violation in report.violations))
    for kind, detail in report.violations[:VIOLATIONS_SHOWN]:
        click.echo(f"{kind}: {detail}")
    sys.exit(1 if report.violations else 0)


if __name__ == "__main__":
    main()
