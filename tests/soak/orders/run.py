"""One soak of the shop from start to finish."""

import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass

from tests.soak.operating import operating
from tests.soak.orders.app import factory
from tests.soak.orders.books import SETTLEMENT, read_entries
from tests.soak.orders.broker import Broker
from tests.soak.orders.checker import Findings, check
from tests.soak.orders.clients import Shoppers
from tests.soak.orders.faults import RoamingInjector
from tests.soak.orders.plan import FAULT_MOMENTS, PAYOUTS, make_plan
from tests.soak.orders.provider import Provider
from tests.soak.orders.shop import db, idem
from tests.soak.orders.tasks import cancel_payouts
from tests.soak.orders.workers import Consumer, Supervisor, TaskWorker
from tests.soak.plan import DATABASE
from tests.soak.stage import staged
from tests.support.processes import wait_until

RESUME_SECONDS = 2
DRAIN_SECONDS = 120
#: One app server runs tasks in its own background, and the other leaves them to the task workers.
POLL_SECONDS = (1, 0)
DAEMONS = TaskWorker, TaskWorker, Consumer
VICTIMS = {TaskWorker: "task worker", Consumer: "consumer"}


@dataclass(frozen=True)
class Report:
    answers: Counter
    #: By the fault's kind, its moment, and the kind of process that it struck.
    faults: Counter
    #: By kind.
    entries: Counter
    #: Payouts that a view began and a worker settled.
    resumed: int
    #: By kind and route.
    cases: Counter
    violations: list
    seconds: float


def soak(conditions, progress=lambda: None, moments=FAULT_MOMENTS):
    """Perform every operation under faults, let the queue drain in peace, then check."""
    with staged(conditions) as stage:
        plan = stage.plan(make_plan, conditions.mode, moments)
        with factory.local(stage.setup.url):
            db.create_all()

        mishaps, provider, broker = map(stage.directory, ("mishaps", "provider", "broker"))
        settings = {
            "FLASK_IDEMPOTENCY_RESUME_SECONDS": RESUME_SECONDS,
            "FLASK_MISHAPS_DIRECTORY": mishaps,
            "FLASK_PROVIDER_DIRECTORY": provider,
            "FLASK_BROKER_DIRECTORY": broker,
        }
        servers, daemons = _start_processes(stage, settings)
        injector = RoamingInjector(stage, [*servers, *daemons], mishaps)
        stage.enter_context(closing(injector))
        shoppers = Shoppers(servers, injector, Broker(broker))

        stage.enter_context(operating(factory.local, stage.setup.url, cancel_payouts, 0.1))
        stage.for_each(plan, shoppers.perform, progress)
        injector.wait_for_repairs()
        shoppers.hear_late_answers()
        found = _drain_and_read(stage, Provider(provider))
        for daemon in daemons:
            if daemon.has_failed:  # The others would do its work, and hide that.
                raise RuntimeError(f"A process has ended by itself:\n{daemon.log()[-4000:]}")

    begun_in_views = {checkout.key for checkout in plan if checkout.path == PAYOUTS}
    settlements = [entry for entry in found.entries if entry.kind == SETTLEMENT]
    return Report(
        answers=Counter(_describe(answer) for each in plan for answer in each.answers),
        faults=Counter((*strike.fault, _victim(strike)) for strike in injector.strikes),
        entries=Counter(entry.kind for entry in found.entries),
        resumed=sum(
            not each.in_request for each in settlements if each.reference in begun_in_views
        ),
        cases=Counter(f"{case.kind}: {case.route}" for case in found.cases),
        violations=sorted(check(plan, found)),
        seconds=stage.seconds,
    )


def _start_processes(stage, settings):
    """Return the app servers and the daemons. In that order they have the stage's proxies."""
    environments = [
        stage.environment(number) | settings | {"FLASK_IDEMPOTENCY_POLL_SECONDS": poll}
        for number, poll in enumerate(POLL_SECONDS)
    ]
    daemons = [
        kind(stage.environment(number) | settings)
        for number, kind in enumerate(DAEMONS, start=len(environments))
    ]
    stage.enter_context(Supervisor(daemons)).start()
    stage.keep_logs(daemons)
    return stage.app_servers("tests.soak.orders.app", environments), daemons


def _drain_and_read(stage, provider):
    with factory.local(stage.setup.url):
        with suppress(TimeoutError):  # The checker says what is left.
            wait_until(lambda: not idem.stats()["waiting_tasks"], DRAIN_SECONDS)
        time.sleep(stage.conditions.lease)  # A dead attempt's case is listed once its lease ends.
        cases, stats = list(idem.cases()), idem.stats()
    entries = read_entries(stage.setup.url)
    return Findings(entries, provider.payments(), provider.refusals(), cases, stats)


def _victim(strike):
    return "" if strike.fault.kind == DATABASE else VICTIMS.get(type(strike.target), "web server")


def _describe(answer):
    if answer.status is None:
        return "connection lost"
    if answer.is_unknown:
        return "409 outcome unknown"
    return f"{answer.status} replayed" if answer.replayed else str(answer.status)
