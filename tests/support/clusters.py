"""Runs PgBouncer, replicated PostgreSQL and Galera nodes for tests, all on loopback."""

import shutil
import socket
from pathlib import Path

import sqlalchemy as sa

from tests.support.databases import MAX_CONNECTIONS, MariaDB, PostgreSQL
from tests.support.processes import HOST, Server, find_program, free_port, wait_until


class PgBouncer(Server):
    """Pools the connections to `postgresql` in transaction mode."""

    programs = ("pgbouncer",)
    refuses_root = True

    def __init__(self, postgresql, *, pool_size, most_clients=MAX_CONNECTIONS):
        super().__init__()
        self._postgresql = postgresql
        self._config = self.directory / "pgbouncer.ini"
        self._config.write_text(
            f"[databases]\n"
            f"* = host={HOST} port={postgresql.port} user={postgresql.superuser}\n"
            f"[pgbouncer]\n"
            f"listen_addr = {HOST}\n"
            f"listen_port = {self.port}\n"
            f"unix_socket_dir =\n"
            f"auth_type = any\n"
            f"pool_mode = transaction\n"
            f"default_pool_size = {pool_size}\n"
            f"max_client_conn = {most_clients}\n"
            f"server_login_retry = 1\n"
        )
        self._config.chmod(0o644)

    def url(self, name):
        return str(sa.make_url(self._postgresql.url(name)).set(port=self.port))

    def command(self):
        return [find_program("pgbouncer"), self._config]

    def ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


class ReplicatedPostgreSQL(PostgreSQL):
    """A primary or its standby. The primary confirms a commit only once the standby has it."""

    programs = (*PostgreSQL.programs, "pg_basebackup")

    def __init__(self):
        super().__init__(durable=True, settings={"synchronous_standby_names": "standby"})

    def follow(self, primary):
        """Discard this server's data, and start as the synchronous standby of `primary`."""
        shutil.rmtree(self.data, ignore_errors=True)
        self.run(
            "pg_basebackup",
            f"--dbname=host={HOST} port={primary.port} user={self.superuser}"
            " application_name=standby",
            f"--pgdata={self.data}",
            *("--write-recovery-conf", "--checkpoint=fast", "--no-sync"),
        )
        self.start()
        in_step = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
        wait_until(lambda: primary.execute(in_step))

    def promote(self):
        self.execute("SELECT pg_promote()")

    def demote(self):
        """Refuse every write from now on, and keep the idle connections."""
        self.execute("ALTER SYSTEM SET default_transaction_read_only = on")
        self.execute("SELECT pg_reload_conf()")
        wait_until(lambda: self.execute("SHOW transaction_read_only") == [("on",)])
        self.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE xact_start IS NOT NULL"
            " AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )


class GaleraNode(MariaDB):
    """A MariaDB server that is one member of a Galera cluster."""

    programs = (*MariaDB.programs, "wsrep_sst_rsync", "rsync", "lsof")
    provider = Path("/usr/lib/galera/libgalera_smm.so")

    def __init__(self):
        super().__init__(durable=True)
        self.address = f"{HOST}:{free_port()}"
        provider_options = {
            "gmcast.listen_addr": f"tcp://{self.address}",
            "ist.recv_addr": f"{HOST}:{free_port()}",
            "ist.recv_bind": HOST,
        }
        self.settings = {
            "binlog_format": "ROW",
            "innodb_autoinc_lock_mode": 2,
            "wsrep_on": "ON",
            "wsrep_provider": self.provider,
            "wsrep_provider_options": ";".join(map("=".join, provider_options.items())),
            "wsrep_node_name": f"node{self.port}",
            "wsrep_node_address": self.address,
            "wsrep_sst_method": "rsync",
            "wsrep_sst_receive_address": f"{HOST}:{free_port()}",
        }

    @classmethod
    def installed(cls):
        return super().installed() and cls.provider.exists()

    def join(self, peers):
        """Start as a member of the cluster of `peers`. With none, found a new cluster."""
        addresses = ",".join(peer.address for peer in peers)
        self.settings["wsrep_cluster_address"] = f"gcomm://{addresses}"
        self.start()

    def ready(self):
        state = "SHOW STATUS LIKE 'wsrep_local_state_comment'"
        return super().ready() and self.execute(state)[0][1] == "Synced"
