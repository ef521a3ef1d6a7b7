"""Every way of serving the app behaves alike, down to what only a raw socket can send."""

import hashlib
import http.client
import json
import os
import signal
import socket
from contextlib import ExitStack, closing, contextmanager

import pytest
import sqlalchemy as sa

from tests.faults.ledger import (
    LEASE,
    TIMEOUT,
    FlaskRun,
    Payment,
    is_replay,
    on,
    problem,
    records,
    reservations,
)
from tests.support.processes import HOST
from tests.support.servers import wait_until

pytestmark = on("postgresql")

MAX_CONTENT_LENGTH = 1000
WORKERS = {
    "sync": {"workers": 2},
    "gthread": {"workers": 1, "worker_class": "gthread", "threads": 4},
    "gevent": {"workers": 1, "worker_class": "gevent"},
}
SERVERS = {
    "flask-run": {"kind": FlaskRun},
    **WORKERS,
    **{f"{name}-preload": options | {"preload": True} for name, options in WORKERS.items()},
}

FORM = "application/x-www-form-urlencoded"
BODIES = {
    "json": ("application/json", b"12345"),
    "form": (FORM, b"amount=12345"),
    "multipart": (
        "multipart/form-data; boundary=edge",
        b'--edge\r\nContent-Disposition: form-data; name="amount"\r\n\r\n12345\r\n--edge--\r\n',
    ),
    "binary": ("application/octet-stream", b"12345"),
}
with_and_without_an_early_reader = pytest.mark.parametrize(
    "hook", [{}, {"Read-Form-Early": "yes"}], ids=["unread", "read-early"]
)


@pytest.fixture(scope="module", params=SERVERS)
def server(request, ledger):
    config = {
        "IDEMPOTENCY_LEASE_SECONDS": LEASE,
        "IDEMPOTENCY_SWEEP_SECONDS": 0.2,
        "MAX_CONTENT_LENGTH": MAX_CONTENT_LENGTH,
    }
    with ledger.server(config=config, **SERVERS[request.param]) as server:
        yield server


@pytest.fixture
def payment(ledger, server):
    return Payment(ledger, server)


@pytest.fixture
def upload(ledger, server):
    return Payment(ledger, server, "upload")


def send_raw(payment, headers, body=b""):
    """Send just these bytes, whatever the headers promise, and return the connection."""
    connection = http.client.HTTPConnection(HOST, payment.server.port, timeout=TIMEOUT)
    connection.putrequest("POST", payment.path)
    for name, value in [("Idempotency-Key", payment.key), *headers.items()]:
        connection.putheader(name, value)
    connection.endheaders(body)
    return connection


def status_after_cutting_short(payment, headers, body):
    with closing(send_raw(payment, headers, body)) as connection:
        connection.sock.shutdown(socket.SHUT_WR)
        return connection.getresponse().status


@contextmanager
def frozen(server):
    os.killpg(server.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(server.process.pid, signal.SIGCONT)


def assert_key_is_unbound(upload):
    assert upload.runs == 0
    answer = upload.send(data=b"another body")
    assert (answer.status_code, is_replay(answer)) == (201, False)


def test_requests_that_arrive_together_are_all_served(ledger, server):
    """First in this module, so that they race for a new worker's jobs and first connection."""
    headers = {"Authenticate": "yes"}
    payments = [Payment(ledger, server) for _ in range(8)]
    with ExitStack() as stack:
        with frozen(server):
            sent = [
                stack.enter_context(closing(send_raw(payment, headers))) for payment in payments
            ]

        assert [connection.getresponse().status for connection in sent] == [201] * 8


def test_lease_is_renewed(payment):
    payment.assert_outlasts_its_lease("At-Commit")


def test_expired_rows_are_swept(ledger, server, payment):
    Payment(ledger, server).send()
    for table in (records, reservations):
        ledger.execute(table.update().values(expires_at=0))
    fresh = payment.send()

    def expired_rows(table):
        return ledger.execute(sa.select(table.c.id).filter_by(expires_at=0))

    wait_until(lambda: not expired_rows(records) and not expired_rows(reservations))
    payment.assert_paid_once(fresh)


def test_outcome_is_stored_when_the_client_hangs_up(payment):
    with closing(send_raw(payment, {"At-Start": "hold"})):
        payment.wait_for("hold")
    payment.release()

    answer = payment.retry()

    assert is_replay(answer)
    assert payment.runs == 1
    payment.assert_paid_once(answer)


def test_two_key_headers_are_malformed(payment):
    with closing(send_raw(payment, {"Idempotency-Key": "another"})) as sent:
        answer = sent.getresponse()
        assert (answer.status, json.load(answer)["code"]) == (400, "IDEMPOTENCY_KEY_INVALID")
    assert payment.runs == 0


@with_and_without_an_early_reader
@pytest.mark.parametrize("kind", BODIES)
def test_truncated_body_is_refused_and_binds_no_key(upload, kind, hook):
    content_type, body = BODIES[kind]
    headers = {"Content-Type": content_type, "Content-Length": len(body), **hook}

    assert status_after_cutting_short(upload, headers, body[:-2]) == 400

    assert_key_is_unbound(upload)


@with_and_without_an_early_reader
@pytest.mark.parametrize("cut", [b"c\r\namount=123", b"a\r\namount=123\r\n"], ids=["in", "between"])
def test_body_cut_in_or_between_chunks_is_refused_and_binds_no_key(upload, cut, hook):
    headers = {"Content-Type": FORM, "Transfer-Encoding": "chunked", **hook}

    assert status_after_cutting_short(upload, headers, cut) == 400

    assert_key_is_unbound(upload)


def test_chunked_body_is_the_same_request_however_it_is_split(upload):
    first = upload.send(data=iter([b"one ", b"body"]))

    assert first.json() == {"sha256": hashlib.sha256(b"one body").hexdigest()}
    assert is_replay(upload.send(data=iter([b"o", b"ne body"])))
    assert is_replay(upload.send(data=b"one body"))
    assert problem(upload.send(data=iter([b"one ", b"more"]))) == (422, "IDEMPOTENCY_KEY_REUSED")


def test_chunked_body_of_the_greatest_length_is_accepted(upload):
    body = b"x" * MAX_CONTENT_LENGTH

    assert upload.send(data=iter([body])).json() == {"sha256": hashlib.sha256(body).hexdigest()}


@with_and_without_an_early_reader
@pytest.mark.parametrize("content_type", [FORM, "application/json", "application/octet-stream"])
def test_chunked_body_past_the_limit_is_refused_and_binds_no_key(upload, content_type, hook):
    body = b"1" * (MAX_CONTENT_LENGTH + 1)
    headers = {"Content-Type": content_type, "Transfer-Encoding": "chunked", **hook}
    chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)

    with closing(send_raw(upload, headers, chunks)) as connection:
        assert connection.getresponse().status == 413

    assert_key_is_unbound(upload)
