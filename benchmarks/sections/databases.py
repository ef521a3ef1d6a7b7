"""First requests and replays on MariaDB and SQLite."""

import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.client import expect
from benchmarks.guards import BASELINE, OURS, unprotected
from benchmarks.report import against_baseline, print_table
from benchmarks.timing import time_shapes
from tests.support.databases import MariaDB


def run(quick):
    seconds = 0.5 if quick else 4
    with MariaDB(durable=True) as server:
        compare("MariaDB", server.url(server.create_database()), seconds)
    with TemporaryDirectory() as directory:
        compare("SQLite in WAL mode", sqlite_url(directory, "wal"), seconds)
        compare("SQLite in its default journal mode", sqlite_url(directory, "delete"), seconds)


def sqlite_url(directory, journal_mode):
    path = Path(directory, f"{journal_mode}.db")
    with closing(sqlite3.connect(path)) as connection:
        (found,) = connection.execute(f"PRAGMA journal_mode = {journal_mode}").fetchone()
    expect("the journal mode", found, journal_mode)
    return f"sqlite:///{path}"


def compare(title, url, seconds):
    print(f"### {title}\n")
    times = time_shapes(url, {BASELINE: unprotected, **OURS}, seconds)
    print_table(
        [
            {"View": shape, "Guard": name} | against_baseline(found, times[shape, BASELINE])
            for (shape, name), found in times.items()
        ]
    )
