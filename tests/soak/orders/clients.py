"""Clients of which some never retry, and faults that follow their work into any process."""

import time
from concurrent.futures import wait

from tests.soak.clients import Clients, send
from tests.soak.faults import Injector
from tests.soak.orders.plan import AFTER_THE_ANSWER, DECLINED_ORDERS

#: How long a fault waits for a task to come to its moment. Then it strikes at random.
AMBUSH_SECONDS = 15


class Shoppers(Clients):
    def perform(self, checkout):
        if checkout.retries and checkout.path != DECLINED_ORDERS:
            super().perform(checkout)
            return
        server = next(self._servers_in_turn())
        request = self._senders.submit(send, checkout, server)
        if checkout.fault:
            self._injector.inject(checkout, server, request)
        wait([request])


class RoamingInjector(Injector):
    """Takes `groups`, the app servers and the task workers, for one server."""

    def __init__(self, stage, groups, paused_directory):
        self._everyone = _Everyone(groups)
        super().__init__(stage, [self._everyone], paused_directory)

    def inject(self, checkout, server, request):
        is_for_a_task = checkout.fault.moment in AFTER_THE_ANSWER
        super().inject(checkout, self._everyone, _Ambush() if is_for_a_task else request)


class _Everyone:
    def __init__(self, groups):
        self._groups = groups

    def worker_pids(self):
        return [pid for group in self._groups for pid in group.worker_pids()]


class _Ambush:
    def __init__(self):
        self._deadline = time.monotonic() + AMBUSH_SECONDS

    def done(self):
        return time.monotonic() > self._deadline
