"""Provides `Bank`, a small app to which each test adds its own views, and helpers for requests."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import sqlalchemy as sa
from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, idempotent
from tests.support.plain_db import Forwarding, PlainDb

KEY = "0123456789abcdef"
BODY = {"amount": 5}
EVERYWHERE = ("memory", "sqlite", "postgresql", "psycopg2", "mariadb")
#: One driver for each database. SQLite is in a file, so that a second connection can read it.
THREE = ("sqlite", "postgresql", "mariadb")
UNKNOWN = (409, "IDEMPOTENCY_OUTCOME_UNKNOWN")
IN_PROGRESS = (409, "IDEMPOTENCY_KEY_IN_PROGRESS")
UNAVAILABLE = (503, "IDEMPOTENCY_STORE_UNAVAILABLE")
SERVERS = ("postgresql", "psycopg2", "mariadb")


def caller():
    return request.headers.get("Caller")


class Bank:
    """A Flask app with the extension and one `payment` table.

    The `Caller` header is the scope, and `config` adds to the app's settings. The sweep and the
    polling for tasks are off by default. `runs` counts the calls of views added by `route`.
    `sessions` is "db" for Flask-SQLAlchemy, or else a kind of `PlainDb`.
    """

    #: Reading a response to its end waits until it is stored, as a test of our tables needs.
    reads_responses = True

    def __init__(self, url, *, sessions="db", create_tables=True, session_options=None, **config):
        self.app = Flask(__name__)
        self.app.config.update(
            {"SQLALCHEMY_DATABASE_URI": url, "TESTING": True, "IDEMPOTENCY_SWEEP_SECONDS": 0}
        )
        self.app.config.update({"IDEMPOTENCY_POLL_SECONDS": 0} | config)
        if sessions == "db":
            self.db = db = SQLAlchemy(self.app, session_options=session_options)
            self.idem = Idempotency(db, scope=caller, app=self.app)
        else:
            self.db = db = PlainDb(self.app, sessions, session_options)
            self.idem = Idempotency(db.factory, metadata=db.metadata, scope=caller, app=self.app)
        self.sessions = sessions
        is_ours = sessions == "sessionmaker"
        self.session = Forwarding(lambda: self.idem.session) if is_ours else self.idem.session

        class Payment(db.Model):
            __tablename__ = "payment"
            id = sa.Column(sa.Integer, primary_key=True)
            amount = sa.Column(sa.Integer, nullable=False)
            reference = sa.Column(sa.String(20), unique=True)

        if sessions != "db":
            type.__setattr__(Payment, "query", Forwarding(lambda: self.session.query(Payment)))
        self.Payment = Payment
        with self.app.app_context():
            self.engines = dict(db.engines)
            self.engine = db.engine
            if create_tables:
                db.create_all()
        self.runs = 0

    def close(self):
        self.idem.close(self.app)
        for engine in self.engines.values():
            engine.dispose()

    def route(self, path="/pay", **options):
        """Register a view under `@idempotent`, and count its runs."""

        def register(view):
            def counted(**arguments):
                self.runs += 1
                return view(**arguments)

            self.app.add_url_rule(
                path, path, idempotent(**options)(counted), methods=["POST", "PUT"]
            )
            return view

        return register

    def plain_route(self, path="/plain"):
        """Register a view with no guard."""
        return self.app.post(path, endpoint=path)

    def run(self, statement):
        """Run SQL in the app's session, as a view would."""
        return self.session.execute(sa.text(statement))

    def task(self, function=None, /, **options):
        """Declare a task, and create the table that the first one adds."""
        if function is None:
            return partial(self.task, **options)
        task = self.idem.task(function, **options)
        self.db.metadata.create_all(self.engine)
        return task

    def serve_a_request(self):
        """Serve any request, after which this process runs tasks in the background."""
        self.app.test_client().get("/")

    def work(self):
        """Run the tasks that are due, and return how many finished and how many failed."""
        result = self.cli("work", "--once", "--json", catch_exceptions=False)
        return tuple(json.loads(result.stdout).values())

    def add(self, amount=5, **columns):
        """Add a payment to the session, without committing it."""
        payment = self.Payment(amount=amount, **columns)
        self.session.add(payment)
        return payment

    def pay(self, amount=5):
        """Commit a payment and answer 201. Most tests use this as their view."""
        payment = self.add(amount)
        self.session.commit()
        return {"id": payment.id}, 201

    def post(self, path="/pay", *, key=KEY, caller="ann", headers=(), method="POST", **body):
        """Send a request from a new client. A `key` or `caller` of `None` omits that header."""
        sent = {"Idempotency-Key": key, "Caller": caller}
        headers = [*((name, value) for name, value in sent.items() if value is not None), *headers]
        client = self.app.test_client()
        response = client.open(path, method=method, headers=headers, **(body or {"json": BODY}))
        if self.reads_responses and "Content-Length" in response.headers:
            response.get_data()
        return response

    def sql(self, statement, **parameters):
        """Run and commit SQL outside the app's session, and return any rows."""
        with self.engine.begin() as connection:
            result = connection.execute(sa.text(statement), parameters)
            return result.all() if result.returns_rows else None

    def amounts(self):
        """Return the amounts of the committed payments, in the order of their ids."""
        return [amount for (amount,) in self.sql("SELECT amount FROM payment ORDER BY id")]

    def count(self, table):
        """Count the rows of one of our tables, such as "records" or "reservations"."""
        return self.sql(f"SELECT count(*) FROM idempotency_{table}")[0][0]

    def markers(self):
        """List the files that stand for records beside a SQLite database."""
        return list(Path(f"{self.engine.url.database}-idempotency").glob("*"))

    def cases(self):
        return json.loads(self.cli("cases", "--json").stdout)

    def stored_bytes(self):
        """Return the contents of the records and reservations, so that a test can search them."""
        rows = [*self.sql("SELECT * FROM idempotency_records")]
        rows += self.sql("SELECT * FROM idempotency_reservations")
        cells = (cell for row in rows for cell in row)
        return b" ".join(
            bytes(cell) if isinstance(cell, bytes | memoryview) else str(cell).encode()
            for cell in cells
        )

    def lapse_reservations(self):
        self.sql("UPDATE idempotency_reservations SET expires_at = 0")

    def add_expired_records(self, count):
        rest = {
            "state": "done",
            "revision": 1,
            "fingerprint": bytes(32),
            "route": "",
            "payload": b"",
        }
        rows = [
            {"id": n.to_bytes(32), "written_at": 0, "expires_at": n} | rest for n in range(count)
        ]
        with self.engine.begin() as connection:
            connection.execute(sa.insert(self.db.metadata.tables["idempotency_records"]), rows)

    def cli(self, *arguments, **options):
        return self.app.test_cli_runner().invoke(args=["idem", *arguments], **options)


