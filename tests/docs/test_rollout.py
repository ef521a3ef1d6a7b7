"""Each stage of the page on live APIs, as it is printed."""

import pytest

from tests.docs.recipes import first_block
from tests.support.bank import Gate

pytestmark = pytest.mark.databases("sqlite", "postgresql")

WATCH, OWN_TABLE = "1. Watch which clients send keys", "Moving from a table of your own"
REPLAY_ON = '"] = False', '"] = True'
UNGUARDED = "@idempotent\n", ""
ONLY_READ = "    db.session.add(UsedKey(user_id=user_id, key=key, payment_id=payment.id))\n", ""
BODY = {"amount": 5}


def send(bank, key):
    headers = {"X-API-Key": "demo", "User-Agent": "till/1"}
    headers |= {} if key is None else {"Idempotency-Key": key}
    return bank.app.test_client().post("/payments", json=BODY, headers=headers).status_code


def test_watching_changes_nothing_and_reports_each_client(cook, caplog):
    bank = cook("rollout", WATCH)
    assert [send(bank, key) for key in (None, "one", "one", "a,b")] == [201, 201, 201, 400]
    assert bank.amounts() == [5, 5, 5]
    kinds = ["unprotected", "ignored", "ignored", "malformed"]
    assert caplog.messages == [f"POST /payments: {kind}, from 'till/1'" for kind in kinds]


@pytest.mark.parametrize(
    ("changes", "keyless"), [((), 201), ((("app, required=False", "app"),), 400)]
)
def test_replay_is_switched_on_and_then_keys_are_required(cook, changes, keyless):
    bank = cook("rollout", WATCH, REPLAY_ON, *changes)
    assert [send(bank, key) for key in ("one", "one", None)] == [201, 201, keyless]
    assert len(bank.amounts()) == 1 + (keyless == 201)


@pytest.mark.parametrize(("changes", "amounts"), [((), [5, 5]), ((ONLY_READ,), [5, 5, 5])])
def test_a_retry_may_cross_between_old_and_new_processes(cook, changes, amounts):
    old, new = cook("rollout", OWN_TABLE, UNGUARDED), cook("rollout", OWN_TABLE, *changes)
    for key, processes in {"forward": (old, new), "back": (new, old)}.items():
        assert {each.post("/transfers", BODY, key).status_code for each in processes} == {201}
    assert new.amounts() == amounts


@pytest.mark.databases("postgresql")
def test_a_retry_may_race_an_old_process(cook):
    gate, pause = Gate(), ("    payment = Payment(", "    gate.wait()\n    payment = Payment(")
    old, new = cook("rollout", OWN_TABLE, UNGUARDED, pause, gate=gate), cook("rollout", OWN_TABLE)
    with gate.holding(lambda: old.post("/transfers", BODY)):
        assert new.post("/transfers", BODY).status_code == 201
    assert new.amounts() == [5]


def test_rolling_back_a_view_that_leaves_its_commit_to_the_guard(cook):
    view = first_block("docs/modes.md", "Leave the commit to the guard")
    switched_off = cook("rollout", WATCH, ("idem.protect(app, required=False)", view))
    assert [switched_off.post("/deposits", BODY).status_code for _ in range(2)] == [201, 201]
    assert switched_off.amounts() == [5, 5]

    removed = cook("modes", "Leave the commit to the guard", ("@idempotent(commit=True)\n", ""))
    assert (removed.post("/deposits", BODY).status_code, removed.amounts()) == (201, [5, 5])
