"""Kills and freezes the soak's own workers, and crashes its own database."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.soak.plan import AT_RANDOM, DATABASE, FREEZE, KILL, Fault
from tests.support.processes import send_signal, wait_until

LEASE_SECONDS = 1
FREEZE_SECONDS = 2.5 * LEASE_SECONDS
MAX_FROZEN = 3  # the other workers must be there to overtake them


@dataclass
class Strike:
    """A fault that found its target."""

    fault: Fault
    began_at: float
    worker: int | None = None
    repaired_at: float = float("inf")

    def is_crash_that_met(self, answer, seconds_after=0):
        """Whether the database was down during this request, or so soon after it."""
        overlaps = (
            self.began_at < answer.heard_at + seconds_after and answer.sent_at < self.repaired_at
        )
        return self.fault.kind == DATABASE and overlaps


class Injector:
    def __init__(self, setup, servers, paused_directory):
        self.strikes = []
        self._setup = setup
        self._servers = servers
        self._paused_directory = paused_directory
        self._frozen = set()
        self._database_down = False
        self._choosing = threading.Lock()
        self._repairers = ThreadPoolExecutor(MAX_FROZEN + 1)
        self._repairs = []

    def inject(self, operation, server, request):
        """Strike at `server`, which has just been sent `request`. Repairs go on in the background.

        A fault that finds no target, such as a database that is down already, is not counted.
        """
        pid = None
        if operation.fault.moment != AT_RANDOM:
            wait_until(lambda: request.done() or self._paused_worker(operation), timeout=300)
            pid = self._paused_worker(operation)
        # If another copy or another key has done the work, the view never came to its pause.
        fault = operation.fault if pid else operation.fault._replace(moment=AT_RANDOM)
        deal = {KILL: self._kill, FREEZE: self._freeze, DATABASE: self._crash_database}[fault.kind]
        with self._choosing:
            strike = Strike(fault, time.monotonic(), self._victim(server, pid))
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

    def _victim(self, server, preferred):
        awake = [pid for pid in server.worker_pids() if pid not in self._frozen]
        if preferred in awake:
            return preferred
        return random.choice(awake) if awake else None

    def _kill(self, strike, server):
        if strike.worker:
            send_signal(strike.worker, signal.SIGKILL)
        return bool(strike.worker)

    def _freeze(self, strike, server):
        if len(self._frozen) >= MAX_FROZEN or not (pid := strike.worker):
            return False
        self._frozen.add(pid)
        send_signal(pid, signal.SIGSTOP)
        self._repairs.append(self._repairers.submit(self._thaw, pid))
        return True

    def _thaw(self, pid):
        time.sleep(FREEZE_SECONDS)
        send_signal(pid, signal.SIGCONT)
        self._frozen.remove(pid)

    def _crash_database(self, strike, server):
        if self._database_down:
            return False
        self._database_down = True
        self._repairs.append(self._repairers.submit(self._crash_and_recover, strike, server))
        return True

    def _crash_and_recover(self, strike, server):
        self._setup.crash_and_recover(self._servers.index(server))
        strike.repaired_at = time.monotonic()
        self._database_down = False
