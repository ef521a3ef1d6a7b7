"""Impatient clients: they send duplicates, retry on another server, and note every answer."""

import http.client
import json
import random
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing
from email.utils import parsedate_to_datetime
from itertools import cycle, islice
from typing import NamedTuple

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

    @property
    def succeeded(self):
        return self.status == 201


class Clients:
    def __init__(self, servers, injector):
        self._servers = servers
        self._injector = injector
        self._senders = ThreadPoolExecutor(MAX_OPEN_REQUESTS)

    def perform(self, operation):
        """Send the operation with its duplicates and its fault, and retry until it succeeds."""
        servers = self._servers_in_turn()
        first = next(servers)
        after_commit = "raise" if operation.raises else None
        if operation.fault and operation.fault.aimed:
            after_commit = "pause"
        sent = {self._senders.submit(send, operation, first, after_commit)}
        if operation.fault:
            self._injector.inject(operation, first, *sent)
        for server in islice(servers, operation.copies - 1):
            sent.add(self._senders.submit(send, operation, server))
        self._retry_until_success(operation, servers, sent)

    def ask_again(self, operation):
        """Send the operation once more, as a client does that has lost its answer."""
        if not operation.given_up:
            self._retry_until_success(operation, self._servers_in_turn(), set())

    def hear_late_answers(self):
        self._senders.shutdown()

    def _retry_until_success(self, operation, servers, sent):
        deadline = time.monotonic() + GIVE_UP_SECONDS
        patience = PATIENCE_SECONDS
        while time.monotonic() < deadline:
            answered, sent = wait(sent, patience, FIRST_COMPLETED)
            if any(request.result().succeeded for request in answered):
                return
            if not answered:
                sent.add(self._senders.submit(send, operation, next(servers)))
                patience = PATIENCE_SECONDS
            elif sent:
                patience = BACKOFF_SECONDS  # a copy that is still out may yet succeed
            else:
                time.sleep(BACKOFF_SECONDS)
        operation.given_up = True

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


def send(operation, server, after_commit=None):
    body = json.dumps({"postings": [posting._asdict() for posting in operation.postings]})
    headers = {
        "Caller": operation.caller,
        "Connection": "close",
        "Content-Type": "application/json",
        "Idempotency-Key": operation.key,
    }
    if after_commit:
        headers["After-Commit"] = after_commit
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
                asked_to_raise=after_commit == "raise",
            )
    except (OSError, http.client.HTTPException):
        answer = Answer(None)
    operation.answers.append(answer)
    return answer
