"""Real clients retry through a dropped response and an attempt in progress."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import stripe
from flask import request
from urllib3 import Retry
from werkzeug.serving import make_server

from flask_idem import outcome_reached, policies
from tests.support.bank import KEY, Gate

pytestmark = pytest.mark.databases("sqlite")


@pytest.fixture
def url(bank):
    server = make_server("127.0.0.1", 0, bank.app, threaded=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.serve_forever, 0.01)
        yield f"http://127.0.0.1:{server.port}"
        server.shutdown()


@pytest.fixture
def outcomes(bank):
    """The first attempt hangs up on its client, and finishes once a retry has been told to wait."""
    gate, kinds, hung_up = Gate(), [], threading.Event()

    def view():
        if not hung_up.is_set():
            hung_up.set()
            request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        gate.wait()
        return {"id": f"pi_{bank.pay()[0]['id']}", "object": "payment_intent"}

    def note(_, outcome):
        kinds.append(outcome.kind)
        gate.open()

    bank.route("/v1/payment_intents", policy=policies.STRIPE, scope=lambda: "ann")(view)
    bank.route()(view)
    with outcome_reached.connected_to(note, bank.app):
        yield kinds


def test_stripes_client(bank, url, outcomes):
    client = stripe.StripeClient("sk_test", base_addresses={"api": url}, max_network_retries=5)

    def create(amount):
        parameters = {"amount": amount, "currency": "eur"}
        return client.v1.payment_intents.create(parameters, {"idempotency_key": KEY})

    assert create(5).id == "pi_1"
    assert (outcomes[0], outcomes[-1]) == ("in_progress", "replayed")
    with pytest.raises(stripe.IdempotencyError):
        create(6)
    assert (outcomes.count("reused"), bank.amounts()) == (1, [5])


def test_requests_with_urllib3s_retry(bank, url, outcomes):
    retry = Retry(total=5, allowed_methods=None, status_forcelist=[409, 503])
    with requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        headers = {"Idempotency-Key": KEY, "Caller": "ann"}
        response = session.post(f"{url}/pay", json={}, headers=headers, timeout=30)
    assert response.json()["id"] == "pi_1"
    assert (outcomes[0], outcomes[-1], bank.amounts()) == ("in_progress", "replayed", [5])
