"""A new process, where no earlier measurement has left threads, pools, garbage or settings."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor


def run_apart(function, *arguments):
    """Return what the function returns there, or raise what it raises."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_print_at_once) as pool:
        return pool.submit(function, *arguments).result()


def _print_at_once():
    sys.stdout.reconfigure(line_buffering=True)