def create_app(url):
    return Bank(url).app


class Gate:
    """Pauses the first view that calls `wait`, so that a test can act while that view runs."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()

    def wait(self):
        if not self._reached.is_set():
            self._reached.set()
            assert self._opened.wait(30)

    def open(self):
        self._opened.set()

    @contextmanager
    def holding(self, send):
        """Call `send` in a thread, and run the block while its view is paused in `wait`.

        This yields the future of `send`, which finishes after the block.
        """
        with ThreadPoolExecutor(1) as pool:
            held = pool.submit(send)
            held.add_done_callback(lambda _: self._reached.set())
            try:
                assert self._reached.wait(30)
                assert not held.done(), held.result()
                yield held
            finally:
                self.open()


def in_parallel(function, count):
    """Call `function(number)` in `count` threads that start together, and return the results."""
    barrier = threading.Barrier(count)

    def run(number):
        barrier.wait()
        return function(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def is_replay(response):
    return response.headers.get("Idempotent-Replayed") == "true"


def problem(response):
    """Return an error response's status and code, in either JSON error format."""
    return response.status_code, response.json.get("code") or response.json["error"]["code"]


def ignoring_result(function):
    """Wrap a function as a `before_request` hook, where a result would answer the request."""

    def hook():
        function()

    return hook
