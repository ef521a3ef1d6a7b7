"""Runs a throw-away gunicorn server."""

import signal
import sys
from pathlib import Path

from tests.support.processes import HOST, Server, children_of, free_port, wait_until

__all__ = ["Gunicorn", "free_port", "wait_until"]

PROJECT = Path(__file__).resolve().parents[2]

_CONFIG = """
from pathlib import Path

def post_worker_init(worker):
    Path(__file__).with_name(f"{worker.pid}.ready").touch()

# Servers that run side by side must not share one socket in the home directory.
control_socket_disable = True
"""


class Gunicorn(Server):
    """Serves `app`, such as "module:factory()", from the project's root.

    `env` adds to the environment, and `arguments` to gunicorn's command line.
    """

    working_directory = PROJECT
    parent_death_signal = signal.SIGQUIT  # On this signal, gunicorn stops its workers too.

    def __init__(
        self, app, *, env=None, workers=2, worker_class=None, threads=1, preload=False, arguments=()
    ):
        super().__init__()
        self.app = app
        self.env = dict(env or {})
        self.workers = workers
        self.url = f"http://{HOST}:{self.port}"
        self._config = self.directory / "gunicorn.conf.py"
        self._arguments = [
            f"--workers={workers}",
            f"--worker-class={worker_class or 'sync'}",  # gunicorn picks gthread if threads > 1
            f"--threads={threads}",
            *(["--preload"] if preload else []),
            *arguments,
        ]

    def prepare(self):
        self._config.write_text(_CONFIG)

    def command(self):
        return [
            *(sys.executable, "-m", "gunicorn"),
            f"--config={self._config}",
            f"--bind={HOST}:{self.port}",
            "--timeout=120",  # so that gunicorn does not kill a worker that a test has frozen
            *self._arguments,
            self.app,
        ]

    def ready(self):
        loaded = len(list(self.directory.glob("*.ready")))  # cheaper to poll than the processes
        return loaded >= self.workers and len(self.worker_pids()) >= self.workers

    def worker_pids(self):
        """Return the ids of the live workers that have loaded the app."""
        children = children_of(self.process.pid)
        return [pid for pid in children if (self.directory / f"{pid}.ready").exists()]

    def stop(self):
        # A graceful stop would wait for frozen workers and idle keep-alive connections.
        self.crash()
