"""Faults that follow an operation's work into whichever process takes it up."""

import random
import threading
import time
from itertools import cycle

from tests.soak.app import PAUSE_SECONDS
from tests.soak.faults import Injector
from tests.soak.orders.mishaps import Mishaps
from tests.soak.plan import OUTAGES
from tests.support.proxy import Proxy

#: How long a fault waits for a task to come to its moment. Then it strikes at random.
AMBUSH_LEASES = 5


class RoamingInjector(Injector):
    """Strikes web servers, task workers and the consumer alike. Its outages take turns."""

    calm_leases = 0  # This soak does not judge how soon the service is back.

    def __init__(self, stage, servers, mishaps_directory):
        super().__init__(stage, servers, mishaps_directory)
        self._mishaps = Mishaps(mishaps_directory)
        self._gate, self._outage = threading.Lock(), threading.Lock()
        self._loses_a_commits_reply = cycle([True, False])

    def prepare(self, checkout):
        """Lay the operation's mishaps. If it brings an outage, wait for the last one to end.

        Later operations wait behind it, so that each outage meets fresh traffic.
        """
        with self._gate:
            if checkout.fault and checkout.fault.kind in OUTAGES:
                self._outage.acquire()
        self._mishaps.lay(checkout)

    def inject(self, checkout, server, request):
        if not checkout.is_struck_in_its_view:
            request = _Ambush(AMBUSH_LEASES * self._lease)
        super().inject(checkout, server, request)

    def _target(self, server, paused_worker):
        its_own = (each for each in self._servers if paused_worker in each.worker_pids())
        return next(its_own, None) or random.choice(self._servers)

    def _sit_out(self, strike, server):
        try:
            super()._sit_out(strike, server)
        finally:
            self._calm_until = 0  # Even if the repair has failed, or the clients would hang.
            self._outage.release()

    def _black_hole(self, number):
        self._await_a_commit(number, Proxy.black_hole)
        super()._black_hole(number)

    def _partition(self, number):
        self._await_a_commit(number, lambda proxy: proxy.flowing.clear())
        super()._partition(number)

    def _await_a_commit(self, number, silence):
        """Begin every second network fault between a commit and its reply, if one comes soon."""
        proxy, has_begun = self._stage.proxies[number], threading.Event()

        def begin_after_a_commit(moment, sql):
            if moment == "after" and "COMMIT" in sql and not has_begun.is_set():
                has_begun.set()
                silence(proxy)

        if next(self._loses_a_commits_reply):
            with proxy.watching(begin_after_a_commit):
                has_begun.wait(1.5 * PAUSE_SECONDS)


class _Ambush:
    """Stands for a request that is done when its time is up."""

    def __init__(self, seconds):
        self._deadline = time.monotonic() + seconds

    def done(self):
        return time.monotonic() > self._deadline
