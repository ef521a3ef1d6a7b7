"""The clients of docs/clients.md, and Stripe's, against real servers."""

import json
import re
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from uuid import uuid4

import pytest
import requests
import stripe
from flask import request
from werkzeug.http import http_date
from werkzeug.serving import make_server

from flask_idem import attempt, outcome_reached, policies
from flask_idem.config.settings import Settings
from tests.support.bank import KEY, Gate
from tests.support.servers import PROJECT, Gunicorn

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


def block(fence):
    page = (PROJECT / "docs/clients.md").read_text()
    return re.search(rf"^```{fence}\n(.*?)^```", page, re.M | re.S)[1]


def post_from_python(url, body, skips_pauses):
    names, pauses = {}, []
    exec(block("python recipe"), names)
    if skips_pauses:
        names["time"] = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    try:
        response = names["post"](url, body, body["id"], {"X-API-Key": "demo"})
    except TimeoutError as error:
        return {"error": str(error), "pauses": pauses}
    return {"status": response.status_code, "text": response.text, "pauses": pauses}


# These shadow the globals in the client's module alone, so fetch keeps its real timers.
NODE_CLOCK = """
const setTimeout = (resume, ms) => resume(pauses.push(ms / 1000));
const performance = { now: () => pauses.reduce((sum, seconds) => sum + seconds * 1000, 0) };
"""
NODE_CALL = """
const pauses = [], [url, body] = JSON.parse(process.argv[1]);
const outcome = await post(url, body, body.id, { "X-API-Key": "demo" }).then(
  async (response) => ({ status: response.status, text: await response.text() }),
  (error) => ({ error: error.message }),
);
process.stdout.write(JSON.stringify({ ...outcome, pauses }), () => process.exit());
"""


def post_from_node(url, body, skips_pauses):
    if not shutil.which("node"):
        pytest.skip("node is not installed")
    program = block("js") + NODE_CLOCK * skips_pauses + NODE_CALL
    command = ["node", "--input-type=module", "--eval", program, json.dumps([url, body])]
    return json.loads(subprocess.check_output(command, timeout=240))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    database_url = f"sqlite:///{tmp_path_factory.mktemp('clients')}/bank.db"
    app = f"tests.contrib.flaky_server:create_app({database_url!r})"
    with Gunicorn(app, workers=1, preload=True) as server:
        yield server


@pytest.fixture(params=[post_from_python, post_from_node], ids=["python", "fetch"])
def post(request):
    return request.param


@pytest.fixture
def send(post, server):
    """Has a client pay through the given mishaps, and says what it and the server saw."""

    def send(*mishaps, path="/deposits", skips_pauses=True):
        body = {"id": str(uuid4()), "mishaps": mishaps}
        outcome = post(server.url + path, body, skips_pauses)
        seen = requests.get(f"{server.url}/seen/{body['id']}", timeout=60).json()
        return SimpleNamespace(**outcome, **seen, key=body["id"])

    return send


def test_it_waits_out_the_lease_of_a_killed_worker(send):
    paid = send("kill", skips_pauses=False)
    assert (paid.status, paid.payments, paid.answers[0]) == (201, 1, "killed")
    # On a busy machine the lease may have ended before the first retry.
    assert set(paid.answers[1:-1]) <= {"IDEMPOTENCY_KEY_IN_PROGRESS"}


def test_it_raises_for_an_unknown_outcome(send):
    paid = send("kill", path="/payments", skips_pauses=False)
    assert (paid.key in paid.error, paid.payments) == (True, 1)
    assert paid.answers.count("IDEMPOTENCY_OUTCOME_UNKNOWN") == 1


def test_it_retries_what_a_gateway_loses(send):
    paid = send("half a body", [502, None], [504, "soon"], [503, None])
    assert (paid.status, paid.payments, paid.answers) == (201, 1, ["paid"] * 5)
    assert "id" in json.loads(paid.text)


def test_it_honours_retry_after_in_both_forms(send):
    in_two_minutes = http_date(datetime.now(UTC) + timedelta(minutes=2))
    paid = send([429, "20"], [503, in_two_minutes])
    assert (paid.status, paid.pauses[0]) == (201, 20)
    assert 60 < paid.pauses[1] <= 120


def test_it_outlasts_the_default_lease_and_then_names_its_key(send):
    paid = send(*["in progress"] * 100)
    assert 2 * Settings().lease_seconds < sum(paid.pauses) <= 180
    assert (min(paid.pauses), paid.payments) == (1, 0)
    assert paid.key in paid.error


def test_it_does_not_wait_for_a_stored_refusal_to_change(send):
    refused = send("refuse", path="/payments")
    assert (refused.status, refused.payments, len(refused.answers)) == (429, 1, 2)


@pytest.mark.parametrize("body", ["<h1>Sorry</h1>", {"retryable": False}], ids=["html", "json"])
def test_it_keeps_its_key_for_a_500_whose_work_will_go_on(bank, url, post, body):
    @bank.route(scope=lambda: "ann")
    def view():
        attempt.step("hold", lambda: bank.add().amount)
        return (body, 500) if bank.runs < 3 else ({}, 201)

    paid = post(f"{url}/pay", {"id": KEY}, skips_pauses=True)
    assert (paid["status"], paid["pauses"], bank.amounts()) == (201, [1, 1], [5])


def test_it_retries_a_500_that_left_a_case_and_gets_its_recovery(bank, url, post):
    bank.route(scope=lambda: "ann", recover=lambda _: ("", 201))(lambda: bank.pay() and ({}, 500))
    paid = post(f"{url}/pay", {"id": KEY}, skips_pauses=True)
    assert (paid["status"], paid["pauses"], bank.amounts()) == (201, [1], [5])


def test_it_stops_at_any_other_500(bank, url, post):
    bank.route(scope=lambda: "ann")(lambda: ({}, 500))
    failed = post(f"{url}/pay", {"id": KEY}, skips_pauses=True)
    assert (failed["status"], failed["pauses"]) == (500, [])
