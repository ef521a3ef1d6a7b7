"""One soak of the shop from start to finish."""

from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass

from tests.soak.orders.app import db, idem, local_app
from tests.soak.orders.books import SETTLEMENT, Provider, read_entries
from tests.soak.orders.checker import check
from tests.soak.orders.clients import RoamingInjector, Shoppers
from tests.soak.orders.mishaps import Mishaps
from tests.soak.orders.plan import FAULT_MOMENTS, make_plan
from tests.soak.orders.workers import Supervisor
from tests.soak.plan import DATABASE
from tests.soak.stage import staged
from tests.support.processes import wait_until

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


def soak(conditions, progress=lambda: None, moments=FAULT_MOMENTS):
    """Perform every operation under faults, let the queue drain in peace, then check."""
    with staged(conditions) as stage:
        setup = stage.setup
        plan = stage.plan(make_plan, moments)
        with local_app(setup.url):
            db.create_all()

        mishaps, payments = stage.directory("mishaps"), stage.directory("provider")
        environment = stage.environment(0) | {
            "FLASK_IDEMPOTENCY_RESUME_SECONDS": RESUME_SECONDS,
            "FLASK_MISHAPS_DIRECTORY": mishaps,
            "FLASK_PROVIDER_DIRECTORY": payments,
        }
        supervisor = stage.enter_context(Supervisor(environment))
        supervisor.start()
        stage.keep_logs(supervisor.workers)
        servers = stage.app_servers(
            "tests.soak.orders.app",
            [environment | {"FLASK_IDEMPOTENCY_POLL_SECONDS": poll} for poll in POLL_SECONDS],
        )
        injector = RoamingInjector(stage, [*servers, supervisor], mishaps)
        stage.enter_context(closing(injector))
        shoppers = Shoppers(servers, injector)

        def perform(checkout):
            Mishaps(mishaps).lay(checkout)
            shoppers.perform(checkout)

        stage.for_each(plan, perform, progress)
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
        seconds=stage.seconds,
    )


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
