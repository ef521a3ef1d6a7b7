import json
import sqlite3
from contextlib import closing
from uuid import UUID

import pytest

from example_app.extensions import db
from example_app.schemas import MAX_AMOUNT
from flask_idem.testing import check_endpoint
from tests.example.callers import Operator, error_of, new_key, replayed
from tests.example.marks import sqlite_only

pytestmark = sqlite_only


def everything_stored():
    with closing(sqlite3.connect(db.engine.url.database)) as connection:
        tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        return repr([list(connection.execute(f"SELECT * FROM {name}")) for (name,) in tables])


def test_a_deposit_passes_the_endpoint_check(client, operator, player):
    headers = operator.headers(key=None)
    check_endpoint(client, f"{player.path}/deposits", json={"amount": 5}, headers=headers)
    assert player.amounts == [1000, 5]


def test_a_write_needs_a_well_formed_key(player):
    for key in (None, "too-short", "not a well-formed key"):
        assert error_of(player.post("deposits", 5, key=key)) == (400, "IDEMPOTENCY_KEY_REQUIRED")
    assert player.amounts == [1000]


def test_a_request_needs_an_api_key(client, operator, player):
    for value in ("", "Bearer", "Bearer wrong", "Bearer é", "Bearer a=b", f"X {operator.api_key}"):
        response = client.get(player.path, headers={"Authorization": value})
        assert error_of(response) == (401, "UNAUTHORIZED")
        assert response.headers["WWW-Authenticate"] == "Bearer"


def test_an_operator_cannot_reach_the_players_of_another(app, player):
    other = Operator(app)
    for response in (
        other.get(player.path),
        other.get(f"{player.path}/entries"),
        other.post(f"{player.path}/deposits", {"amount": 5}),
        other.post(f"{player.path}/withdrawals", {"amount": 5}),
    ):
        assert error_of(response) == (404, "PLAYER_NOT_FOUND")
    assert player.amounts == [1000]


def test_keys_belong_to_the_operator(app, operator):
    def create(caller, **credentials):
        return caller.post("/operator/players", {"name": "A"}, key="k" * 16, **credentials).json

    first = create(operator)
    assert create(operator, api_key=operator.issue_api_key()) == first
    assert create(Operator(app))["id"] != first["id"]


def test_a_bad_amount_is_refused_by_name(player):
    for amount in (0, -5, 12.5, 12.0, "12", True, None, [1], MAX_AMOUNT + 1, 10**30):
        response = player.post("deposits", amount)
        assert (response.status_code, list(response.json["errors"])) == (422, ["amount"])
    assert player.amounts == [1000]


def test_a_bad_name_is_refused_by_name(operator):
    for name in ("", "x" * 65, "nul\0", "\ud800", 7):
        response = operator.post("/operator/players", {"name": name})
        assert (response.status_code, list(response.json["errors"])) == (422, ["name"])


def test_bodies_are_read_as_flask_reads_them(client, operator, player):
    def deposit(data, content_type="application/json"):
        path, headers = f"{player.path}/deposits", operator.headers()
        return client.post(path, data=data, content_type=content_type, headers=headers).status_code

    body = '{"amount": 5}'
    assert deposit(body.encode("utf-8-sig")) == deposit(body.encode("utf-16")) == 201
    assert deposit(body[:-1]) == deposit("[" * 50_000) == deposit("9" * 5000) == 400
    assert deposit("[]") == deposit("null") == 422
    assert deposit(body, "text/plain") == 415
    assert deposit(body + " " * 70_000) == 413
    assert player.amounts == [1000, 5, 5]


def test_an_api_key_is_shown_once_and_stored_nowhere(operator, player):
    key = new_key()
    first, retry = (operator.post("/operator/api-keys", key=key) for _ in range(2))
    secret = first.json["apiKey"]

    assert operator.get(player.path, api_key=secret).status_code == 200
    assert retry.json == {"id": first.json["id"], "apiKey": None}
    assert UUID(first.json["id"]).hex in everything_stored()
    assert secret not in everything_stored()


def test_a_revoked_api_key_gets_no_replay(app, operator, player):
    issued = operator.post("/operator/api-keys").json
    request = {"key": new_key(), "api_key": issued["apiKey"]}
    assert player.post("deposits", 5, **request).status_code == 201

    path = f"/operator/api-keys/{issued['id']}"
    assert Operator(app).send("DELETE", path).status_code == 404
    assert operator.send("DELETE", path).status_code == 204
    assert player.post("deposits", 5, **request).status_code == 401


def test_the_replay_switch_is_read_from_the_environment(make_app):
    app = make_app(S2S_IDEMPOTENCY_ENABLED="false")
    with app.app_context():
        player, key = Operator(app).add_player(), new_key()

        assert player.post("deposits", 5, key=None).status_code == 400
        assert not any(replayed(player.post("deposits", 5, key=key)) for _ in range(2))
        assert player.amounts == [5, 5]


def test_a_bad_setting_in_the_environment_is_named(make_app):
    with pytest.raises(RuntimeError, match="IDEMPOTENCY_LEASE_SECONDS: Not a valid number"):
        make_app(IDEMPOTENCY_LEASE_SECONDS="soon")


def test_the_set_up_commands_give_a_working_api_key(app, client):
    runner = app.test_cli_runner()
    api_key = json.loads(runner.invoke(args=["add-operator", "Casino"]).output)["api_key"]
    headers = {"Authorization": f"Bearer {api_key}", "Idempotency-Key": new_key()}

    assert client.post("/operator/players", json={"name": "A"}, headers=headers).status_code == 201
    assert runner.invoke(args=["add-operator", "x" * 65]).exit_code == 2
    assert db.session.scalar(db.text("PRAGMA journal_mode")) == "wal"
