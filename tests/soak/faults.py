"""Kills and freezes the soak's own workers, and crashes its own database."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.soak.plan import DATABASE, FREEZE, KILL
from tests.support.processes import send_signal, wait_until

LEASE_SECONDS = 1
FREEZE_SECONDS = 2.5 * LEASE_SECONDS
MAX_FROZEN = 3  # the other workers must be there to overtake them


class Injector:
    def __init__(self, setup, servers, paused_directory):
        self.injected = []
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
        if operation.fault.aimed:
            wait_until(lambda: request.done() or self._paused_worker(operation), timeout=300)
            pid = self._paused_worker(operation)
        strike = {KILL: self._kill, FREEZE: self._freeze, DATABASE: self._crash_database}
        with self._choosing:
            if strike[operation.fault.kind](server, pid):
                self.injected.append(operation.fault.kind)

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

    def _kill(self, server, preferred):
        if pid := self._victim(server, preferred):
            send_signal(pid, signal.SIGKILL)
        return bool(pid)

    def _freeze(self, server, preferred):
        if len(self._frozen) >= MAX_FROZEN or not (pid := self._victim(server, preferred)):
            return False
        self._frozen.add(pid)
        send_signal(pid, signal.SIGSTOP)
        self._repairs.append(self._repairers.submit(self._thaw, pid))
        return True

    def _thaw(self, pid):
        time.sleep(FREEZE_SECONDS)
        send_signal(pid, signal.SIGCONT)
        self._frozen.remove(pid)

    def _crash_database(self, server, _):
        if self._database_down:
            return False
        self._database_down = True
        self._repairs.append(self._repairers.submit(self._crash_and_recover, server))
        return True

    def _crash_and_recover(self, server):
        self._setup.crash_and_recover(self._servers.index(server))
        self._database_down = False
