"""What both soaks stand on: a database, a network, app servers, and a crowd of clients."""

import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from tests.soak.plan import ATOMIC, DATABASE, DEFAULT, FAULT_DECK, NETWORK_FAULTS
from tests.soak.setups import SETUPS, THREADS, WORKERS
from tests.soak.timeouts import timeout_arguments
from tests.support.proxy import Proxy
from tests.support.servers import Gunicorn


@dataclass(frozen=True)
class Conditions:
    setup: str
    operations: int
    seed: int = 1
    mode: str = DEFAULT
    deck: tuple = FAULT_DECK
    fault_every: int = 50
    clients: int = 16
    lease: int = 1
    driver: str | None = None
    gevent: bool = False
    sabotaged: str | None = None
    logs: Path | None = None

    @property
    def has_network_faults(self):
        return any(kind in NETWORK_FAULTS for kind in self.deck)


@contextmanager
def staged(conditions):
    with SETUPS[conditions.setup]() as setup, Stage(conditions, setup) as stage:
        setup.start()
        yield stage


class Stage(ExitStack):
    def __init__(self, conditions, setup):
        super().__init__()
        self.conditions = conditions
        self.setup = setup
        self.deck = [kind for kind in conditions.deck if setup.can_crash or kind != DATABASE]
        #: Each server's own way to the database, if the network is to fail.
        self.proxies = []
        self._started = time.monotonic()

    @property
    def seconds(self):
        return time.monotonic() - self._started

    def plan(self, make_plan, *more):
        """Return the operations that `make_plan` deals under these conditions."""
        given = self.conditions
        return make_plan(given.operations, given.seed, given.fault_every, self.deck, *more)

    def directory(self, name):
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix=f"flask-idem-{name}-")))

    def environment(self, server):
        """Return the settings for the server of this number. Ask once for each, in order."""
        conditions = self.conditions
        url = sa.make_url(self.setup.url_for(server))
        if conditions.driver:
            url = url.set(drivername=f"{url.get_backend_name()}+{conditions.driver}")
        arguments = self.setup.connect_arguments(url.get_driver_name())
        if conditions.has_network_faults:
            self.proxies.append(self.enter_context(Proxy(url)))
            url = sa.make_url(self.proxies[-1].url)
            arguments |= timeout_arguments(url.get_driver_name(), conditions.lease)
        return self.setup.environment(server) | {
            "FLASK_SQLALCHEMY_DATABASE_URI": url.render_as_string(hide_password=False),
            "FLASK_SQLALCHEMY_ENGINE_OPTIONS": json.dumps({"connect_args": arguments}),
            "FLASK_IDEMPOTENCY_ATOMIC": json.dumps(conditions.mode == ATOMIC),
            "FLASK_IDEMPOTENCY_LEASE_SECONDS": conditions.lease,
            "FLASK_IDEMPOTENCY_SWEEP_SECONDS": 5,
            "FLASK_WATCHDOG_SECONDS": conditions.lease if conditions.has_network_faults else 0,
            "FLASK_SABOTAGED": conditions.sabotaged or "",
        }

    def app_servers(self, module, environments):
        # gevent must patch the standard library before the app is imported.
        threaded = {"threads": THREADS, "preload": True}
        options = {"worker_class": "gevent"} if self.conditions.gevent else threaded
        app = f"{module}:create_app()"
        servers = [Gunicorn(app, env=env, workers=WORKERS, **options) for env in environments]
        for server in servers:
            self.push(server)
        self.keep_logs(servers)
        self.for_each(servers, Gunicorn.start)
        return servers

    def keep_logs(self, servers):
        for number, server in enumerate(servers if self.conditions.logs else ()):
            copy = self.conditions.logs / f"{type(server).__name__}-{number}.log"
            self.callback(shutil.copy, server.log_file, copy)

    def for_each(self, items, action, progress=lambda: None):
        with ThreadPoolExecutor(self.conditions.clients) as pool:
            for _ in pool.map(action, items):
                progress()
