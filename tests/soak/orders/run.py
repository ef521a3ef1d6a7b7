"""One soak of the shop from start to finish."""

import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.soak.faults import LEASE_SECONDS
from tests.soak.orders.app import db, idem, local_app
from tests.soak.orders.books import SETTLEMENT, Provider, read_entries
from tests.soak.orders.checker import check
from tests.soak.orders.clients import RoamingInjector, Shoppers
from tests.soak.orders.mishaps import Mishaps
from tests.soak.orders.plan import FAULT_MOMENTS, make_plan
from tests.soak.orders.workers import Supervisor
from tests.soak.plan import ATOMIC, DATABASE, DEFAULT, FAULT_DECK
from tests.soak.setups import SETUPS, THREADS, WORKERS
from tests.support.processes import wait_until
from tests.support.servers import Gunicorn

RESUME_SECONDS = 2
DRAIN_SECONDS = 120
#: One app server runs tasks in its own background, and the other leaves them to the task workers.
POLL_SECONDS = (1, 0)


@dataclass(frozen=True)
class Report:
    answers: Counter
    #: By the fault's kind, its moment, and the kind of process that it struck.
    faults: Counter
    #: By kind.
    entries: Counter
    #: Payouts that were settled with no client waiting.
    resumed: int
    #: By route.
    cases: Counter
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
    moments=FAULT_MOMENTS,
    clients=16,
    sabotaged=None,
    logs=None,
    progress=lambda: None,
):
    """Perform every operation under faults, let the queue drain in peace, then check."""
    started = time.monotonic()
    with SETUPS[setup_name]() as setup, ExitStack() as stack:
        deck = [kind for kind in deck if setup.can_crash or kind != DATABASE]
        plan = make_plan(operations, seed, fault_every, deck, moments)
        setup.start()
        with local_app(setup.url):
            db.create_all()

        mishaps, payments = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=f"flask-idem-{name}-")))
            for name in ("mishaps", "provider")
        )
        environment = setup.environment(0) | {
            "FLASK_IDEMPOTENCY_ATOMIC": "true" if mode == ATOMIC else "false",
            "FLASK_IDEMPOTENCY_LEASE_SECONDS": LEASE_SECONDS,
            "FLASK_IDEMPOTENCY_RESUME_SECONDS": RESUME_SECONDS,
            "FLASK_IDEMPOTENCY_SWEEP_SECONDS": 5,
            "FLASK_MISHAPS_DIRECTORY": mishaps,
            "FLASK_PROVIDER_DIRECTORY": payments,
            "FLASK_SABOTAGED": sabotaged or "",
        }
        supervisor = stack.enter_context(Supervisor(environment))
        supervisor.start()
        servers = [stack.enter_context(_app_server(environment, poll)) for poll in POLL_SECONDS]
        for number, each in enumerate([*servers, *supervisor.workers] if logs else ()):
            stack.callback(shutil.copy, each.log_file, logs / f"{type(each).__name__}-{number}.log")
        injector = RoamingInjector(setup, [*servers, supervisor], mishaps)
        stack.enter_context(closing(injector))
        shoppers = Shoppers(servers, injector)

        def perform(checkout):
            Mishaps(mishaps).lay(checkout)
            shoppers.perform(checkout)

        with ThreadPoolExecutor(clients) as pool:
            for _ in pool.map(perform, plan):
                progress()
        injector.wait_for_repairs()
        shoppers.hear_late_answers()
        with local_app(setup.url):
            with suppress(TimeoutError):  # The checker says what is left.
                wait_until(lambda: not idem.stats()["waiting_tasks"], DRAIN_SECONDS)
            cases, stats = list(idem.cases()), idem.stats()
        entries = read_entries(setup.url)
        violations = sorted(check(plan, entries, Provider(payments).payments(), cases, stats))

    return Report(
        answers=Counter(_describe(answer) for each in plan for answer in each.answers),
        faults=Counter((*strike.fault, _victim(strike, supervisor)) for strike in injector.strikes),
        entries=Counter(entry.kind for entry in entries),
        resumed=sum(entry.kind == SETTLEMENT and not entry.in_request for entry in entries),
        cases=Counter(case.route for case in cases),
        violations=violations,
        seconds=time.monotonic() - started,
    )


def _app_server(environment, poll_seconds):
    app = "tests.soak.orders.app:create_preloaded_app()"
    environment = environment | {"FLASK_IDEMPOTENCY_POLL_SECONDS": poll_seconds}
    return Gunicorn(app, env=environment, workers=WORKERS, threads=THREADS, preload=True)


def _victim(strike, supervisor):
    if strike.fault.kind == DATABASE:
        return ""
    return "task worker" if strike.worker in supervisor.pids else "web worker"


def _describe(answer):
    if answer.status is None:
        return "connection lost"
    if answer.is_unknown:
        return "409 outcome unknown"
    return f"{answer.status} replayed" if answer.replayed else str(answer.status)
