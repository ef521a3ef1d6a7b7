from contextlib import suppress
from functools import partial
from itertools import count
from uuid import UUID

import requests
from flask import request_finished
from sqlalchemy import select

from example_app.extensions import db
from example_app.payouts import Payout
from tests.example.callers import Operator, error_of, new_key, replayed
from tests.example.marks import on_each_database, sqlite_only
from tests.support.servers import Gunicorn, wait_until

pytestmark = on_each_database


def payout(player, amount=300, account="savings"):
    """A function that sends this payout, with the same key each time."""
    body = {"amount": amount, "account": account}
    return partial(player.operator.post, f"{player.path}/payouts", body, key=new_key())


def test_a_retried_payout_pays_once(player, transfers):
    send = payout(player)
    first, retry = send(), send()

    assert (first.status_code, first.json["status"]) == (201, "paid")
    assert (retry.json, replayed(retry)) == (first.json, True)
    assert (player.amounts, transfers()) == ([1000, -300], [300])


def test_a_refusal_returns_the_funds_once(player, transfers):
    send = payout(player, account="closed-1")

    assert send().json["status"] == send().json["status"] == "refused"
    assert (player.amounts, transfers()) == ([1000, -300, 300], [])


@sqlite_only
def test_the_provider_is_not_called_without_funds(app, player, transfers):
    send = payout(player, 1001)
    assert error_of(send()) == (402, "INSUFFICIENT_FUNDS")
    foreign = Operator(app).post(f"{player.path}/payouts", {"amount": 1, "account": "a"})
    assert error_of(foreign) == (404, "PLAYER_NOT_FOUND")
    assert transfers() == []

    player.post("deposits", 1)
    assert send().json["status"] == "paid"


@sqlite_only
def test_funds_stay_held_while_the_provider_gives_no_answer(player, provider_app, transfers):
    def lose(_sender, response):
        response.status = 502

    send = payout(player)
    with request_finished.connected_to(lose, provider_app):
        unanswered = send()
    assert (unanswered.status_code, unanswered.headers["Retry-After"]) == (503, "1")
    assert player.balance == 700

    changed = payout(player, 301)(**send.keywords)
    assert error_of(changed) == (422, "IDEMPOTENCY_KEY_REUSED")
    assert send().json["status"] == "paid"
    assert (player.amounts, transfers()) == ([1000, -300], [300])


@sqlite_only
def test_nothing_is_held_when_no_provider_is_set(player):
    assert error_of(payout(player)()) == (501, "NO_PROVIDER")
    assert player.balance == 1000


def test_killed_at_each_moment_and_retried_it_pays_once(config, operator, transfers):
    """The payout that is killed at the n-th moment has the amount n, and a player of its own."""
    environment = {"PROVIDER_URL": config["PROVIDER_URL"], "IDEMPOTENCY_LEASE_SECONDS": 0.5}
    players, wreckage = {}, set()

    def send(amount, **headers):
        player = players[amount]
        return requests.post(
            f"{server.url}{player.path}/payouts",
            json={"amount": amount, "account": "savings"},
            headers=operator.headers(key=player.id) | headers,
            timeout=60,
        )

    def survives(moment):
        with suppress(requests.ConnectionError):
            return send(moment, **{"Die-At": str(moment)})

    def retry(amount):
        response = send(amount)
        assert response.status_code in (201, 409), server.log()
        return response.ok and response.json()

    with Gunicorn("tests.example.doomed:create_app()", env=environment, preload=True) as server:
        for moment in count(1):
            players[moment] = operator.add_player(balance=1000)
            if survives(moment) is not None:
                break
            wreckage.add((status_of(players[moment]), moment in transfers()))
        answers = [wait_until(partial(retry, amount)) for amount in players]

    assert wreckage == {(None, False), ("held", False), ("held", True), ("paid", True)}
    assert {answer["status"] for answer in answers} == {"paid"}
    assert sorted(transfers()) == list(players)
    for amount, player in players.items():
        assert (player.amounts, status_of(player)) == ([1000, -amount], "paid")


def status_of(player):
    db.session.remove()
    statuses = select(Payout.status).filter_by(player_id=UUID(player.id))
    return db.session.scalars(statuses).one_or_none()
