import json
from functools import partial

import pytest

from tests.example.callers import Operator, at_once, error_of
from tests.example.marks import on_each_database, sqlite_only

pytestmark = on_each_database


def operation(player, amount, operation_id="round-1"):
    return {"operationId": operation_id, "playerId": player.id, "amount": amount}


@sqlite_only
@pytest.mark.parametrize(
    ("kind", "operation_id", "balance"), [("debit", "round-1", 700), ("credit", 7, 1300)]
)
def test_a_retry_with_a_fresh_signature_is_already_processed(
    operator, player, kind, operation_id, balance
):
    body = operation(player, 300, operation_id)
    first = operator.call_wallet(kind, body, age=60).json
    retry = operator.call_wallet(kind, body).json

    assert (first["operationId"], first["alreadyProcessed"]) == (operation_id, False)
    assert retry == first | {"alreadyProcessed": True}
    assert player.balance == first["balance"] == balance


def test_a_refusal_is_the_outcome_for_good(operator, player):
    debit = partial(operator.call_wallet, "debit", operation(player, 1500))
    first = debit()
    player.post("deposits", 1000)
    retry = debit()

    assert error_of(first) == error_of(retry) == (402, "INSUFFICIENT_FUNDS")
    assert retry.json["alreadyProcessed"] is True
    assert player.balance == 2000


def test_concurrent_copies_wait_for_the_one_outcome(operator, player):
    answers = at_once([partial(operator.call_wallet, "debit", operation(player, 10))] * 8)

    assert sorted(answer.json["alreadyProcessed"] for answer in answers) == [False] + [True] * 7
    assert player.amounts == [1000, -10]


@sqlite_only
def test_a_conflict_moves_no_money(operator, player):
    operator.call_wallet("debit", operation(player, 10))
    for kind, amount in [("debit", 11), ("credit", 10)]:
        response = operator.call_wallet(kind, operation(player, amount))
        assert error_of(response) == (409, "IDEMPOTENCY_CONFLICT")
    assert player.amounts == [1000, -10]


@sqlite_only
def test_a_bad_signature_gets_neither_money_nor_a_replay(app, operator, player):
    debit = partial(operator.call_wallet, "debit", operation(player, 10))
    assert debit().status_code == 200

    changes = [
        {"path": "/wallet/credit"},
        {"data": json.dumps(operation(player, 10, "round-2"))},
        {"X-Operator-Id": Operator(app).id},
        {"X-Operator-Id": "nobody"},
        {"X-Timestamp": "9" * 400},
        {"X-Timestamp": "noon"},
        {"X-Signature": "é"},
    ]
    answers = [debit(secret="wrong"), debit(age=400), debit(age=-400)]
    answers += [debit(tamper=change) for change in changes]
    assert {error_of(answer) for answer in answers} == {(401, "INVALID_SIGNATURE")}
    assert player.amounts == [1000, -10]


@sqlite_only
def test_a_call_needs_an_operation_id_and_a_player_of_its_own(app, operator, player):
    assert operator.call_wallet("debit", {"playerId": player.id, "amount": 1}).status_code == 400
    foreign = Operator(app).call_wallet("debit", operation(player, 1))
    assert error_of(foreign) == (404, "PLAYER_NOT_FOUND")
