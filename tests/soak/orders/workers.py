"""``flask idem work`` processes, kept running as a supervisor would keep them."""

import sys
import threading
from contextlib import ExitStack, suppress

from tests.support.processes import Server
from tests.support.servers import PROJECT

TASK_WORKERS = 2
THREADS = 2


class TaskWorker(Server):
    working_directory = PROJECT

    def __init__(self, env):
        super().__init__()
        self.env = env

    def command(self):
        flask = sys.executable, "-m", "flask", "--app=tests.soak.orders.app"
        return [*flask, "idem", "work", f"--threads={THREADS}"]

    def ready(self):
        return True


class Supervisor(ExitStack):
    def __init__(self, env):
        super().__init__()
        self.workers = []
        #: Every process that `worker_pids` has named, dead or alive.
        self.pids = set()
        self._env = env
        self._is_closing = threading.Event()

    def start(self):
        self.workers = [self.enter_context(TaskWorker(self._env)) for _ in range(TASK_WORKERS)]
        thread = threading.Thread(target=self._restart_the_dead)
        thread.start()
        self.callback(thread.join)
        self.callback(self._is_closing.set)

    def worker_pids(self):
        pids = [worker.process.pid for worker in self.workers if worker.running]
        self.pids.update(pids)
        return pids

    def _restart_the_dead(self):
        while not self._is_closing.wait(0.1):
            for worker in self.workers:
                with suppress(RuntimeError):  # It was killed again at once.
                    worker.start()
