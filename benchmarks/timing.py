"""Interleaved sampling, so that whatever else the machine does falls on all cases alike.

Cases that share a process, including the unprotected one, all pass through our listeners.
"""

import random
import time
from statistics import median
from typing import NamedTuple

from benchmarks.client import Client, Seconds
from benchmarks.guards import views_by_case
from benchmarks.ledger import create_app

BLOCK = 10


class Times(NamedTuple):
    """Median seconds. An unprotected view has no replay."""

    first: float
    replay: float | None

    @property
    def worker(self):
        """How long a first request keeps its worker, which may be past its last byte."""
        return self.first.worker


def interleave(cases, seconds, block=BLOCK):
    """Call each case `block` times, in a newly shuffled order each round, for about `seconds`.

    A case returns one sample. The result maps each case's name to the median of its samples.
    """
    _round(cases, block)  # opens connections, and compiles and prepares statements
    deadline = time.monotonic() + seconds
    samples = _round(cases, block)
    while time.monotonic() < deadline:
        samples += _round(cases, block)
    return _medians(cases, samples)


def in_rounds(cases, rounds):
    """As `interleave`, for cases that take seconds each and do their own warming up."""
    return _medians(cases, [sample for _ in range(rounds) for sample in _round(cases, 1)])


def _round(cases, block):
    shuffled = random.sample(list(cases), len(cases))
    return [(name, cases[name]()) for name in shuffled for _ in range(block)]


def _medians(cases, samples):
    print(f"Samples behind each median: {len(samples) // len(cases):,}.\n")
    return {case: _median([value for name, value in samples if name == case]) for case in cases}


def _median(values):
    if isinstance(values[0], tuple):
        return tuple(map(median, zip(*values, strict=True)))
    if not isinstance(values[0], Seconds):
        return median(values)
    middle = Seconds(median(values))
    middle.worker = median(value.worker for value in values)
    return middle


def time_clients(clients, seconds, block=BLOCK):
    """Map each client's name to its `Times`, having checked its rows in the ledger."""
    firsts = {(name, "first"): client.first for name, client in clients.items()}
    replays = {
        (name, "replay"): client.replay for name, client in clients.items() if client.can_replay
    }
    medians = interleave(firsts | replays, seconds, block)
    for client in clients.values():
        client.finish()
    return {name: Times(medians[name, "first"], medians.get((name, "replay"))) for name in clients}


def time_shapes(url, guards, seconds):
    """Map (shape, guard's name) to `Times`, for both shapes of view behind each guard."""
    apps = {name: create_app(url, guard) for name, guard in guards.items()}
    clients = {case: Client(apps[case[1]], view) for case, view in views_by_case(apps).items()}
    return time_clients(clients, seconds)
