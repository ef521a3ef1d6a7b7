"""The operator API's money, on every database."""

from collections import Counter
from functools import partial
from itertools import accumulate

from sqlalchemy import update

from example_app.extensions import db
from example_app.ledger import MAX_BALANCE, Player
from example_app.schemas import MAX_AMOUNT
from tests.example.callers import at_once, error_of, new_key, replayed
from tests.example.marks import on_each_database

pytestmark = on_each_database


def test_a_retried_deposit_moves_money_once(player):
    key = new_key()
    first, retry = (player.post("deposits", 250, key=key) for _ in range(2))
    changed = player.post("deposits", 251, key=key)

    assert (first.status_code, first.json["balance"], replayed(first)) == (201, 1250, False)
    assert (retry.status_code, retry.data, replayed(retry)) == (201, first.data, True)
    assert error_of(changed) == (422, "IDEMPOTENCY_KEY_REUSED")
    assert player.amounts == [1000, 250]


def test_a_refused_withdrawal_frees_its_key(player):
    withdraw = partial(player.post, "withdrawals", 1001, key=new_key())
    assert error_of(withdraw()) == (402, "INSUFFICIENT_FUNDS")
    player.post("deposits", 1)
    assert withdraw().json["balance"] == 0


def test_concurrent_copies_leave_one_entry(player):
    answers = at_once([partial(player.post, "withdrawals", 10, key=new_key())] * 16)

    assert {answer.status_code for answer in answers} <= {201, 409}
    assert player.amounts == [1000, -10]


def test_concurrent_requests_lose_no_update(player):
    answers = at_once(
        [partial(player.post, "deposits", 70), partial(player.post, "withdrawals", 30)] * 6
    )

    assert [answer.status_code for answer in answers] == [201] * 12
    assert player.balance == 1000 + 6 * (70 - 30)
    assert [entry["balance"] for entry in player.entries] == list(accumulate(player.amounts))


def test_concurrent_withdrawals_never_overdraw(player):
    answers = at_once([partial(player.post, "withdrawals", 300)] * 12)

    assert Counter(answer.status_code for answer in answers) == {201: 3, 402: 9}
    assert player.balance == 100


def test_a_balance_stops_at_its_limit(player):
    db.session.execute(update(Player).values(balance=MAX_BALANCE - MAX_AMOUNT))
    db.session.commit()

    assert player.post("deposits", MAX_AMOUNT).json["balance"] == MAX_BALANCE
    assert error_of(player.post("deposits", 1)) == (409, "BALANCE_LIMIT")


def test_a_name_comes_back_as_it_was_sent(operator):
    name = "<b>'Ünï' 名 " + "🎲" * 53
    created = operator.post("/operator/players", {"name": name})
    assert operator.get(f"/operator/players/{created.json['id']}").json["name"] == name
