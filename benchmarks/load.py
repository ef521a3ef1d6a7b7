"""Load over HTTP: gunicorn serves the ledger and wrk sends it payments under new keys."""

import json
import signal
import subprocess
import uuid
from pathlib import Path
from typing import NamedTuple

from benchmarks.client import WrongResult, expect, payment
from benchmarks.ledger import count_entries, create_app
from benchmarks.peer_guards import CONTENDERS
from tests.support.servers import Gunicorn

WORKERS = 4
CONNECTIONS = 8
SCRIPT = Path(__file__).with_suffix(".lua")


class Load(NamedTuple):
    caller: str
    requests: int
    failed: int
    seconds: float
    p50: float
    p99: float

    @property
    def rate(self):
        return self.requests / self.seconds


def contender_app(url, name, config):
    return create_app(url, CONTENDERS[name], **config)


class LedgerServer(Gunicorn):
    def __init__(self, database_url, contender, factory=contender_app, workers=WORKERS, **config):
        call = f"{factory.__name__}({database_url!r}, {contender!r}, {config!r})"
        super().__init__(f"{factory.__module__}:{call}", workers=workers, preload=True)
        self.database_url = database_url

    def load(self, view, seconds, until=None):
        self.check(load := self.send(view, seconds, until))
        return load

    def send(self, view, seconds, until=None):
        """Keep every connection busy for `seconds`, or until the function `until` returns."""
        caller = uuid.uuid4().hex
        command = [
            *("wrk", "--threads=1", f"--connections={CONNECTIONS}", f"--script={SCRIPT}"),
            *("--duration", f"{seconds}s", "--timeout", "30s", f"{self.url}/{view.__name__}"),
            *("--", caller, payment(caller)),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            if until:
                try:
                    until()
                finally:
                    wrk.send_signal(signal.SIGINT)  # wrk stops, and reports as usual
            output = wrk.stdout.read()
        expect("wrk's exit status", wrk.returncode, 0)
        return Load(caller, **json.loads(output.splitlines()[-1]))

    def rate(self, view, seconds):
        return self.load(view, seconds).rate

    def check(self, load):
        if load.failed or not load.requests:
            raise WrongResult(f"{load}\n{self.log()[-4000:]}")
        # wrk leaves without the answers to its last requests, one for each connection.
        rows = count_entries(self.database_url, load.caller)
        if not load.requests <= rows <= load.requests + CONNECTIONS:
            raise WrongResult(f"{rows} ledger rows for {load.requests} answers")
