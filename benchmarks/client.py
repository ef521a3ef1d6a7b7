"""Times requests through an app's WSGI callable, and checks every answer off the clock."""

import json
import random
import time
import uuid
from io import BytesIO

from werkzeug.datastructures import Headers
from werkzeug.test import create_environ

from benchmarks.ledger import count_entries

JSON = "application/json"


class WrongResult(Exception):
    """What was measured did not behave as it should, so its time means nothing."""


def expect(what, found, wanted):
    if found != wanted:
        raise WrongResult(f"{what}: found {found!r}, wanted {wanted!r}")


def payment(key):
    """A JSON body of about 200 bytes. It repeats the key, where WALLET looks for it."""
    fields = {
        "operationId": key,
        "amount": 1250,
        "currency": "EUR",
        "recipient": {"account": "acct-000042", "country": "PT"},
        "note": "Invoice 1042, second instalment",
    }
    return json.dumps(fields).encode()


def call(app, environ):
    """Return the seconds that one request took, then its status, headers and body."""
    head = []
    started = time.perf_counter()
    chunks = app(environ, lambda status, headers: head.extend((status, headers)))
    body = b"".join(chunks)
    if hasattr(chunks, "close"):
        chunks.close()
    seconds = time.perf_counter() - started
    status, headers = head
    return seconds, int(status[:3]), Headers(headers), body


class Client:
    """One caller of one view. `first` and `replay` each send a request and return its seconds."""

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
        seconds, entry_id = self._send(key, replayed=None)
        self.completed.append((key, entry_id))
        return seconds

    def replay(self):
        if not self.completed:
            self.first()
        key, first_id = random.choice(self.completed)
        seconds, entry_id = self._send(key, replayed="true")
        expect("the replayed entry", entry_id, first_id)
        return seconds

    def finish(self):
        """Check the ledger, and stop the app's background jobs before the next measurement."""
        rows = count_entries(self.app.config["SQLALCHEMY_DATABASE_URI"], self.caller)
        expect("ledger rows", rows, len(self.completed))
        if hasattr(self.app, "idem"):
            self.app.idem.close(self.app)

    def _send(self, key, replayed):
        body = self.body(key)
        environ = self.environ | {
            "HTTP_IDEMPOTENCY_KEY": key,
            "CONTENT_LENGTH": str(len(body)),
            "wsgi.input": BytesIO(body),
        }
        seconds, status, headers, answer = call(self.app, environ)
        expect(f"the status of {answer[:200]!r}", status, 201)
        expect("the replay header", headers.get("Idempotent-Replayed"), replayed)
        return seconds, json.loads(answer)["id"]
