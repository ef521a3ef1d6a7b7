"""Kills and freezes the soak's own workers, crashes its own database, and silences its network."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.soak.plan import AT_RANDOM, BLACK_HOLE, DATABASE, FREEZE, KILL, OUTAGES, PARTITION, Fault
from tests.support.processes import send_signal, wait_until

FREEZE_LEASES = 2.5
PARTITION_LEASES = 1.5
MAX_FROZEN = 3  # the other workers must be there to overtake them


@dataclass
class Strike:
    """A fault that found its target."""

    fault: Fault
    began_at: float
    worker: int | None = None
    server: int | None = None  # the process id of the gunicorn that it was aimed at
    repaired_at: float = float("inf")
    target: object = None  # the server that was struck, or whose worker was

    def overlaps(self, start, end):
        return self.began_at < end and start < self.repaired_at

    def reaches(self, visit):
        if self.fault.kind in (KILL, FREEZE):
            return visit.worker == self.worker
        return self.fault.kind == DATABASE or visit.server == self.server

    def is_outage_that_met(self, answer, seconds_after=0):
        """Whether the database was out of reach during this request, or so soon after it."""
        is_outage = self.fault.kind in OUTAGES
        return is_outage and self.overlaps(answer.sent_at, answer.heard_at + seconds_after)


class Injector:
    calm_leases = 2  # after each outage, or the next one would hide a slow recovery

    def __init__(self, stage, servers, paused_directory):
        self.strikes = []
        self._stage = stage
        self._lease = stage.conditions.lease
        self._servers = servers
        self._paused_directory = paused_directory
        self._frozen = set()
        self._calm_until = 0
        self._choosing = threading.Lock()
        self._repairers = ThreadPoolExecutor(MAX_FROZEN + 1)
        self._repairs = []

    def inject(self, operation, server, request):
        """Strike at `server`, which has just been sent `request`. Repairs go on in the background.

        A fault that finds no target, such as an outage on the heels of another, is not counted.
        """
        pid = None
        if operation.fault.moment != AT_RANDOM:
            wait_until(lambda: request.done() or self._paused_worker(operation), timeout=300)
            pid = self._paused_worker(operation)
        # If another copy or another key has done the work, the view never came to its pause.
        fault = operation.fault if pid else operation.fault._replace(moment=AT_RANDOM)
        deal = {KILL: self._kill, FREEZE: self._freeze}.get(fault.kind, self._begin_outage)
        with self._choosing:
            server = self._target(server, pid)
            strike = Strike(fault, time.monotonic(), self._victim(server, pid), target=server)
            if deal(strike, server):
                self.strikes.append(strike)

    def wait_for_repairs(self):
        for repair in self._repairs:
            repair.result()

    def close(self):
        self._repairers.shutdown()

    def _paused_worker(self, operation):
        for marker in self._paused_directory.glob(f"{operation.key}.*"):
            return int(marker.suffix[1:])
        return None

    def _target(self, server, paused_worker):
        """Return the server to strike. A view runs on the one that was sent its request."""
        return server

    def _victim(self, server, preferred):
        awake = [pid for pid in server.worker_pids() if pid not in self._frozen]
        if preferred in awake:
            return preferred
        return random.choice(awake) if awake else None

    def _kill(self, strike, server):
        if strike.worker:
            send_signal(strike.worker, signal.SIGKILL)
            strike.repaired_at = time.monotonic()
        return bool(strike.worker)

    def _freeze(self, strike, server):
        if len(self._frozen) >= MAX_FROZEN or not (pid := strike.worker):
            return False
        self._frozen.add(pid)
        send_signal(pid, signal.SIGSTOP)
        self._repairs.append(self._repairers.submit(self._thaw, strike))
        return True

    def _thaw(self, strike):
        time.sleep(FREEZE_LEASES * self._lease)
        send_signal(strike.worker, signal.SIGCONT)
        strike.repaired_at = time.monotonic()
        self._frozen.remove(strike.worker)

    def _begin_outage(self, strike, server):
        if time.monotonic() < self._calm_until:
            return False
        self._calm_until = float("inf")
        self._repairs.append(self._repairers.submit(self._sit_out, strike, server))
        return True

    def _sit_out(self, strike, server):
        outages = {
            DATABASE: self._stage.setup.crash_and_recover,
            BLACK_HOLE: self._black_hole,
            PARTITION: self._partition,
        }
        if strike.fault.kind != DATABASE:
            strike.server = server.process.pid
        outages[strike.fault.kind](self._servers.index(server))
        strike.repaired_at = time.monotonic()
        self._calm_until = strike.repaired_at + self.calm_leases * self._lease

    def _black_hole(self, number):
        """It is over when the app's timeouts have fired, and the database has freed the locks."""
        proxy = self._stage.proxies[number]
        proxy.black_hole()
        time.sleep(self._lease)
        proxy.end_silenced_sessions()

    def _partition(self, number):
        with self._stage.proxies[number].partitioned():
            time.sleep(PARTITION_LEASES * self._lease)
