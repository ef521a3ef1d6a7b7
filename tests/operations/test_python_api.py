"""The operator's Python API. tests/cli and test_recovery.py go through the commands."""

import dataclasses
from datetime import UTC, datetime, timedelta

import pytest
from flask import abort

from flask_idem import UsageError, attempt, policies
from tests.support.bank import KEY, THREE, Gate, is_replay, problem

pytestmark = pytest.mark.databases(*THREE)

EMAIL = "ann@example.com"


@pytest.fixture
def idem(bank):
    """With one key of ann's in each state, each named after the route that it went to."""
    views = {
        "done": lambda: ({"email": EMAIL}, 201, {"Location": "/1"}),
        "steps": lambda: attempt.step("hold", lambda: EMAIL) and abort(502),
        "bound": lambda: attempt.derived_key("charge") and abort(502),
        "case": lambda: bank.pay() and abort(502),
        "refused": lambda: abort(400),
    }
    for name, view in views.items():
        bank.route(f"/{name}")(view)
    bank.route("/wallet", policy=policies.WALLET)(bank.pay)
    bank.route("/unsafe", atomic=False)(lambda: abort(502))
    bank.route()(lambda: bank.gate.wait() or {})
    for name in (*views, "unsafe"):
        bank.post(f"/{name}", key=name)
    bank.post("/wallet", json={"operationId": 7})
    bank.post("/done", key="done", caller="bob")
    with bank.app.app_context():
        yield bank.idem


def test_lookup(bank, idem):
    states = [idem.lookup("ann", key) for key in ("done", 7, "steps", "bound", "case", "refused")]
    assert [record and record.state for record in states] == [
        *["completed"] * 2,
        *["unfinished"] * 2,
        "unknown",
        None,
    ]
    done = states[0]
    assert (done.route, done.status, done.response.location) == ("POST /done", 201, "/1")
    assert done.response.json == {"email": EMAIL}
    assert done.expires_at - done.written_at == timedelta(days=1)
    assert abs(done.written_at - datetime.now(UTC)) < timedelta(minutes=5)
    assert idem.lookup("eve", "done") is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        done.state = "running"
    bank.gate = Gate()
    with bank.gate.holding(bank.post):
        assert idem.lookup("ann", KEY).state == "running"
        bank.lapse_reservations()
        assert idem.lookup("ann", KEY) is None


def test_stats_gives_the_age_of_the_oldest_unfinished_work(bank, idem):
    bank.sql("UPDATE idempotency_records SET written_at = written_at - 9e6 WHERE state = 'done'")
    bank.sql("UPDATE idempotency_records SET written_at = written_at - 1e6 WHERE state = 'steps'")
    stats = idem.stats()
    assert (stats["outcomes"], stats["cases"], stats["unfinished_steps"]) == (3, 3, 1)
    assert 1000 <= stats["oldest_unfinished_seconds"] < 2000


def test_cases_are_resolved_one_by_one_or_in_bulk(bank, idem):
    case, unsafe = idem.cases()
    assert (case.kind, case.caller, case.commits) == (
        "outcome unknown",
        ("ann",),
        [{"payment": ["1"]}],
    )
    assert idem.cases(route="POST /unsafe") == [unsafe]
    assert idem.cases(until=case.opened_at) == []
    for wrong in ({"free": True}, {"route": "POST /case"}, {"rout": "x", "free": True}):
        with pytest.raises(UsageError):
            idem.resolve(**wrong)
    assert idem.resolve(case, status=201, body={"id": 1}, headers={"Location": "/1"}) == 1
    assert (
        idem.lookup("ann", "case").response.json == bank.post("/case", key="case").json == {"id": 1}
    )
    with pytest.raises(UsageError, match="not an open case"):
        idem.resolve(case.id, free=True)
    assert idem.resolve(since=case.opened_at, free=True) == 1
    assert (idem.cases(), idem.resolve([case, unsafe], free=True)) == ([], 0)


def test_erase_leaves_nothing_readable_and_no_key_free(bank, idem):
    assert EMAIL.encode() in bank.stored_bytes()
    runs = bank.runs
    assert idem.erase("ann") == (5, 3)
    for text in (EMAIL.encode(), b"\xa3ann", b"\xa6unsafe", b"payment"):
        assert text not in bank.stored_bytes()
    for name in ("done", "steps", "case", "unsafe"):
        assert problem(bank.post(f"/{name}", key=name)) == (410, "IDEMPOTENCY_RESPONSE_NOT_STORED")
    assert (bank.runs, idem.cases(), idem.lookup("ann", "done").response) == (runs, [], None)
    assert is_replay(bank.post("/done", key="done", caller="bob"))
    assert bank.sql("SELECT count(expires_at) FROM idempotency_records WHERE state = 'erased'") == [
        (1,)
    ]


@pytest.mark.databases("sqlite")
def test_a_part_of_a_scope_cannot_be_erased(bank):
    bank.route(scope=lambda: ("acme", 7))(bank.pay)
    bank.post()
    with bank.app.app_context(), pytest.raises(UsageError, match="whole caller"):
        bank.idem.erase(("acme", ...))
    refusal = bank.cli("erase", "--caller", "acme", "--yes")
    assert (refusal.exit_code, "whole caller" in refusal.output) == (1, True)
    assert bank.cli("erase", "--caller", "acme", "--caller", "7", input="y\n").exit_code == 0
    assert bank.post().status_code == 410
