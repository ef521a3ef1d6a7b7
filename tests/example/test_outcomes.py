from concurrent.futures import ThreadPoolExecutor

from example_app.demo import stalled
from example_app.extensions import idem
from tests.example.callers import Operator, error_of, new_key
from tests.example.marks import sqlite_only

pytestmark = sqlite_only

NOT_FOUND = 404, "KEY_NOT_FOUND"


def test_a_lost_answer_is_found_by_its_owner_alone(app, client, operator, player):
    key = new_key()
    assert error_of(operator.look_up(key)) == NOT_FOUND
    answer = player.post("deposits", 5, key=key).json

    outcome = operator.look_up(key).json
    assert (outcome["state"], outcome["status"], outcome["result"]) == ("completed", 201, answer)
    assert outcome["route"].endswith("/deposits")
    assert error_of(Operator(app).look_up(key)) == NOT_FOUND
    assert client.get(f"/operator/requests/{key}").status_code == 401


def test_a_key_of_one_api_key_is_hidden_from_the_others(operator, player):
    key, order = new_key(), {"playerId": player.id, "price": 5}
    answer = operator.post("/v1/orders", order, key=key).json
    assert operator.look_up(key).json["result"] == answer
    assert error_of(operator.look_up(key, api_key=operator.issue_api_key())) == NOT_FOUND


def test_a_running_request(operator, player, provider_app):
    send = player.payout()
    with ThreadPoolExecutor() as pool, stalled(provider_app) as provider_was_called:
        pool.submit(send)
        assert provider_was_called.wait(30)
        outcome = operator.look_up(send.keywords["key"]).json
    assert (outcome["state"], outcome["result"]) == ("running", None)


def test_a_discarded_payout_is_not_called_completed(operator, player, provider_app):
    send = player.payout(account="closed")
    send()
    idem.resolve(*idem.cases(), discard=True)
    outcome = operator.look_up(send.keywords["key"]).json
    assert (outcome["state"], outcome["status"], outcome["result"]) == ("discarded", None, None)


def test_a_secret_is_not_shown_again_and_an_empty_answer_is_null(operator):
    issue, revoke = new_key(), new_key()
    key_id = operator.post("/operator/api-keys", key=issue).json["id"]
    operator.send("DELETE", f"/operator/api-keys/{key_id}", key=revoke)

    assert operator.look_up(issue).json["result"] == {"id": key_id, "apiKey": None}
    outcome = operator.look_up(revoke).json
    assert (outcome["status"], outcome["result"]) == (204, None)


def test_what_is_no_key_is_not_found(operator):
    for key in ("%00", "%ff", "a/b", "k" * 5000):
        assert error_of(operator.look_up(key)) == NOT_FOUND
