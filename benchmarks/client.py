"""Times requests through an app's WSGI callable, and checks every answer off the clock."""

import json
import random
import time
import uuid
from io import BytesIO
from urllib.parse import urlencode

from werkzeug.datastructures import Headers
from werkzeug.test import create_environ

from benchmarks.ledger import count_entries
from flask_idem.forms import idempotency_field

JSON = "application/json"


class WrongResult(Exception):
    """What was measured did not behave as it should, so its time means nothing."""


def expect(what, found, wanted):
    if found != wanted:
        raise WrongResult(f"{what}: found {found!r}, wanted {wanted!r}")


def payment(key, amount=1250):
    """A JSON body of about 200 bytes. It repeats the key, where WALLET looks for it."""
    fields = {
        "operationId": key,
        "amount": amount,
        "currency": "EUR",
        "recipient": {"account": "acct-000042", "country": "PT"},
        "note": "Invoice 1042, second instalment",
    }
    return json.dumps(fields).encode()


class Seconds(float):
    """The time to the response's last byte. `worker` is the time until the worker is free."""

    worker: float


def call(app, environ):
    """Return the `Seconds` that one request took, then its status, headers and body."""
    head, body = [], []
    started = time.perf_counter()
    chunks = app(environ, lambda status, headers: head.extend((status, headers)))
    last_byte = None
    for chunk in chunks:
        body.append(chunk)
        last_byte = time.perf_counter()
    last_byte = last_byte or time.perf_counter()
    if hasattr(chunks, "close"):
        chunks.close()
    closed = time.perf_counter()
    seconds = Seconds(last_byte - started)
    seconds.worker = closed - started
    status, headers = head
    return seconds, int(status[:3]), Headers(headers), b"".join(body)


class Client:
    """One caller of one view. `first` and `replay` each send a request and return its seconds."""

    success = 201

    def __init__(self, app, view, body=payment, content_type=JSON):
        self.app = app
        self.body = body
        self.caller = uuid.uuid4().hex
        self.completed = []
        self.can_replay = not app.config.get("UNPROTECTED")
        self.environ = create_environ(f"/{view.__name__}", method="POST") | {
            "CONTENT_TYPE": content_type,
            "HTTP_X_CALLER": self.caller,
        }

    def first(self):
        key = str(uuid.uuid4())
        seconds, headers, answer = self.send(key, self.body(key), self.success)
        self.completed.append((key, self.entry(headers, answer)))
        return seconds

    def replay(self):
        if not self.completed:
            self.first()
        key, first_entry = random.choice(self.completed)
        seconds, headers, answer = self.send(key, self.body(key), self.success, replayed="true")
        expect("the replayed entry", self.entry(headers, answer), first_entry)
        return seconds

    def finish(self):
        """Check the ledger, and stop the app's background jobs before the next measurement."""
        rows = count_entries(self.app.config["SQLALCHEMY_DATABASE_URI"], self.caller)
        expect("ledger rows", rows, len(self.completed))
        if hasattr(self.app, "idem"):
            self.app.idem.close(self.app)

    def send(self, key, body, status, replayed=None):
        """Return the seconds, headers and body of an answer that must have this status."""
        environ = self.environ | {"CONTENT_LENGTH": str(len(body)), "wsgi.input": BytesIO(body)}
        seconds, found, headers, answer = call(self.app, environ | self.key_header(key))
        expect(f"the status of {answer[:200]!r}", found, status)
        expect("the replay header", headers.get("Idempotent-Replayed"), replayed)
        return seconds, headers, answer

    def key_header(self, key):
        return {"HTTP_IDEMPOTENCY_KEY": key} if key else {}

    def entry(self, headers, answer):
        return json.loads(answer)["id"]


class KeylessClient(Client):
    def __init__(self, app, view):
        super().__init__(app, view)
        self.can_replay = False

    def key_header(self, key):
        return {}


class RecoveringClient(Client):
    """Times the retry of a request that has failed after its commit."""

    def first(self):
        key = str(uuid.uuid4())
        self.send(key, self.body(key), 502)
        seconds, headers, answer = self.send(key, self.body(key), self.success)
        self.completed.append((key, self.entry(headers, answer)))
        return seconds


class Browser(Client):
    """Posts a form, with the cookie that came with the page, and is redirected to its receipt."""

    success = 303

    def __init__(self, app, view):
        super().__init__(app, view, self.form, "application/x-www-form-urlencoded")
        app.add_url_rule("/form", "form", idempotency_field)
        cookie = app.test_client().get("/form").headers["Set-Cookie"]
        self.environ["HTTP_COOKIE"] = cookie.partition(";")[0]

    def form(self, key):
        return urlencode({"idempotency_key": key, "amount": 1250, "note": "Invoice 1042"}).encode()

    def key_header(self, key):
        return {}

    def entry(self, headers, answer):
        return headers["Location"]
