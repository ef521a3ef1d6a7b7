import json
import os
import pty
import subprocess
import sys

import pytest
from flask import abort

from flask_idem import attempt, exempt, policies
from tests.support.bank import EVERYWHERE, KEY, Gate, is_replay

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*EVERYWHERE)]


def as_json(bank, *arguments):
    runner = bank.app.test_cli_runner()
    runner.mix_stderr = False  # As it always is from click 8.2 on.
    result = runner.invoke(args=["idem", *arguments, "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def show(bank, key=KEY, *more):
    return as_json(bank, "show", "--caller", "ann", "--key", key, *more)


@pytest.mark.databases("memory")
def test_routes(bank):
    bank.route("/debit", policy=policies.WALLET)(dict)
    bank.app.delete("/hooked", endpoint="hooked")(lambda: {})
    bank.app.post("/open", endpoint="open")(exempt(lambda: {}))
    bank.app.get("/read", endpoint="read")(lambda: {})
    bank.idem.protect(bank.app)
    rows = [(r["rule"], r["guard"], r["policy"], r["retention"]) for r in as_json(bank, "routes")]
    assert rows == [
        *[("/debit", "decorator", "WALLET", "for ever")] * 2,
        ("/hooked", "hooks", "DEFAULT", "1 day"),
        ("/open", "exempt", None, None),
    ]
    assert bank.cli("routes", "--strict").exit_code == 0
    bank.route("/ignored", policy=policies.TANITAR, required=False)(dict)
    strict = bank.cli("routes", "--strict")
    assert (strict.exit_code, strict.stdout.split()[:2]) == (1, ["Method", "Rule"])


def test_show_and_stats_tell_each_state_apart(bank):
    bank.route()(bank.pay)
    bank.route("/steps")(lambda: attempt.step("hold", dict) or abort(500))
    bank.route("/unsafe", atomic=False)(lambda: abort(500))
    bank.route("/derive")(lambda: attempt.derived_key("charge") and abort(500))
    bank.post(key="old")
    bank.sql("UPDATE idempotency_records SET expires_at = 0")
    bank.lapse_reservations()
    bank.post(), bank.post("/steps", key="steps"), bank.post("/unsafe", key="unsafe")
    bank.post("/derive", key="bound")
    states = [show(bank, key)["state"] for key in (KEY, "old", "steps", "unsafe", "bound")]
    assert states == ["completed", "expired", "partly done", "outcome unknown", "bound"]
    assert show(bank, "steps")["steps"] == ["hold"]
    assert "body" not in show(bank)
    assert json.loads(show(bank, KEY, "--response")["body"]) == {"id": 2}
    by_id = as_json(bank, "show", "--id", show(bank)["id"], "--response")
    assert (by_id["status"], by_id["body"][:7]) == (201, "(sealed")
    assert bank.cli("show", "--caller", "bob", "--key", KEY).exit_code == 1
    assert bank.cli("show", "--key", KEY).exit_code == bank.cli("show", "--id", "0").exit_code == 2
    assert as_json(bank, "stats") == {
        "outcomes": 1,
        "unfinished_steps": 1,
        "bindings": 1,
        "domain_keys": 0,
        "cases": 1,
        "expired": 1,
        "running": 0,
        "lapsed_reservations": 1,
        "waiting_tasks": 0,
        "retrying_tasks": 0,
        "overdue_tasks": 0,
        "unknown_tasks": 0,
        "oldest_unfinished_seconds": pytest.approx(30, abs=30),
    }


@pytest.mark.databases("sqlite")
def test_show_a_running_and_an_abandoned_attempt(bank):
    gate = Gate()
    bank.route()(lambda: gate.wait() or {})
    with gate.holding(bank.post):
        assert (show(bank)["state"], as_json(bank, "stats")["running"]) == ("running", 1)
        bank.lapse_reservations()
        assert show(bank)["state"] == "abandoned"


def test_forget_asks_first_and_lets_the_key_run_again(bank):
    bank.route()(bank.pay)
    bank.post()
    forget = ("forget", "--caller", "ann", "--key", KEY)
    declined = bank.cli(*forget, input="n\n")
    assert (declined.exit_code, is_replay(bank.post())) == (1, True)
    assert "runs again" in declined.output
    assert bank.cli(*forget, input="y\n").exit_code == 0
    assert (bank.post().status_code, bank.runs) == (201, 2)


def test_forget_a_caller(bank):
    bank.route()(bank.pay)
    requests = [{"caller": caller, "key": key} for caller in ("ann", "bob") for key in "ab"]
    for options in requests:
        bank.post(**options)
    assert as_json(bank, "forget", "--caller", "ann", "--yes") == {"forgotten": 2}
    assert [is_replay(bank.post(**options)) for options in requests] == [False, False, True, True]


@pytest.mark.databases("memory")
def test_a_callers_text_cannot_steer_the_terminal(bank):
    bank.route(policy=policies.WALLET, atomic=False)(lambda: abort(500))
    bank.post(json={"operationId": "\x1b[2J\nforged"})
    assert r"\x1b[2J\nforged" in bank.cli("cases", color=True).output


def test_missing_tables_are_explained_without_a_traceback(make_bank):
    result = make_bank(create_tables=False).cli("stats")
    assert (result.exit_code, "db.create_all()" in result.output) == (1, True)


@pytest.mark.databases("sqlite")
def test_a_long_sweep_shows_its_progress_on_a_terminal(bank, database_url):
    bank.add_expired_records(1200)
    app = f"tests.support.bank:create_app({database_url!r})"
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "flask", "--app", app, "idem", "sweep", "--json"]
    printed = subprocess.check_output(command, stderr=theirs, timeout=60)
    assert b"100%" in os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert json.loads(printed)["records_deleted"] == 1200
