import os
import subprocess
import sys

import pytest
from flask import redirect, request, request_finished

from example_app import merchant
from flask_idem.testing import run_tasks
from tests.example.callers import losing_answers
from tests.example.marks import sqlite_only
from tests.support.servers import PROJECT, wait_until

pytestmark = [sqlite_only, pytest.mark.usefixtures("provider_app")]


@pytest.fixture
def deliveries(merchant_app):
    """The event id of each request that reaches the merchant, repeats included."""
    ids = []

    def note(_sender, response):
        ids.append(request.json["id"])

    with request_finished.connected_to(note, merchant_app):
        yield ids


def test_each_settled_payout_is_announced_once(app, player, merchant_app, deliveries):
    pay = player.payout()
    paid, _, refused = pay(), pay(), player.payout(account="closed")()
    assert player.payout(5000)().status_code == 402
    assert deliveries == []
    assert (run_tasks(app), len(set(deliveries))) == (3, 2)  # One task is the refund.

    events = {event["type"]: event["data"] for event in merchant.events(merchant_app)}
    assert events["payout.refused"].pop("id") in refused.json["detail"]
    refusal = {"amount": 300, "account": "closed", "status": "refused"}
    assert events == {"payout.paid": paid.json, "payout.refused": refusal}


def test_the_merchant_drops_a_repeat(app, player, merchant_app, deliveries):
    player.payout()()
    with losing_answers(merchant_app):
        assert run_tasks(app) == 0
    assert run_tasks(app) == 1

    (event,) = merchant.events(merchant_app)
    assert deliveries == [event["id"]] * 2


def test_a_worker_that_is_killed_in_a_delivery_loses_nothing(app, player, merchant_app, deliveries):
    player.payout()()
    settings = {"WEBHOOK_URL": app.config["WEBHOOK_URL"], "IDEMPOTENCY_LEASE_SECONDS": "0.5"}
    command = [sys.executable, "-m", "flask", "--app=example_app", "idem", "work", "--once"]

    def kill(_sender, response):
        worker.kill()

    with request_finished.connected_to(kill, merchant_app):
        worker = subprocess.Popen(command, cwd=PROJECT, env=os.environ | settings)
        assert worker.wait() == -9
    assert wait_until(lambda: run_tasks(app)) == 1

    (event,) = merchant.events(merchant_app)
    assert deliveries == [event["id"]] * 2


def test_a_wrong_signature_is_refused_and_the_event_waits(app, operator, player, merchant_app):
    player.payout()()
    merchant_app.config["WALLET_SECRET"] = "another secret"
    assert (run_tasks(app), merchant.events(merchant_app)) == (0, [])
    merchant_app.config["WALLET_SECRET"] = operator.wallet_secret
    assert (run_tasks(app), len(merchant.events(merchant_app))) == (1, 1)


def test_a_redirect_is_no_delivery(app, player, merchant_app):
    merchant_app.before_request(lambda: redirect("/login") if request.method == "POST" else "Hi")
    player.payout()()
    assert run_tasks(app) == 0


def test_with_no_url_nothing_waits(app, player, caplog):
    assert player.payout()().status_code == 201
    assert (run_tasks(app), caplog.text.count("send_webhook")) == (0, 0)
