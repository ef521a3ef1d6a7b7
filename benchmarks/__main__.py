"""The benchmark command."""

import multiprocessing

import click

from benchmarks.machine import print_machine
from benchmarks.sections import run_section

SECTIONS = (
    "peers",
    "throughput",
    "faults",
    "statements",
    "databases",
    "features",
    "bodies",
    "sealing",
    "hot-row",
    "unguarded",
    "table-size",
    "sweep",
    "task-start",
    "task-drain",
    "task-backlog",
)


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option("--quick", is_flag=True, help="A smoke run, too short and too small to quote.")
def main(sections, quick):
    """Measure flask_idem on throw-away servers, and print Markdown. The default is all sections.

    The exit status is 1 if a section breaks or gets a wrong answer.
    """
    print("# Benchmarks (a smoke run: do not quote)\n" if quick else "# Benchmarks\n")
    print_machine()
    broken = [name for name in sections or SECTIONS if not run_apart(name, quick)]
    if broken:
        raise click.ClickException(f"These sections broke: {', '.join(broken)}")


def run_apart(name, quick):
    """Run a section in a new process, where no earlier one has left threads, pools or garbage."""
    process = multiprocessing.get_context("spawn").Process(target=run_section, args=(name, quick))
    process.start()
    process.join()
    return process.exitcode == 0


if __name__ == "__main__":
    main()
