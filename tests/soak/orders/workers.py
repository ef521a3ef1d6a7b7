"""The shop's processes that serve no requests, kept running as a supervisor would keep them."""

import signal
import sys
import threading
from contextlib import ExitStack, suppress

from tests.support.processes import Server
from tests.support.servers import PROJECT

THREADS = 4


class Daemon(Server):
    """A process that is its own only worker."""

    working_directory = PROJECT

    def __init__(self, env):
        super().__init__()
        self.env = env
        #: Whether it has ever ended for a reason that no fault explains.
        self.has_failed = False

    def prepare(self):
        if self.process and self.process.returncode != -signal.SIGKILL:
            self.has_failed = True

    def ready(self):
        return True

    def worker_pids(self):
        return [self.process.pid] if self.running else []

    def stop(self):
        self.crash()  # The ledger has been read by then, so nothing is gained by waiting.


class TaskWorker(Daemon):
    def command(self):
        flask = sys.executable, "-m", "flask", "--app=tests.soak.orders.app"
        return [*flask, "idem", "work", f"--threads={THREADS}"]


class Consumer(Daemon):
    def command(self):
        return [sys.executable, "-m", "tests.soak.orders.consumer"]


class Supervisor(ExitStack):
    def __init__(self, daemons):
        super().__init__()
        self._daemons = daemons
        self._is_closing = threading.Event()

    def start(self):
        for daemon in self._daemons:
            self.enter_context(daemon)
        thread = threading.Thread(target=self._restart_the_dead)
        thread.start()
        self.callback(thread.join)
        self.callback(self._is_closing.set)

    def _restart_the_dead(self):
        while not self._is_closing.wait(0.1):
            for daemon in self._daemons:
                with suppress(RuntimeError):  # It was killed again at once.
                    daemon.start()
