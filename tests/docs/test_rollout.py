"""Each stage of the page on live APIs, as it is printed."""

import pytest

from tests.docs.recipes import first_block
from tests.support.bank import Gate

pytestmark = pytest.mark.databases("sqlite", "postgresql")

WATCH, OWN_TABLE = "1. Watch which clients send keys", "Moving from a table of your own"
HONOUR_KEYS = ", policy=replace(policies.DEFAULT, ignores_optional_key=True)", ""
UNGUARDED = "@idempotent(atomic=True)\n", ""
ONLY_READ = "    if key:\n", "    if False:\n"
BODY = {"amount": 5}


def send(bank, key):
    headers = {"X-API-Key": "demo", "User-Agent": "till/1"}
    headers |= {} if key is None else {"Idempotency-Key": key}
    return bank.app.test_client().post("/payments", json=BODY, headers=headers).status_code


def test_watching_changes_nothing_and_reports_each_client(cook, caplog):
    bank = cook("rollout", WATCH)
    keys = None, "one", "one", "a,b"
    assert ([send(bank, key) for key in keys], bank.amounts()) == ([201] * 4, [5] * 4)
    assert caplog.messages == [
        f"POST /payments: {'ignored' if key else 'unprotected'}, key {key!r} from 'till/1'"
        for key in keys
    ]


@pytest.mark.parametrize(
    ("changes", "keyless"), [((), 201), ((("app, required=False", "app"),), 400)]
)
def test_keys_are_honoured_and_then_required(cook, changes, keyless):
    bank = cook("rollout", WATCH, HONOUR_KEYS, *changes)
    assert [send(bank, key) for key in ("one", "one", None)] == [201, 201, keyless]
    assert bank.app.test_cli_runner().invoke(args="idem routes --strict").exit_code == 0
    assert len(bank.amounts()) == 1 + (keyless == 201)


@pytest.mark.parametrize(("changes", "amounts"), [((), [5, 5]), ((ONLY_READ,), [5, 5, 5])])
def test_a_retry_may_cross_between_old_and_new_processes(cook, changes, amounts):
    old, new = cook("rollout", OWN_TABLE, UNGUARDED), cook("rollout", OWN_TABLE, *changes)
    for key, processes in {"forward": (old, new), "back": (new, old)}.items():
        assert {each.post("/transfers", BODY, key).status_code for each in processes} == {201}
    assert new.amounts() == amounts


def test_the_own_table_works_while_keys_are_ignored_or_absent(cook):
    view = first_block("docs/rollout.md", OWN_TABLE)
    bank = cook("rollout", WATCH, ("@outcome_reached", f"{view}\n@outcome_reached"))
    client, headers = bank.app.test_client(), {"X-API-Key": "demo"}
    assert client.post("/transfers", json=BODY, headers=headers).status_code == 201
    assert [bank.post("/transfers", BODY).json for _ in range(2)] == [{"id": 2}] * 2


@pytest.mark.databases("postgresql")
def test_a_retry_may_race_an_old_process(cook):
    gate, pause = Gate(), ("    payment = Payment(", "    gate.wait()\n    payment = Payment(")
    old, new = cook("rollout", OWN_TABLE, UNGUARDED, pause, gate=gate), cook("rollout", OWN_TABLE)
    with gate.holding(lambda: old.post("/transfers", BODY)):
        assert new.post("/transfers", BODY).status_code == 201
    assert new.amounts() == [5]


def test_rolling_back_a_view_that_leaves_its_commit_to_the_guard(cook):
    view = first_block("docs/modes.md", "Leave the commit to the guard")
    at_stage_one = cook("rollout", WATCH, ("@outcome_reached", f"{view}\n@outcome_reached"))
    assert [at_stage_one.post("/deposits", BODY).status_code for _ in range(2)] == [201, 201]
    assert at_stage_one.amounts() == [5, 5]

    removed = cook("modes", "Leave the commit to the guard", ("@idempotent(commit=True)\n", ""))
    assert (removed.post("/deposits", BODY).status_code, removed.amounts()) == (201, [5, 5])
