import pytest

from flask_idem import UsageError, attempt
from tests.support.bank import EVERYWHERE

pytestmark = pytest.mark.databases("memory")

SECRET = "sk_0123456789"


@pytest.mark.databases(*EVERYWHERE)
def test_a_secret_is_shown_once(bank, caplog):
    caplog.set_level("DEBUG")
    shown = {"apiKey": SECRET, "keys": [{"apiKey": SECRET}], "card": {"pin": 1234}, "pin": "kept"}
    bank.route(secrets=["apiKey", "card.pin"])(lambda: shown)
    assert bank.post().json == shown
    hidden = {"apiKey": None, "keys": [{"apiKey": None}], "card": {"pin": None}, "pin": "kept"}
    assert bank.post().json == hidden
    assert SECRET.encode() not in bank.stored_bytes()
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    ("view", "cause"),
    [
        (lambda: {"api_key": SECRET}, "no field"),
        (lambda: f"Your key is {SECRET}", "not JSON"),
        (lambda: {"apiKey": SECRET, "curl": f"curl -u {SECRET}"}, "also appears"),
        (lambda: ({"apiKey": SECRET}, 201, {"Location": f"/keys/{SECRET}"}), "also appears"),
        (lambda: {"apiKey": SECRET, "limits": {SECRET: 5}}, "also appears"),
        (lambda: {"apiKey": f"{SECRET}/", "url": f"/?k={SECRET}%2F"}, "also appears"),
        (lambda: {"apiKey": [f"{SECRET}{n}" for n in range(200)], "x": f"{SECRET}7"}, "also"),
        (lambda: attempt.step("issue", lambda: {"apiKey": SECRET}), "holds the secret"),
    ],
)
def test_a_secret_that_would_leak_fails_the_request(bank, view, cause):
    bank.route(secrets=["apiKey"])(view)
    with pytest.raises(UsageError, match=cause) as raised:
        bank.post()
    assert SECRET not in str(raised.value)
    assert SECRET.encode() not in bank.stored_bytes()
    assert bank.count("records") == (cause == "holds the secret")  # That step has run, so a case.


def test_a_secret_that_a_domain_key_would_keep_fails_the_request(bank):
    bank.route(secrets=["apiKey"], commit=True)(
        lambda: {"apiKey": bank.idem.once("issue", 1, lambda: SECRET).value}
    )
    with pytest.raises(UsageError, match="also appears"):
        bank.post()
    assert bank.stored_bytes() == b""


def test_an_oversized_response_stores_not_even_its_location(make_bank):
    bank = make_bank(IDEMPOTENCY_MAX_RESPONSE_BYTES=5)
    bank.route(secrets=["apiKey"])(lambda: ({"apiKey": SECRET}, 201, {"Location": f"/{SECRET}"}))
    assert [bank.post().status_code for _ in range(2)] == [201, 410]
    assert SECRET.encode() not in bank.stored_bytes()


def test_a_mistake_found_after_a_real_commit_is_logged_and_no_body_is_stored(bank, caplog):
    bank.route(secrets=["apiKey"])(lambda: bank.pay() and {"api_key": SECRET})
    assert bank.post().json == {"api_key": SECRET}
    assert (bank.post().status_code, bank.amounts()) == (410, [5])
    assert "no field" in caplog.text


def test_a_cookie_that_holds_the_secret_is_not_replayed(bank):
    answer = {"apiKey": SECRET}, 201, {"Set-Cookie": f"key={SECRET}"}
    bank.route(secrets=["apiKey"])(lambda: answer)
    assert ["Set-Cookie" in bank.post().headers for _ in range(2)] == [True, False]


def test_a_secret_beyond_ascii_is_found_however_json_spells_it(bank):
    bank.route(secrets=["apiKey"], commit=True)(
        lambda: {"apiKey": bank.idem.once("issue", 1, lambda: f"{SECRET[:4]}ä{SECRET[:4]}").value}
    )
    with pytest.raises(UsageError, match="also appears"):
        bank.post()
