"""Runs throw-away PostgreSQL, MariaDB and MySQL servers from the installed programs."""

import signal
import uuid
from pathlib import Path

import sqlalchemy as sa

from tests.support.processes import HOST, Server, find_program

MAX_CONNECTIONS = 300


class Database(Server):
    """A throw-away database server.

    Unless it is `durable`, it skips fsync for speed. `settings` adds to the server's options.
    """

    refuses_root = True
    dialect = default_driver = superuser = system_database = None
    creation_options = ""

    def __init__(self, directory=None, *, durable=False, settings=None):
        super().__init__(directory)
        self.durable = durable
        self.settings = dict(settings or {})
        self.data = self.directory / "data"

    def url(self, name, driver=None):
        scheme = f"{self.dialect}+{driver or self.default_driver}"
        return f"{scheme}://{self.superuser}@{HOST}:{self.port}/{name}"

    def execute(self, statement, database=None):
        """Run one statement on a connection of its own, and return its rows."""
        engine = sa.create_engine(
            self.url(database or self.system_database),
            poolclass=sa.NullPool,
            isolation_level="AUTOCOMMIT",
            connect_args={"connect_timeout": 10},
            execution_options={"idempotency_ignore": True},  # A test may call this from a view.
        )
        with engine.connect() as connection:
            result = connection.execute(sa.text(statement))
            return result.all() if result.returns_rows else []

    def create_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} {self.creation_options}")
        return name

    def ready(self):
        try:
            return bool(self.execute("SELECT 1"))
        except sa.exc.DBAPIError:
            return False

    def _options(self, usual, fast):
        settings = usual | ({} if self.durable else fast) | self.settings
        return [f"--{name}={value}" for name, value in settings.items()]


class PostgreSQL(Database):
    programs = ("initdb", "postgres")
    stop_signal = signal.SIGINT  # SIGTERM would wait for the clients to leave
    dialect = "postgresql"
    default_driver = "psycopg"
    superuser = "postgres"
    system_database = "postgres"

    @property
    def creation_options(self):
        return "" if self.durable else "STRATEGY FILE_COPY"  # twice as fast, with no fsync

    def prepare(self):
        if not self.data.exists():
            self.run(
                "initdb",
                f"--pgdata={self.data}",
                f"--username={self.superuser}",
                *("--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"),
            )

    def command(self):
        usual = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": MAX_CONNECTIONS,
            "dynamic_shared_memory_type": "mmap",  # a crash leaves nothing in /dev/shm
        }
        fast = {"fsync": "off", "full_page_writes": "off"}
        return [find_program("postgres"), "-D", self.data, *self._options(usual, fast)]


class MariaDB(Database):
    programs = ("mariadb-install-db", "mariadbd")
    dialect = "mysql"
    default_driver = "pymysql"
    superuser = "root"
    system_database = "mysql"

    def prepare(self):
        if not self.data.exists():
            self.run(
                "mariadb-install-db",
                *self._storage_options(),
                *("--auth-root-authentication-method=normal", "--skip-test-db"),
                "--debug-no-sync",
            )

    def command(self):
        usual = {
            "bind_address": HOST,
            "port": self.port,
            "socket": "mariadb.sock",  # relative, since a socket's path must be short
            "max_connections": MAX_CONNECTIONS,
            "character_set_server": "utf8mb4",
        }
        fast = {"innodb_flush_log_at_trx_commit": 2, "debug_no_sync": 1}
        return [find_program("mariadbd"), *self._storage_options(), *self._options(usual, fast)]

    def _storage_options(self):
        # A starting server deletes the temporary tables that it finds, so each has its own tmpdir.
        return ["--no-defaults", f"--datadir={self.data}", f"--tmpdir={self.directory}"]


class MySQL(Database):
    programs = ("mysqld",)
    dialect = "mysql"
    default_driver = "pymysql"
    superuser = "root"
    system_database = "mysql"

    @classmethod
    def installed(cls):
        # MariaDB installs a link of the same name.
        return super().installed() and Path(find_program("mysqld")).resolve().name != "mariadbd"

    def prepare(self):
        if not self.data.exists():
            self.run("mysqld", *self._storage_options(), "--initialize-insecure")

    def command(self):
        usual = {
            "bind_address": HOST,
            "port": self.port,
            "socket": "mysql.sock",
            "mysqlx": "OFF",  # a second protocol, on a fixed port
            "max_connections": MAX_CONNECTIONS,
            "tls_version": "",  # so that a proxy can read what passes
            # As on MariaDB, allow functions that write, and MyISAM tables in a transaction.
            "log_bin_trust_function_creators": "ON",
            "gtid_mode": "OFF",
            "enforce_gtid_consistency": "OFF",
        }
        fast = {"innodb_flush_log_at_trx_commit": 2, "sync_binlog": 0}
        return [find_program("mysqld"), *self._storage_options(), *self._options(usual, fast)]

    def _storage_options(self):
        return ["--no-defaults", f"--datadir={self.data}", f"--tmpdir={self.directory}"]
