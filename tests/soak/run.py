"""One soak from start to finish."""

from collections import Counter
from contextlib import closing, nullcontext
from dataclasses import dataclass

from tests.soak import sabotage
from tests.soak.app import (
    count_settlers,
    create_tables,
    list_cases,
    local_app,
    resolve_finished_cases,
)
from tests.soak.cases import EXCEPTION, count_by_cause, pair_with_operations
from tests.soak.checker import check
from tests.soak.clients import Clients, clock_offset
from tests.soak.faults import Injector
from tests.soak.ledger import read_ledger
from tests.soak.operating import operating
from tests.soak.plan import AT_MOST_ONCE, RECOVER, make_plan
from tests.soak.setups import APP_SERVERS
from tests.soak.stage import staged
from tests.soak.timing import Timing
from tests.soak.visits import read_visits

#: About as often as a client retries, so that the two race.
OPERATOR_SECONDS = 0.4


@dataclass(frozen=True)
class Report:
    answers: Counter
    #: These three are by `Fault`. The acknowledged cases are not among the other ones.
    faults: Counter
    cases: Counter
    acknowledged_cases: Counter
    #: Operations that were told "outcome unknown", until a late finisher closed the case.
    closed_cases: int
    #: Operations whose response could not be stored in an outage, so that a retry built another.
    answered_afresh: int
    #: How many cases `recover` and the operator have closed.
    settled_by: Counter
    #: These two are as in `Timing`.
    recoveries: dict
    overlaps: Counter
    clock_offsets: list
    violations: list
    seconds: float


def soak(conditions, progress=lambda: None):
    """Perform every operation under faults, ask for each answer again in peace, then check."""
    with staged(conditions) as stage:
        setup = stage.setup
        plan = stage.plan(make_plan, conditions.mode)
        create_tables(setup.url, conditions.sabotaged)

        paused, visits_file = stage.directory("paused"), stage.directory("visits") / "visits"
        settings = {"FLASK_PAUSED_DIRECTORY": paused, "FLASK_VISITS_FILE": visits_file}
        if conditions.mode == AT_MOST_ONCE and conditions.sabotaged != sabotage.EARLY_CASE:
            settings["SOAK_AT_MOST_ONCE"] = "yes"
        if conditions.mode == RECOVER:
            settings["SOAK_RECOVER"] = "yes"
        environments = [stage.environment(number) | settings for number in range(APP_SERVERS)]
        servers = stage.app_servers("tests.soak.app", environments)
        clock_offsets = [clock_offset(server) for server in servers]
        injector = stage.enter_context(closing(Injector(stage, servers, paused)))
        callers = Clients(servers, injector)

        operator = operating(local_app, setup.url, resolve_finished_cases, OPERATOR_SECONDS)
        with operator if conditions.mode == RECOVER else nullcontext():
            stage.for_each(plan, callers.perform, progress)
        injector.wait_for_repairs()
        callers.hear_late_answers()
        stage.for_each(plan, callers.ask_again, progress)
        callers.hear_late_answers()
        cases = pair_with_operations(
            list_cases(setup.ledger_urls()[0]),
            plan,
            read_ledger(setup.ledger_urls()[0]),
            counts_ignored_inserts=setup.counts_ignored_inserts,
        )
        # A response that was still being stored in the background may have closed its case since.
        open_keys = {case.operation.key for case in cases}
        closed = [each for each in plan if each.ended_unknown and each.key not in open_keys]
        stage.for_each(closed, callers.ask_again)
        callers.hear_late_answers()
        ledgers = [read_ledger(url) for url in setup.ledger_urls()]
        visits = read_visits(visits_file)
        with local_app(setup.ledger_urls()[0]):
            settled_by = count_settlers()

    strikes = injector.strikes
    timing = Timing(plan, visits, strikes, conditions.lease, is_pool_shared=setup.is_pool_shared)
    violations = {found for each in ledgers for found in check(plan, each, cases, strikes, visits)}
    if not setup.is_contended:
        violations.update(timing.violations)
    answers = [answer for operation in plan for answer in operation.answers]
    faults = Counter(strike.fault for strike in strikes)
    faults[EXCEPTION] = sum(answer.has_raised for answer in answers)
    acknowledged = [case for case in cases if case.operation.successes]
    unacknowledged = [case for case in cases if not case.operation.successes]
    return Report(
        answers=Counter(map(_describe, answers)),
        faults=faults,
        cases=count_by_cause(unacknowledged, ledgers[0], strikes),
        acknowledged_cases=count_by_cause(acknowledged, ledgers[0], strikes),
        closed_cases=sum(map(_had_its_case_closed, plan)),
        settled_by=settled_by,
        answered_afresh=sum(len(operation.different_successes) > 1 for operation in plan),
        recoveries={} if setup.is_contended else timing.recoveries,
        overlaps=timing.overlaps,
        clock_offsets=clock_offsets,
        violations=sorted(violations),
        seconds=stage.seconds,
    )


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
