"""The tests' side of the ledger app: its servers, its callers and the truth in its tables."""

import json
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import requests
import sqlalchemy as sa

from tests.faults.app import AMOUNT, OPENING_BALANCE, Account, Entry, create_app, db, idem
from tests.support.processes import HOST, Server
from tests.support.servers import PROJECT, Gunicorn, wait_until

APP = "tests.faults.app:create_app()"
TIMEOUT = 30
#: For servers whose leases must run out during a test.
LEASE = 1.5

IN_PROGRESS = (409, "IDEMPOTENCY_KEY_IN_PROGRESS")
UNKNOWN = (409, "IDEMPOTENCY_OUTCOME_UNKNOWN")
UNAVAILABLE = (503, "IDEMPOTENCY_STORE_UNAVAILABLE")

reservations = db.metadata.tables["idempotency_reservations"]
records = db.metadata.tables["idempotency_records"]


class FlaskRun(Server):
    working_directory = PROJECT

    def __init__(self, app, *, env):
        super().__init__()
        self.app = app
        self.env = env
        self.url = f"http://{HOST}:{self.port}"

    def command(self):
        flask = (sys.executable, "-m", "flask", f"--app={self.app}")
        return [*flask, "run", f"--host={HOST}", f"--port={self.port}"]

    def ready(self):
        return "Running on" in self.log()


class Ledger:
    """A database with the app's tables, and a directory for the app's notes."""

    def __init__(self, url, directory):
        self.url = url
        self.directory = directory
        engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", pool_pre_ping=True)
        self.engine = engine.execution_options(idempotency_ignore=True)  # Views call it too.
        self.background = ThreadPoolExecutor(max_workers=24)

    def __enter__(self):
        db.metadata.create_all(self.engine)
        self._operators_app = create_app(**self.config())
        return self

    def __exit__(self, *exception):
        self.background.shutdown(cancel_futures=True)
        self.engine.dispose()
        close_app(self._operators_app)

    def config(self, **overrides):
        usual = {
            "SQLALCHEMY_DATABASE_URI": self.url,
            "NOTES": str(self.directory),
            "IDEMPOTENCY_SWEEP_SECONDS": 0,
        }
        return usual | overrides

    def server(self, kind=Gunicorn, *, config=None, **options):
        config = self.config(**config or {})
        env = {f"FLASK_{name}": json.dumps(value) for name, value in config.items()}
        return kind(APP, env=env, **options)

    def execute(self, statement):
        with self.engine.connect() as connection:
            result = connection.execute(statement)
            return result.scalars().all() if result.returns_rows else None

    def command(self, *arguments):
        """Run `flask idem ...`, and return what it prints."""
        result = self._operators_app.test_cli_runner().invoke(args=["idem", *arguments, "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.output)

    def open_account(self):
        account = uuid.uuid4().hex
        self.execute(sa.insert(Account).values(id=account, balance=OPENING_BALANCE))
        return account

    def notes(self, name):
        with suppress(FileNotFoundError):
            *whole_lines, _ = (self.directory / name).read_text().split("\n")
            return whole_lines
        return []

    def lapse_reservations(self):
        """Skip the wait for a dead or frozen worker's lease."""
        self.execute(reservations.update().values(expires_at=0))


class Payment:
    """One operation, with a key and an account of its own."""

    def __init__(self, ledger, server, view="plain", mode="default"):
        self.ledger = ledger
        self.server = server
        self.account = ledger.open_account()
        self.key = str(uuid.uuid4())
        self.path = f"/{mode}/{view}/{self.account}"

    def send(self, headers=None, **body):
        """Return the response, or None if the server died before it answered."""
        headers = {"Idempotency-Key": self.key} | (headers or {})
        broken_off = requests.ConnectionError, requests.exceptions.ChunkedEncodingError
        with requests.Session() as session, suppress(*broken_off):
            session.trust_env = False
            return session.post(
                self.server.url + self.path, headers=headers, timeout=TIMEOUT, **body
            )
        return None

    def send_and_wait(self):
        """Send, and wait until a server's only worker has done what it does after its answer."""
        response = self.send()
        with requests.Session() as session, suppress(requests.ConnectionError):
            session.trust_env = False
            session.get(f"{self.server.url}/nowhere", timeout=TIMEOUT)
        return response

    def begin(self, headers=None):
        """Send from another thread, and return the future response."""
        return self.ledger.background.submit(self.send, headers)

    def retry(self):
        """Send as a good client does: until the answer is final."""

        def final_answer():
            response = self.send()
            return None if response is None or "Retry-After" in response.headers else [response]

        return wait_until(final_answer, TIMEOUT)[0]

    def notes(self, event):
        return self.ledger.notes(f"{self.account}.{event}")

    def wait_for(self, event):
        """Return the id of the first process to which this happened."""
        return int(wait_until(lambda: self.notes(event))[0])

    def release(self):
        (self.ledger.directory / f"{self.account}.release").touch()

    @property
    def runs(self):
        return len(self.notes("run"))

    @property
    def receipts(self):
        return self.ledger.execute(sa.select(Entry.receipt).filter_by(account=self.account))

    @property
    def balance(self):
        return self.ledger.execute(sa.select(Account.balance).filter_by(id=self.account))[0]

    @property
    def cases(self):
        return [case for case in self.ledger.command("cases") if case["caller"] == [self.account]]

    def assert_is_a_case(self, *answers):
        """The answers and one more say so, and none invites a retry. Returns the listed case."""
        runs, receipts = self.runs, self.receipts
        for answer in (*answers, self.send()):
            assert problem(answer) == UNKNOWN
            assert answer.json()["retryable"] is False
            assert "Retry-After" not in answer.headers
        assert (self.runs, self.receipts) == (runs, receipts)
        assert self.balance == OPENING_BALANCE - AMOUNT * len(receipts)
        (case,) = self.cases
        return case

    def assert_paid_once(self, *answers):
        """The answers and one more replay agree, and the ledger holds just what they say."""
        replay = self.send()
        assert is_replay(replay), replay.text
        for answer in answers:
            assert (answer.status_code, answer.text) == (201, replay.text)
        receipts = replay.json()["receipts"]
        assert sorted(self.receipts) == sorted(receipts)
        assert self.balance == OPENING_BALANCE - AMOUNT * len(receipts)
        assert self.cases == []

    def assert_outlasts_its_lease(self, spot):
        """Duplicates are answered while the view is held, so none can have hung on its locks."""
        slow = self.begin({spot: "hold"})
        self.wait_for("hold")
        time.sleep(LEASE * 1.2)  # The passing of time is what is tested.
        duplicates = [problem(self.send()) for _ in range(2)]
        self.release()
        assert duplicates == [IN_PROGRESS, IN_PROGRESS]
        self.assert_paid_once(slow.result())
        assert self.runs == 1


def close_app(app):
    idem.close(app)
    with app.app_context():
        db.engine.dispose()


def is_replay(response):
    return response.headers.get("Idempotent-Replayed") == "true"


def problem(response):
    is_problem = response.headers["Content-Type"] == "application/problem+json"
    return response.status_code, response.json()["code"] if is_problem else response.text


def on(*databases):
    """Run a test, or a module, on each of these databases."""
    return pytest.mark.parametrize("backend", databases, indirect=True)


in_both_modes = pytest.mark.parametrize("mode", ["default", "atomic"])
