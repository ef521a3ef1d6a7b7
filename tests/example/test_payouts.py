from contextlib import suppress
from functools import partial
from itertools import count
from uuid import UUID

import pytest
import requests
from flask import request_started
from sqlalchemy import select

from example_app import merchant
from example_app.extensions import db, idem
from example_app.payouts import Payout, make_payout, refund_payout
from flask_idem import UsageError
from flask_idem.testing import run_tasks
from tests.example.callers import Operator, at_once, error_of, losing_answers, replayed
from tests.example.marks import on_each_database, sqlite_only
from tests.support.servers import Gunicorn, wait_until

pytestmark = on_each_database

REFUSED, GIVEN_UP = (422, "PAYOUT_REFUSED"), (409, "IDEMPOTENCY_OUTCOME_UNKNOWN")


def test_a_retried_payout_pays_once(player, transfers):
    send = player.payout()
    first, retry = send(), send()

    assert (first.status_code, first.json["status"]) == (201, "paid")
    assert (retry.json, replayed(retry)) == (first.json, True)
    assert (player.amounts, transfers()) == ([1000, -300], [300])


def test_a_refused_payout_is_refunded_once_and_never_sent_again(app, player, provider_app):
    send, calls = player.payout(account="closed-1"), []
    with request_started.connected_to(calls.append, provider_app):
        refusal = send()
        assert (error_of(refusal), error_of(send())) == (REFUSED, GIVEN_UP)
        assert (run_tasks(app), error_of(send()), run_tasks(app)) == (1, GIVEN_UP, 0)
    assert (player.amounts, status_of(player), len(calls)) == ([1000, -300, 300], "refused", 1)

    (case,) = idem.cases()
    assert (case.kind, case.arguments[0][0]) == ("failed task", UUID(player.id))
    assert case.error.startswith("GiveUp: The provider refused payout")
    with pytest.raises(UsageError, match="must not run again"):
        idem.resolve(case, free=True)
    body = '{"code": "PAYOUT_REFUSED"}'
    closing = ["idem", "resolve", case.id, "--status", "422", "--body", body]
    assert app.test_cli_runner().invoke(args=closing).exit_code == 0
    assert (error_of(send()), idem.cases(), player.balance) == (REFUSED, [], 1000)


@pytest.mark.usefixtures("provider_app")
def test_refusals_that_look_alike_are_each_refunded_once(app, player):
    assert [error_of(player.payout(100, "closed")()) for _ in range(4)] == [REFUSED] * 4

    def refund():
        with app.app_context():
            refund_payout(UUID(player.id), 100, "closed")

    at_once([refund] * 4)
    assert run_tasks(app) == 4
    assert player.amounts == [1000, *[-100] * 4, *[100] * 4]


@sqlite_only
@pytest.mark.usefixtures("provider_app")
def test_a_refusal_is_refunded_with_replay_switched_off(app, make_app):
    app = make_app(S2S_IDEMPOTENCY_ENABLED="false", PROVIDER_URL=app.config["PROVIDER_URL"])
    with app.app_context():
        player = Operator(app).add_player(balance=1000)
        assert (error_of(player.payout(account="closed")()), run_tasks(app)) == (REFUSED, 1)
        assert player.amounts == [1000, -300, 300]


@sqlite_only
def test_a_payout_that_may_have_been_paid_is_not_refunded(
    app, player, provider_app, transfers, monkeypatch
):
    monkeypatch.setattr(make_payout, "retries", 1)
    send = player.payout()
    with losing_answers(provider_app):
        assert send().status_code == 503
        assert wait_until(lambda: run_tasks(app)) == 1  # That is refund_payout.

    assert (error_of(send()), [case.kind for case in idem.cases()]) == (GIVEN_UP, ["failed task"])
    assert (player.amounts, status_of(player), transfers()) == ([1000, -300], "held", [300])


@sqlite_only
def test_the_provider_is_not_called_without_funds(app, player, transfers):
    send = player.payout(1001)
    assert error_of(send()) == (402, "INSUFFICIENT_FUNDS")
    foreign = Operator(app).post(f"{player.path}/payouts", {"amount": 1, "account": "a"})
    assert error_of(foreign) == (404, "PLAYER_NOT_FOUND")
    assert transfers() == []

    player.post("deposits", 1)
    assert send().json["status"] == "paid"


@sqlite_only
def test_funds_stay_held_while_the_provider_gives_no_answer(player, provider_app, transfers):
    send = player.payout()
    with losing_answers(provider_app):
        unanswered = send()
    assert (*error_of(unanswered), unanswered.headers["Retry-After"]) == (503, "PAYOUT_HELD", "1")
    assert player.balance == 700

    changed = player.payout(301)(**send.keywords)
    assert error_of(changed) == (422, "IDEMPOTENCY_KEY_REUSED")
    assert send().json["status"] == "paid"
    assert (player.amounts, transfers()) == ([1000, -300], [300])


