"""The platform's commands, against the wallet over real HTTP."""

import json
from types import SimpleNamespace

import click
import pytest
from flask import request, request_finished, request_started

from example_app import game_platform
from example_app.loopback import serving
from tests.example.marks import sqlite_only

pytestmark = sqlite_only


@pytest.fixture
def gateway(app):
    """Notes each call to the wallet, and turns its next `to_lose` answers into 502s."""
    gateway = SimpleNamespace(operation_ids=[], to_lose=0)

    def relay(_sender, response):
        if request.blueprint == "wallet":
            gateway.operation_ids.append(request.json["operationId"])
            if gateway.to_lose:
                gateway.to_lose -= 1
                response.status, response.data = 502, "Bad gateway"

    with request_finished.connected_to(relay, app):
        yield gateway


@pytest.fixture
def platform(app, gateway, operator, tmp_path, monkeypatch):
    quick = game_platform.RETRY.new(backoff_factor=0.001, backoff_jitter=0)
    monkeypatch.setattr(game_platform, "RETRY", quick)
    with serving(app) as url:
        yield game_platform.create_app(
            SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/platform.db",
            WALLET_URL=url,
            WALLET_OPERATOR_ID=operator.id,
            WALLET_SECRET=operator.wallet_secret,
        )


def run(platform, command):
    with platform.app_context():
        result = platform.test_cli_runner().invoke(args=command, catch_exceptions=False)
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_lost_answers_are_retried_with_the_same_id(platform, gateway, player):
    gateway.to_lose = 3
    [sent] = run(platform, f"send debit {player.id} 300")

    assert (sent["state"], sent["answer"]["alreadyProcessed"]) == ("done", True)
    assert gateway.operation_ids == [sent["id"]] * 4
    assert player.amounts == [1000, -300]


def test_an_operation_with_no_answer_is_resumed_later(platform, gateway, player):
    gateway.to_lose = 6
    [sent] = run(platform, f"send credit {player.id} 300")
    [resumed] = run(platform, "resume")

    assert (sent["state"], resumed["state"], resumed["id"]) == ("pending", "done", sent["id"])
    assert player.amounts == [1000, 300]


def test_an_operation_is_saved_before_it_is_sent(app, platform, player):
    saved = []

    def look_from_outside(_sender):
        with platform.app_context():
            saved.extend(operation.id for operation in game_platform.operations("pending"))

    with request_started.connected_to(look_from_outside, app):
        [sent] = run(platform, f"send debit {player.id} 300")
    assert saved == [sent["id"]]


def test_a_refusal_is_final(platform, gateway, player):
    [sent] = run(platform, f"send debit {player.id} 5000")

    assert sent["state"] == "refused"
    assert run(platform, "resume") == run(platform, "cases") == []
    assert len(gateway.operation_ids) == 1


def test_a_conflict_stops_the_retries_and_opens_a_case(platform, gateway, operator, player):
    platform.config["WALLET_SECRET"] = "wrong"
    [sent] = run(platform, f"send debit {player.id} 300")
    platform.config["WALLET_SECRET"] = operator.wallet_secret
    operator.call_wallet("debit", {"operationId": sent["id"], "playerId": player.id, "amount": 1})
    gateway.operation_ids.clear()

    [case] = run(platform, "resume")

    assert (sent["state"], case["state"]) == ("pending", "recovery")
    assert run(platform, "cases") == [case]
    assert run(platform, "resume") == []
    assert gateway.operation_ids == [sent["id"]]
    assert player.amounts == [1000, -1]


def test_missing_settings_are_named():
    with pytest.raises(click.ClickException, match="Set WALLET_OPERATOR_ID, WALLET_SECRET"):
        game_platform.create_app(WALLET_URL="set", WALLET_OPERATOR_ID="", WALLET_SECRET="")
