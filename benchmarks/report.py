"""Markdown, ready for the docs."""

from tabulate import tabulate


def print_table(rows):
    """Print rows that map a column's heading to its cell. A cell may be left out."""
    print(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True), end="\n\n")


def ms(seconds):
    return f"{seconds * 1000:,.3f} ms"


def rate_cells(rate, baseline):
    return {"Requests a second": f"{rate:,.0f}", "Of unprotected": f"{rate / baseline:.0%}"}


def against_baseline(times, baseline):
    """The cells that compare a guard's times with those of the unprotected request."""
    if times.replay is None:
        return {"First request": ms(times.first)}
    return {
        "First request": f"{ms(times.first)} ({times.first / baseline.first:.2f}x)",
        "Added": ms(times.first - baseline.first),
        "Added for the worker": ms(times.worker - baseline.worker),
        "Replay": f"{ms(times.replay)} ({times.replay / baseline.first:.2f}x)",
    }
