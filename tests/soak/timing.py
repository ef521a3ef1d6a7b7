"""The promises that involve time: one run of a key at once, and service back within a lease."""

from collections import Counter
from itertools import combinations

from tests.soak.checker import Violation
from tests.soak.plan import BLACK_HOLE, FREEZE, KILL

OVERLAP = "duplicate of a live attempt"
LATE = "service not back within a lease"
KINDS = {OVERLAP, LATE}

NO_FAULT = "no fault"
#: A reservation that was on its way when a fault ended begins its lease a moment later.
GRACE_SECONDS = 0.25


class Timing:
    """Judges one soak. `visits` is by key."""

    def __init__(self, operations, visits, strikes, lease, *, is_pool_shared=False):
        self._strikes = strikes
        self._lease = lease
        self._is_pool_shared = is_pool_shared
        #: By kind of fault, the most seconds after its end that the guard withheld service.
        self.recoveries = {strike.fault.kind: 0.0 for strike in strikes}
        #: By the kind of fault that explains them.
        self.overlaps = Counter()
        self.violations = []
        for operation in operations:
            self._check_runs(operation, visits[operation.key])
            self._check_service(operation, visits[operation.key])

    def _check_runs(self, operation, visits):
        runs = sorted((visit for visit in visits if visit.has_run), key=lambda run: run.began_at)
        for first, second in combinations(runs, 2):
            if second.began_at >= min(first.ended_at, self._death_of(first.worker)):
                continue
            cause = self._excuse(first, second)
            self.overlaps[cause] += 1
            if cause == NO_FAULT:
                age = second.began_at - first.began_at
                detail = f"{operation.name} ran again {age:.2f} s into its run in {first.worker}"
                self.violations.append(Violation(OVERLAP, detail))

    def _death_of(self, worker):
        kills = (s for s in self._strikes if s.fault.kind == KILL and s.worker == worker)
        return min((kill.began_at for kill in kills), default=float("inf"))

    def _excuse(self, first, second):
        """Either may be the one that lost its lease. A black hole leaves new connections to use."""
        for run in (first, second):
            for strike in self._obstacles(run):
                stops_renewal = strike.fault.kind not in (KILL, BLACK_HOLE)
                if stops_renewal and strike.overlaps(run.arrived_at, second.began_at):
                    return strike.fault.kind
        return NO_FAULT

    def _check_service(self, operation, visits):
        answers = {answer.request: answer for answer in operation.answers}
        for visit in visits:
            answer = answers[visit.request]
            left_at = min(visit.began_at, answer.heard_at)
            rivals = [
                other
                for other in visits
                if other is not visit
                and other.arrived_at < left_at
                and _may_have_held_the_key(other, answers[other.request])
            ]
            is_taken = any(answers[rival.request].heard_at > visit.arrived_at for rival in rivals)
            what = f"{operation.name} was answered {answer.status}"
            if left_at - visit.arrived_at > self._lease:
                self._account_for(
                    f"{what} after a stall", left_at, left_at, self._obstacles(visit, *rivals)
                )
            elif visit.has_run or not answer.is_retryable:
                continue
            elif answer.status == 503:
                self._account_for(what, visit.arrived_at, left_at, self._obstacles(visit))
            elif not is_taken:
                self._account_for(what, visit.arrived_at, left_at, self._strikes_at(*rivals))

    def _account_for(self, what, withheld_at, left_at, strikes):
        suspects = [strike for strike in strikes if strike.began_at < left_at]
        if not suspects:
            self.violations.append(Violation(LATE, f"{what}, with no fault"))
            return
        last = max(suspects, key=lambda strike: strike.repaired_at)
        kind, seconds = last.fault.kind, withheld_at - last.repaired_at
        self.recoveries[kind] = max(self.recoveries[kind], seconds)
        if seconds > self._lease + GRACE_SECONDS:
            self.violations.append(Violation(LATE, f"{what}, {seconds:.2f} s after: {kind}"))

    def _strikes_at(self, *visits):
        return [strike for strike in self._strikes if any(map(strike.reaches, visits))]

    def _obstacles(self, *visits):
        """Frozen workers can hold every connection of a shared pool, and so stop the others."""
        freezes = [strike for strike in self._strikes if strike.fault.kind == FREEZE]
        return self._strikes_at(*visits) + (freezes if self._is_pool_shared else [])


def _may_have_held_the_key(visit, answer):
    """To find a case, a request takes the lapsed lease over for a moment."""
    return visit.has_run or answer.status != 409 or answer.is_unknown
