"""A server that lacks what our statements need is refused by name, before any view runs."""

import sqlite3

import pytest

from flask_idem import UsageError
from tests.support.bank import Bank
from tests.support.databases import MariaDB


@pytest.mark.mariadb_only
@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("5.7.19-log", r"MySQL 8\.0\.1 or later, and this is 5\.7\.19"),
        ("10.5.29-MariaDB", r"MariaDB 10\.6 or later, and this is 10\.5\.29"),
    ],
)
def test_a_server_without_skip_locked(mariadb, version, message):
    with MariaDB(settings={"version": version}) as server:
        bank = Bank(server.url(server.create_database()))
        bank.route()(bank.pay)
        bank.plain_route()(bank.pay)
        for _ in range(2):
            with pytest.raises(UsageError, match=message):
                bank.post()
        assert (bank.runs, bank.post("/plain").status_code) == (0, 201)
        bank.close()


@pytest.mark.databases("postgresql")
def test_postgresql_9(bank):
    bank.engine.dialect.server_version_info = (9, 6, 24)
    bank.route()(bank.pay)
    with pytest.raises(UsageError, match=r"PostgreSQL 10 or later, and this is 9\.6\.24"):
        bank.post()


@pytest.mark.databases("sqlite")
def test_sqlite_without_upserts(make_bank, monkeypatch):
    monkeypatch.setattr(sqlite3.dbapi2, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(UsageError, match=r"SQLite 3\.24 or later, and this is 3\.22\.0"):
        make_bank()
