from collections import Counter
from functools import partial

from example_app.extensions import limiter
from flask_idem.testing import expire_keys
from tests.example.callers import Operator, at_once, error_of, replayed
from tests.example.marks import on_each_database, sqlite_only

pytestmark = on_each_database

GOLD = {"currencyKey": "gold", "displayName": "Gold", "scope": "game", "precision": 2}


def award(player, amount=50, **credentials):
    body = {"triggerId": "level-10", "playerId": player.id, "amount": amount}
    return player.operator.post("/v1/awards", body, **credentials)


def order(player):
    created = player.operator.post("/v1/orders", {"playerId": player.id, "price": 400})
    return f"/v1/orders/{created.json['id']}"


@sqlite_only
def test_each_route_requires_a_key_and_replays(operator, player):
    routes = {
        "/v1/currencies": GOLD,
        "/v1/awards": {"triggerId": "t", "playerId": player.id, "amount": 50},
        "/v1/tournament-results": {"tournamentKey": "cup", "playerId": player.id, "place": 1},
        "/v1/orders": {"playerId": player.id, "price": 7},
        f"{order(player)}/reversal": None,
    }
    for number, (path, body) in enumerate(routes.items()):
        post = partial(operator.post, path, body)
        assert error_of(post(key=None)) == (400, "ACCESS_IDEMPOTENCY_REQUIRED")
        assert error_of(post(key="a b")) == (400, "ACCESS_IDEMPOTENCY_INVALID")
        first, retry = post(key=f"k:{number}"), post(key=f"k:{number}")
        assert first.status_code in (200, 201)
        assert (retry.data, replayed(retry)) == (first.data, True)
    assert player.amounts == [1000, -400, 50, -7, 400]


@sqlite_only
def test_keys_belong_to_the_api_key(operator):
    create = partial(operator.post, "/v1/currencies", key="k")
    silver = GOLD | {"currencyKey": "silver"}

    assert create(GOLD).json == GOLD
    assert error_of(create(silver)) == (409, "ACCESS_REPLAYED")
    assert create(silver, api_key=operator.issue_api_key()).json == silver


def test_a_new_key_does_not_repeat_a_currency_or_a_result(operator, player):
    create = partial(operator.post, "/v1/currencies")
    result = {"tournamentKey": "cup", "playerId": player.id, "place": 1}
    place = partial(operator.post, "/v1/tournament-results", result)

    assert create(GOLD).status_code == place().status_code == 201
    assert error_of(create(GOLD)) == (409, "CURRENCY_EXISTS")
    assert error_of(place()) == (409, "ALREADY_PLACED")
    assert create(GOLD | {"currencyKey": "GOLD"}).status_code == 201
    assert create(GOLD | {"currencyKey": "gold\n"}).status_code == 422


def test_racing_awards_with_different_keys_pay_once(player, monkeypatch):
    monkeypatch.setattr(limiter, "enabled", False)  # Its in-memory storage has a race of its own.
    answers = at_once([partial(award, player)] * 12)

    assert Counter(answer.status_code for answer in answers) == {201: 1, 200: 11}
    assert len({answer.data for answer in answers}) == 1
    assert player.amounts == [1000, 50]


@sqlite_only
def test_an_award_outlives_its_key(app, player):
    first = award(player, key="k")
    expire_keys(app)
    later = award(player, amount=99, key="k")

    assert (later.status_code, later.json) == (200, first.json)
    assert player.amounts == [1000, 50]


@sqlite_only
def test_operators_share_neither_triggers_nor_orders(app, player):
    other = Operator(app)

    assert award(player).status_code == award(other.add_player()).status_code == 201
    assert other.post(f"{order(player)}/reversal").status_code == 404


def test_racing_reversals_with_different_keys_refund_once(operator, player):
    answers = at_once([partial(operator.post, f"{order(player)}/reversal")] * 8)

    assert Counter(map(error_of, answers)) == {(200, None): 1, (409, "ALREADY_REVERSED"): 7}
    assert player.amounts == [1000, -400, 400]


@sqlite_only
def test_renaming_ignores_the_header(operator, player):
    for name, key in [("A", "k"), ("B", "k"), ("C", "mal formed"), ("D", None)]:
        response = operator.send("PUT", f"/v1/players/{player.id}/name", {"name": name}, key=key)
        assert response.json["name"] == name


@sqlite_only
def test_replays_count_against_the_rate_limit(config, operator):
    config["TANITAR_RATE_LIMIT"] = "3 per hour"
    create = partial(operator.post, "/v1/currencies", GOLD, key="k")
    answers = [create() for _ in range(4)]

    assert [answer.status_code for answer in answers] == [201, 201, 201, 429]
    assert [answer.headers["X-RateLimit-Remaining"] for answer in answers] == ["2", "1", "0", "0"]
    assert create(api_key=operator.issue_api_key()).status_code != 429
