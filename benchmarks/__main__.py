"""The benchmark command."""

import os
import sys
import traceback

import click

from benchmarks.apart import run_apart
from benchmarks.machine import print_machine
from benchmarks.sections import run_section

SECTIONS = (
    "peers",
    "throughput",
    "threads",
    "faults",
    "statements",
    "wal",
    "databases",
    "features",
    "refusals",
    "bodies",
    "sealing",
    "hot-row",
    "unguarded",
    "table-size",
    "cases",
    "sweep",
    "task-start",
    "task-drain",
    "task-backlog",
    "tenants",
)


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option("--quick", is_flag=True, help="A smoke run, too short and too small to quote.")
def main(sections, quick):
    """Measure flask_idem on throw-away servers, and print Markdown. The default is all sections.

    The exit status is 1 if a section breaks or gets a wrong answer.
    """
    os.environ["DBOS__CLOUD"] = "false"  # or DBOS would take its addresses from the environment
    sys.stdout.reconfigure(line_buffering=True)
    print("# Benchmarks (a smoke run: do not quote)\n" if quick else "# Benchmarks\n")
    print_machine()
    broken = [name for name in sections or SECTIONS if not succeeds(name, quick)]
    if broken:
        raise click.ClickException(f"These sections broke: {', '.join(broken)}")


def succeeds(name, quick):
    try:
        run_apart(run_section, name, quick)
    except Exception:
        traceback.print_exc()
        return False
    return True


if __name__ == "__main__":
    main()
