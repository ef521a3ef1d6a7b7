"""One soak from start to finish."""

import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from tests.soak.app import create_tables
from tests.soak.checker import check
from tests.soak.clients import Clients, clock_offset
from tests.soak.faults import LEASE_SECONDS, Injector
from tests.soak.ledger import read_ledger
from tests.soak.plan import DATABASE, FAULT_DECK, make_plan
from tests.soak.setups import APP_SERVERS, SETUPS, THREADS, WORKERS
from tests.support.servers import Gunicorn


@dataclass(frozen=True)
class Report:
    answers: Counter
    faults: Counter
    entries: int
    clock_offsets: list
    violations: list
    seconds: float


def soak(
    setup_name,
    operations,
    seed,
    *,
    fault_every=50,
    deck=FAULT_DECK,
    clients=32,
    sabotaged=None,
    logs=None,
    progress=lambda: None,
):
    """Perform every operation under faults, ask for each answer again in peace, then check."""
    started = time.monotonic()
    with SETUPS[setup_name]() as setup, ExitStack() as stack:
        deck = [kind for kind in deck if setup.can_crash or kind != DATABASE]
        plan = make_plan(operations, seed, fault_every, deck)
        setup.start()
        create_tables(setup.url, sabotaged)

        paused = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flask-idem-paused-")))
        servers = []
        for number in range(APP_SERVERS):
            servers.append(stack.enter_context(_app_server(setup, number, paused, sabotaged)))
            if logs:
                stack.callback(shutil.copy, servers[-1].log_file, logs / f"server-{number}.log")
        clock_offsets = [clock_offset(server) for server in servers]
        injector = stack.enter_context(closing(Injector(setup, servers, paused)))
        callers = Clients(servers, injector)

        _for_each(plan, callers.perform, clients, progress)
        injector.wait_for_repairs()
        _for_each(plan, callers.ask_again, clients, progress)
        callers.hear_late_answers()
        ledgers = [read_ledger(url) for url in setup.ledger_urls()]

    return Report(
        answers=Counter(_describe(answer) for operation in plan for answer in operation.answers),
        faults=Counter(injector.injected),
        entries=len(ledgers[0].entries),
        clock_offsets=clock_offsets,
        violations=sorted({violation for ledger in ledgers for violation in check(plan, ledger)}),
        seconds=time.monotonic() - started,
    )


def _app_server(setup, number, paused, sabotaged):
    environment = setup.environment(number) | {
        "FLASK_IDEMPOTENCY_LEASE_SECONDS": LEASE_SECONDS,
        "FLASK_IDEMPOTENCY_SWEEP_SECONDS": 5,
        "FLASK_PAUSED_DIRECTORY": paused,
        "FLASK_SABOTAGED": sabotaged or "",
    }
    app = "tests.soak.app:create_preloaded_app()"
    return Gunicorn(app, env=environment, workers=WORKERS, threads=THREADS, preload=True)


def _for_each(plan, action, clients, progress):
    with ThreadPoolExecutor(clients) as pool:
        for _ in pool.map(action, plan):
            progress()


def _describe(answer):
    if answer.status is None:
        return "connection lost"
    if not answer.from_app:
        return f"{answer.status} from gunicorn"
    if not answer.succeeded:
        return str(answer.status)
    if not answer.replayed:
        return "201"
    return "201 replayed, its own run undone" if answer.view_ran else "201 replayed"