@sqlite_only
def test_a_payout_that_nobody_retries_is_finished(app, operator, player, provider_app, transfers):
    send = player.payout()
    look_up = partial(operator.look_up, send.keywords["key"])
    with losing_answers(provider_app):
        assert (send().status_code, run_tasks(app)) == (503, 0)
    assert (look_up().json["state"], status_of(player)) == ("unfinished", "held")

    assert run_tasks(app) == 1
    outcome = look_up().json
    assert (outcome["state"], outcome["result"]["status"]) == ("completed", "paid")
    assert (status_of(player), player.amounts, transfers()) == ("paid", [1000, -300], [300])

    late_retry = send()
    assert (late_retry.status_code, late_retry.json) == (201, outcome["result"])
    assert (player.amounts, transfers()) == ([1000, -300], [300])


@sqlite_only
@pytest.mark.parametrize("is_retried", [True, False])
def test_a_refusal_that_comes_late_is_refunded(app, operator, player, provider_app, is_retried):
    send = player.payout(account="closed")
    with losing_answers(provider_app):
        assert send().status_code == 503
    if is_retried:
        assert error_of(send()) == REFUSED

    assert (run_tasks(app), error_of(send())) == (1, GIVEN_UP)
    assert operator.look_up(send.keywords["key"]).json["state"] == "unknown"
    assert (player.amounts, status_of(player)) == ([1000, -300, 300], "refused")


@sqlite_only
def test_nothing_is_held_when_no_provider_is_set(player):
    assert error_of(player.payout()()) == (501, "NO_PROVIDER")
    assert player.balance == 1000


@pytest.mark.databases("sqlite", pytest.param("postgresql", marks=pytest.mark.thorough))
def test_killed_at_each_moment_it_pays_once_whether_or_not_it_is_retried(
    app, operator, transfers, merchant_app
):
    """The payout that is killed at the n-th moment has the amount n, and a player of its own.

    Where that leaves funds held, a twin of 500 + n is killed likewise, and is not retried in time.
    """
    environment = {name: app.config[name] for name in ("PROVIDER_URL", "WEBHOOK_URL")}
    environment["IDEMPOTENCY_LEASE_SECONDS"] = 0.5
    players, wreckage = {}, set()

    def send(amount, **headers):
        player = players[amount]
        return requests.post(
            f"{server.url}{player.path}/payouts",
            json={"amount": amount, "account": "savings"},
            headers=operator.headers(key=player.id) | headers,
            timeout=60,
        )

    def survives(amount, moment):
        players[amount] = operator.add_player(balance=1000)
        with suppress(requests.ConnectionError):
            return send(amount, **{"Die-At": str(moment)}) is not None

    def retry(amount):
        response = send(amount)
        assert response.status_code in (201, 409), server.log()
        return response.ok and response.json()

    def nothing_is_held():
        run_tasks(app)
        return all(status_of(player) != "held" for player in players.values())

    with Gunicorn("tests.example.doomed:create_app()", env=environment, preload=True) as server:
        for moment in count(1):
            if survives(moment, moment):
                break
            wreckage.add((status := status_of(players[moment]), moment in transfers()))
            if status == "held":
                assert not survives(500 + moment, moment)
        for amount in range(1, moment):
            wait_until(partial(retry, amount))
        wait_until(nothing_is_held, 120)
        assert sorted(transfers()) == sorted(players)
        answers = [wait_until(partial(retry, amount)) for amount in sorted(players)]

    assert wreckage == {(None, False), ("held", False), ("held", True), ("paid", True)}
    assert {answer["status"] for answer in answers} == {"paid"}
    assert sorted(transfers()) == sorted(players)
    run_tasks(app)
    announced = [event["data"] for event in merchant.events(merchant_app)]
    assert sorted(announced, key=lambda payout: payout["amount"]) == answers
    for amount, player in players.items():
        assert (player.amounts, status_of(player)) == ([1000, -amount], "paid")


@pytest.mark.databases("sqlite", pytest.param("postgresql", marks=pytest.mark.thorough))
@pytest.mark.usefixtures("provider_app")
def test_killed_at_each_moment_a_refusal_is_refunded_once(app, operator, merchant_app):
    environment = {name: app.config[name] for name in ("PROVIDER_URL", "WEBHOOK_URL")}
    environment["IDEMPOTENCY_LEASE_SECONDS"] = 0.5
    players = []

    def all_are_settled():
        run_tasks(app)
        return {status_of(player) for player in players} == {None, "refused"}

    with Gunicorn("tests.example.doomed:create_app()", env=environment, preload=True) as server:
        for moment in count(1):
            players.append(operator.add_player(balance=1000))
            with suppress(requests.ConnectionError):
                requests.post(
                    f"{server.url}{players[-1].path}/payouts",
                    json={"amount": 300, "account": "closed"},
                    headers=operator.headers() | {"Die-At": str(moment)},
                    timeout=60,
                )
                break
    assert {status_of(player) for player in players} == {None, "held", "refunding"}
    wait_until(all_are_settled, 120)

    refunded = [player for player in players if status_of(player)]
    for player in players:
        assert player.amounts == ([1000, -300, 300] if player in refunded else [1000])
    events = [event["type"] for event in merchant.events(merchant_app)]
    assert events == ["payout.refused"] * len(refunded)


def status_of(player):
    db.session.remove()
    statuses = select(Payout.status).filter_by(player_id=UUID(player.id))
    return db.session.scalars(statuses).one_or_none()
