"""The database goes away, just after one view's commit, and comes back."""

import sqlite3
from contextlib import closing, contextmanager

import pytest

from tests.faults.ledger import UNAVAILABLE, Ledger, Payment, is_replay, problem
from tests.support.databases import MariaDB, PostgreSQL


@contextmanager
def stopped(database):
    database.stop()
    yield
    database.start()


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield


def assert_service_survives(outage, url, directory):
    with Ledger(url, directory) as ledger, ledger.server(workers=2, preload=True) as server:
        done, committed, new, authenticated = (Payment(ledger, server) for _ in range(4))
        first_answer = done.send()
        unstored = committed.begin({"At-Commit": "hold"})
        committed.wait_for("hold")

        with outage:
            committed.release()
            refused = [done.begin(), new.begin(), authenticated.begin({"Authenticate": "yes"})]
            for answer in (future.result() for future in refused):
                assert problem(answer) == UNAVAILABLE
                assert answer.headers["Retry-After"].isdigit()
            # Its writes stand, so its caller is owed the response that cannot be stored yet.
            assert unstored.result().status_code == 201
        assert (done.runs, new.runs, authenticated.runs) == (1, 0, 0)

        stored_in_the_background = committed.retry()
        assert is_replay(stored_in_the_background)
        committed.assert_paid_once(unstored.result(), stored_in_the_background)
        done.assert_paid_once(first_answer)
        new.assert_paid_once(new.retry())
        authenticated.assert_paid_once(authenticated.retry())


@pytest.mark.parametrize("engine", [PostgreSQL, MariaDB])
def test_stopped_database_gives_503_until_it_is_back(engine, tmp_path):
    if not engine.installed():
        pytest.skip(f"{engine.__name__} is not installed")
    with engine(tmp_path) as database:
        url = database.url(database.create_database())
        assert_service_survives(stopped(database), url, tmp_path)


def test_locked_sqlite_file_gives_503_until_it_is_unlocked(tmp_path):
    path = tmp_path / "ledger.db"
    assert_service_survives(locked(path), f"sqlite:///{path}?timeout=1", tmp_path)
