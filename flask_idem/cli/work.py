"""Defines ``flask idem work``."""

import signal
import threading
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from time import monotonic

import click
from flask import current_app

from ..database.failures import Unavailable
from ..jobs.worker import Ending, Worker
from ..lifecycle.runtime import Runtime
from ..tasks.outbox import outbox_of
from .common import command, print_fields

#: How often the worker logs waiting tasks whose names this app does not know.
_REPORT_SECONDS = 60
#: The shortest pause between polls while the database is unavailable.
_OUTAGE_SECONDS = 1


@command
@click.option("--once", is_flag=True, help="Run what is due, and exit.")
@click.option("--threads", type=click.IntRange(1, 256), default=1, show_default=True)
@click.option("--only", multiple=True, metavar="NAME", help="Run only this task. Repeat for more.")
@click.option("--except", "left_out", multiple=True, metavar="NAME", help="Leave this task out.")
@click.option(
    "--interval",
    type=click.FloatRange(0.001, 3600),
    default=0.025,
    show_default=True,
    help="Seconds between two looks at an empty queue.",
)
def work(
    runtime: Runtime,
    once: bool,
    threads: int,
    only: tuple[str, ...],
    left_out: tuple[str, ...],
    interval: float,
    as_json: bool,
) -> None:
    """Run tasks. SIGTERM or Ctrl-C lets those that have started finish, and leaves the rest."""
    outbox = outbox_of(current_app)
    known = outbox.tasks.names
    worker = outbox.worker(
        threads, _task_names_to_run(known, only, left_out) if only or left_out else None
    )
    with suppress(Unavailable):  # A worker that starts in an outage waits for it to end.
        worker.report_unknown_names(known)
    runtime.start()

    def serve() -> Counter[Ending]:
        return worker.drain_all() if once else _serve(worker, interval, known)

    stop_signals = (signal.SIGTERM, signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    previous_handlers = (
        [signal.signal(s, lambda *_: worker.stop()) for s in stop_signals] if is_main else []
    )
    try:
        with ThreadPoolExecutor(threads) as pool:
            others = [Context().run(pool.submit, serve) for _ in range(threads - 1)]
            endings = sum((other.result() for other in others), serve())
    finally:
        for number, handler in zip(stop_signals, previous_handlers, strict=False):
            signal.signal(number, handler)
    finished = endings[Ending.DONE] + endings[Ending.DISMISSED]
    print_fields({"finished": finished, "failed": endings[Ending.FAILED]}, as_json)


def _task_names_to_run(
    known: Collection[str], only: Collection[str], left_out: Collection[str]
) -> list[str]:
    if unknown := sorted({*only, *left_out} - {*known}):
        raise click.UsageError(
            f"This app has no task named {unknown[0]!r}. Its tasks are {sorted(known)}."
        )
    if not (names := sorted({*(only or known)} - {*left_out})):
        raise click.UsageError("--only and --except leave no task to run.")
    return names


def _serve(worker: Worker, interval: float, known: Collection[str]) -> Counter[Ending]:
    """Poll for tasks and run them until the worker is stopped. Return a count of their endings."""
    endings: Counter[Ending] = Counter()
    reported = monotonic()
    while not worker.is_stopping:
        pause = interval
        try:
            endings += worker.drain()
            if monotonic() > reported + _REPORT_SECONDS:
                reported = monotonic()
                worker.report_unknown_names(known)
        except Exception as error:
            worker.report_outage(error)
            pause = max(interval, _OUTAGE_SECONDS)
        worker.pause(pause)
    return endings
