"""One soak from start to finish."""

import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from tests.soak.app import create_tables, list_cases
from tests.soak.cases import EXCEPTION, count_by_cause, pair_with_operations
from tests.soak.checker import check
from tests.soak.clients import Clients, clock_offset
from tests.soak.faults import LEASE_SECONDS, Injector
from tests.soak.ledger import read_ledger
from tests.soak.plan import ATOMIC, DATABASE, DEFAULT, FAULT_DECK, make_plan
from tests.soak.setups import APP_SERVERS, SETUPS, THREADS, WORKERS
from tests.support.servers import Gunicorn


@dataclass(frozen=True)
class Report:
    answers: Counter
    #: These three are by `Fault`. The acknowledged cases are not among the other ones.
    faults: Counter
    cases: Counter
    acknowledged_cases: Counter
    #: Operations that were told "outcome unknown", until a late finisher closed the case.
    closed_cases: int
    #: Operations whose response could not be stored during a crash, so that a retry built another.
    answered_afresh: int
    entries: int
    clock_offsets: list
    violations: list
    seconds: float


def soak(
    setup_name,
    operations,
    seed,
    *,
    mode=DEFAULT,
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
        plan = make_plan(operations, seed, fault_every, deck, mode)
        setup.start()
        create_tables(setup.url, sabotaged)

        paused = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flask-idem-paused-")))
        servers = []
        for number in range(APP_SERVERS):
            servers.append(stack.enter_context(_app_server(setup, number, mode, paused, sabotaged)))
            if logs:
                stack.callback(shutil.copy, servers[-1].log_file, logs / f"server-{number}.log")
        clock_offsets = [clock_offset(server) for server in servers]
        injector = stack.enter_context(closing(Injector(setup, servers, paused)))
        callers = Clients(servers, injector)

        _for_each(plan, callers.perform, clients, progress)
        injector.wait_for_repairs()
        callers.hear_late_answers()
        _for_each(plan, callers.ask_again, clients, progress)
        callers.hear_late_answers()
        cases = pair_with_operations(
            list_cases(setup.ledger_urls()[0]),
            plan,
            counts_ignored_inserts=setup.counts_ignored_inserts,
        )
        # A response that was still being stored in the background may have closed its case since.
        open_keys = {case.operation.key for case in cases}
        closed = [each for each in plan if each.ended_unknown and each.key not in open_keys]
        _for_each(closed, callers.ask_again, clients, lambda: None)
        callers.hear_late_answers()
        ledgers = [read_ledger(url) for url in setup.ledger_urls()]

    answers = [answer for operation in plan for answer in operation.answers]
    faults = Counter(strike.fault for strike in injector.strikes)
    faults[EXCEPTION] = sum(answer.has_raised for answer in answers)
    acknowledged = [case for case in cases if case.operation.successes]
    unacknowledged = [case for case in cases if not case.operation.successes]
    return Report(
        answers=Counter(map(_describe, answers)),
        faults=faults,
        cases=count_by_cause(unacknowledged, ledgers[0], injector.strikes),
        acknowledged_cases=count_by_cause(acknowledged, ledgers[0], injector.strikes),
        closed_cases=sum(map(_had_its_case_closed, plan)),
        answered_afresh=sum(len(operation.different_successes) > 1 for operation in plan),
        entries=len(ledgers[0].entries),
        clock_offsets=clock_offsets,
        violations=sorted(
            {found for ledger in ledgers for found in check(plan, ledger, cases, injector.strikes)}
        ),
        seconds=time.monotonic() - started,
    )


def _app_server(setup, number, mode, paused, sabotaged):
    environment = setup.environment(number) | {
        "FLASK_IDEMPOTENCY_ATOMIC": "true" if mode == ATOMIC else "false",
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


def _had_its_case_closed(operation):
    return not operation.ended_unknown and any(answer.is_unknown for answer in operation.answers)


def _describe(answer):
    if answer.status is None:
        return "connection lost"
    if not answer.from_app:
        return f"{answer.status} from gunicorn"
    if answer.is_unknown:
        return "409 outcome unknown"
    if answer.database_failed:
        return f"{answer.status} for a database error"
    if not answer.succeeded:
        return str(answer.status)
    if not answer.replayed:
        return "201"
    return "201 replayed, its own run undone" if answer.view_ran else "201 replayed"
