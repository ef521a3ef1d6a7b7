"""The deployments that the soak runs on. Each starts its own durable servers, on loopback."""

import subprocess
import tempfile
from contextlib import ExitStack
from itertools import cycle

from tests.support.clusters import GaleraNode, PgBouncer, ReplicatedPostgreSQL
from tests.support.databases import MariaDB, MySQL, PostgreSQL
from tests.support.processes import HOST, find_program
from tests.support.proxy import Proxy

APP_SERVERS = 3
WORKERS = 2
THREADS = 4
MYSQL_DRIVERS = ("pymysql", "mysqldb")


class Setup(ExitStack):
    """Entering starts the database. `server` below is the number of an app server."""

    needs = ()
    drivers = ("psycopg", "psycopg2")
    can_crash = True
    has_one_address = True
    #: Whether a busy file or a lagging node refuses requests, and overlaps them, with no fault.
    is_contended = False
    is_pool_shared = False
    #: Whether an insert that the database ignores cannot be told from a write.
    counts_ignored_inserts = False
    url = None

    @classmethod
    def installed(cls):
        return all(engine.installed() for engine in cls.needs)

    def start(self):
        raise NotImplementedError

    def crash_and_recover(self, server):
        """Kill what `server` stores its data in, and return when all is whole again."""
        raise NotImplementedError

    def url_for(self, server):
        return self.url

    def connect_arguments(self, driver):
        # Or PyMySQL spends 30 ms of processor time on each connection, for TLS that is not offered.
        return {"ssl_disabled": True} if driver == "pymysql" else {}

    def environment(self, server):
        return {}

    def ledger_urls(self):
        return [self.url]


class SQLiteFile(Setup):
    can_crash = False  # the workers are the database, and they are killed anyway
    drivers = ("pysqlite",)
    has_one_address = False
    is_contended = True

    def start(self):
        directory = self.enter_context(tempfile.TemporaryDirectory(prefix="flask-idem-sqlite-"))
        self.url = f"sqlite:///{directory}/soak.db"


class OneServer(Setup):
    def start(self):
        self.database = self.enter_context(self.needs[0](durable=True))
        self.name = self.database.create_database()
        self.url = self.database.url(self.name)

    def crash_and_recover(self, server):
        self.database.crash()
        self.database.start()


class OnePostgreSQL(OneServer):
    needs = (PostgreSQL,)


class OneMariaDB(OneServer):
    needs = (MariaDB,)
    drivers = MYSQL_DRIVERS
    counts_ignored_inserts = True


class OneMySQL(OneMariaDB):
    needs = (MySQL,)


class BehindPgBouncer(OneServer):
    needs = (PostgreSQL, PgBouncer)
    is_pool_shared = True

    def start(self):
        super().start()
        pool_size = APP_SERVERS * WORKERS * THREADS // 3
        bouncer = self.enter_context(PgBouncer(self.database, pool_size=pool_size))
        self.url = bouncer.url(self.name)
        self._victims = cycle([self.database, bouncer])

    def crash_and_recover(self, server):
        victim = next(self._victims)
        victim.crash()
        victim.start()

    def connect_arguments(self, driver):
        # PgBouncer before 1.21 cannot carry prepared statements from one transaction to the next.
        return {"prepare_threshold": None} if driver == "psycopg" else {}

    def ledger_urls(self):
        return [self.database.url(self.name)]


class Failover(Setup):
    needs = (ReplicatedPostgreSQL,)
    has_one_address = False

    def start(self):
        self.primary = self.enter_context(ReplicatedPostgreSQL())
        self.standby = ReplicatedPostgreSQL()
        self.push(self.standby)
        self.standby.follow(self.primary)
        hosts = "&".join(f"host={HOST}:{node.port}" for node in (self.primary, self.standby))
        self.url = (
            f"postgresql+psycopg://{self.primary.superuser}@/{self.primary.create_database()}"
            f"?{hosts}&target_session_attrs=read-write"
        )

    def crash_and_recover(self, server):
        self.primary.crash()
        self.standby.promote()
        self.primary, self.standby = self.standby, self.primary
        self.standby.follow(self.primary)


class Demotion(Setup):
    """A failover behind one address. The old primary stays up, read-only, until the next one."""

    needs = (ReplicatedPostgreSQL,)

    def start(self):
        self.nodes = primary, standby, _ = [self.push(ReplicatedPostgreSQL()) for _ in range(3)]
        standby.follow(primary.start())
        self.name = primary.create_database()
        self.address = self.enter_context(Proxy(primary.url(self.name)))
        self.url = self.address.url

    def crash_and_recover(self, server):
        primary, standby, spare = self.nodes
        spare.crash()
        primary.demote()
        standby.promote()
        spare.follow(standby)
        self.address.redirect(standby.url(self.name))
        self.nodes = standby, spare, primary


class Galera(Setup):
    """Each app server writes to a node of its own."""

    needs = (GaleraNode,)
    drivers = MYSQL_DRIVERS
    is_contended = True
    counts_ignored_inserts = True

    def start(self):
        self.nodes = []
        for _ in range(APP_SERVERS):
            node = GaleraNode()
            self.push(node)
            node.join(self.nodes)
            self.nodes.append(node)
        self.name = self.nodes[0].create_database()
        self.url = self.nodes[0].url(self.name)

    def crash_and_recover(self, server):
        victim = self.nodes[server]
        victim.crash()
        victim.join([node for node in self.nodes if node is not victim])

    def url_for(self, server):
        return self.nodes[server].url(self.name)

    def ledger_urls(self):
        caught_up = "init_command=SET+wsrep_sync_wait%3D1"
        return [f"{node.url(self.name)}?{caught_up}" for node in self.nodes]


class SkewedClocks(OnePostgreSQL):
    """One app server is an hour behind the database, and one an hour ahead."""

    OFFSETS = ("-1h", "+0", "+1h")

    @classmethod
    def installed(cls):
        return super().installed() and bool(find_program("faketime"))

    def environment(self, server):
        show_library = [find_program("faketime"), "-m", "-f", "+0", "printenv", "LD_PRELOAD"]
        return {
            "LD_PRELOAD": subprocess.check_output(show_library, text=True).strip(),
            "FAKETIME": self.OFFSETS[server],
            # A wrong wall clock changes neither the monotonic clock nor gunicorn's heartbeat file.
            "DONT_FAKE_MONOTONIC": 1,
            "NO_FAKE_STAT": 1,
            "FAKE_UTIME": 0,
        }


SETUPS = {
    "postgresql": OnePostgreSQL,
    "mariadb": OneMariaDB,
    "mysql": OneMySQL,
    "sqlite": SQLiteFile,
    "pgbouncer": BehindPgBouncer,
    "failover": Failover,
    "demotion": Demotion,
    "galera": Galera,
    "skewed-clocks": SkewedClocks,
}
