"""Impatient clients: they send duplicates, retry on another server, and note every answer."""

import http.client
import json
import random
import time
import uuid
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing
from email.utils import parsedate_to_datetime
from itertools import cycle, islice
from typing import NamedTuple

from tests.soak.plan import AT_RANDOM, IN_SLOW_VIEW
from tests.support.processes import HOST

PATIENCE_SECONDS = 1  # then another copy goes out, while the first is still listened to
BACKOFF_SECONDS = 0.2
GIVE_UP_SECONDS = 120
MAX_OPEN_REQUESTS = 200


class Answer(NamedTuple):
    status: int | None  # None: the connection failed before a whole answer came
    body: bytes = b""
    replayed: bool = False
    view_ran: bool = False
    from_app: bool = True  # and not gunicorn's own page, for an error in the session's teardown
    asked_to_raise: bool = False
    database_failed: bool = False  # and its error reached the app
    request: str = ""
    sent_at: float = 0
    heard_at: float = 0

    @property
    def succeeded(self):
        return self.status == 201

    @property
    def has_raised(self):
        return self.status == 500 and self.asked_to_raise and not self.database_failed

    @property
    def is_unknown(self):
        return self.status == 409 and b"IDEMPOTENCY_OUTCOME_UNKNOWN" in self.body

    @property
    def is_retryable(self):
        return self.status in (409, 503) and json.loads(self.body)["retryable"]

    @property
    def is_final(self):
        return self.succeeded or self.is_unknown


class Clients:
    def __init__(self, servers, injector):
        self._servers = servers
        self._injector = injector
        self._has_given_up = False  # then the run has failed, and nobody retries any more
        self._senders = ThreadPoolExecutor(MAX_OPEN_REQUESTS)

    def perform(self, operation):
        """Send the operation with its duplicates and its fault, and retry until that is useless."""
        servers = self._servers_in_turn()
        first = next(servers)
        mishap = {"Raise": "yes"} if operation.raises else {}
        if operation.is_slow:
            mishap["Pause"] = IN_SLOW_VIEW
        if operation.fault and operation.fault.moment != AT_RANDOM:
            mishap = {"Pause": operation.fault.moment}
        sent = {self._senders.submit(send, operation, first, mishap)}
        if operation.fault:
            self._injector.inject(operation, first, *sent)
        for server in islice(servers, operation.copies - 1):
            sent.add(self._senders.submit(send, operation, server))
        self._retry_until_final(operation, servers, sent)

    def ask_again(self, operation):
        """Send the operation once more, as a client does that has lost its answer."""
        if not operation.given_up:
            self._retry_until_final(operation, self._servers_in_turn(), set())

    def hear_late_answers(self):
        self._senders.shutdown()
        self._senders = ThreadPoolExecutor(MAX_OPEN_REQUESTS)

    def _retry_until_final(self, operation, servers, sent):
        deadline = time.monotonic() + GIVE_UP_SECONDS
        patience = PATIENCE_SECONDS
        while time.monotonic() < deadline and not self._has_given_up:
            answered, sent = wait(sent, patience, FIRST_COMPLETED)
            if any(request.result().is_final for request in answered):
                return
            if not answered:
                sent.add(self._senders.submit(send, operation, next(servers)))
                patience = PATIENCE_SECONDS
            elif sent:
                patience = BACKOFF_SECONDS  # a copy that is still out may yet succeed
            else:
                time.sleep(BACKOFF_SECONDS)
        operation.given_up = self._has_given_up = True

    def _servers_in_turn(self):
        return cycle(random.sample(self._servers, len(self._servers)))


def clock_offset(server):
    """How many minutes the server's clock is ahead of ours."""
    with _connect(server) as connection:
        connection.request("GET", "/")
        date = parsedate_to_datetime(connection.getresponse().getheader("Date"))
    return round((date.timestamp() - time.time()) / 60)


def _connect(server):
    return closing(http.client.HTTPConnection(HOST, server.port, GIVE_UP_SECONDS))


def send(operation, server, mishap=None):
    body = json.dumps({"postings": [posting._asdict() for posting in operation.postings]})
    headers = {
        "Caller": operation.caller,
        "Connection": "close",
        "Content-Type": "application/json",
        "Idempotency-Key": operation.key,
        "Request": uuid.uuid4().hex,
        **(mishap or {}),
    }
    sent_at = time.monotonic()
    try:
        with _connect(server) as connection:
            connection.request("POST", operation.path, body.encode(), headers)
            response = connection.getresponse()
            answer = Answer(
                response.status,
                response.read(),
                replayed=response.getheader("Idempotent-Replayed") == "true",
                view_ran=response.getheader("View-Ran") == "true",
                from_app=response.getheader("View-Ran") is not None,
                asked_to_raise="Raise" in headers,
                database_failed=response.getheader("Database-Failed") == "true",
            )
    except (OSError, http.client.HTTPException):
        answer = Answer(None)
    answer = answer._replace(request=headers["Request"], sent_at=sent_at, heard_at=time.monotonic())
    operation.answers.append(answer)
    return answer
