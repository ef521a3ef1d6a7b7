"""The hardware and the versions that the figures belong to."""

import os
import platform
import re
import sqlite3
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from benchmarks.report import print_table
from tests.support.databases import MariaDB, PostgreSQL
from tests.support.processes import children_of, find_program

LIBRARIES = ("Flask", "Flask-SQLAlchemy", "SQLAlchemy", "gunicorn")
DRIVERS = ("psycopg", "psycopg2-binary", "PyMySQL")
PEERS = ("idemkit", "asyncpg", "justonce", "Django", "dbos")


def proc_field(file, name):
    found = re.search(rf"^{name}\s*:\s*(.+)$", Path("/proc", file).read_text(), re.MULTILINE)
    return found and found[1]


def proc_mebibytes(file, name):
    return int(proc_field(file, name).removesuffix("kB")) / 1024


def cpu_seconds(*pids):
    """The time for which the threads of these processes and of their live children have run."""
    family = [*pids, *(child for pid in pids for child in children_of(pid))]
    nanoseconds = 0
    for pid in family:
        with suppress(OSError):  # It has just ended.
            threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
            nanoseconds += sum(int(thread.read_text().split()[0]) for thread in threads)
    return nanoseconds / 1e9


def print_machine():
    processor = proc_field("cpuinfo", "model name") or platform.machine()
    memory = proc_mebibytes("meminfo", "MemTotal") / 1024
    databases = [_server_version(server) for server in (PostgreSQL, MariaDB) if server.installed()]
    facts = {
        "Hardware": f"{processor}, {len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB",
        "Load average before the run": f"{os.getloadavg()[0]:.1f}",
        "System": f"{platform.system()} {platform.release()}, Python {platform.python_version()}",
        "Databases": ", ".join([*databases, f"SQLite {sqlite3.sqlite_version}"]),
        "Libraries": _versions(LIBRARIES),
        "Drivers": _versions(DRIVERS),
        "Peers": _versions(PEERS),
    }
    print_table([{"Part": part, "Measured on": fact} for part, fact in facts.items()])


def _server_version(server):
    banner = subprocess.check_output([find_program(server.programs[-1]), "--version"], text=True)
    number = re.search(r"\d+(\.\d+)+", banner)[0]
    return f"{server.__name__} {number}"


def _versions(packages):
    return ", ".join(f"{package} {version(package)}" for package in packages)
