"""A replay acts on a browser that missed the answer, and never on one that received it."""

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from flask import make_response, request, session
from msgspec import msgpack

from flask_idem.storage import identity
from tests.support.bank import is_replay

pytestmark = pytest.mark.databases("memory")

RECEIPTS = "idempotency_receipts"


@pytest.fixture
def bank(make_bank):
    bank = make_bank(SECRET_KEY="for tests")
    bank.app.get("/session")(lambda: dict(session))
    bank.plain_route("/logout")(lambda: session.clear() or "")

    @bank.route("/theme")
    def set_theme():
        response = make_response("")
        response.set_cookie("theme", request.json)
        return response

    return bank


def send(browser, path, key, body=None, **options):
    headers = {"Idempotency-Key": key, "Caller": "ann"}
    return browser.post(path, json=body or {}, headers=headers, **options)


def cookie(browser, name):
    found = browser.get_cookie(name)
    return found and found.value


@pytest.mark.parametrize("answer", [dict, lambda: iter(["streamed"])])
@pytest.mark.parametrize("was_first_answer_lost", [False, True])
def test_a_login_that_is_sent_again_does_not_undo_a_logout(bank, was_first_answer_lost, answer):
    account = {"password": "old"}

    @bank.route("/login")
    def log_in():
        assert request.json == account
        session["user"] = "ann"
        return answer()

    browser = bank.app.test_client()
    if was_first_answer_lost:
        send(bank.app.test_client(), "/login", "first", {"password": "old"}, buffered=True)
    send(browser, "/login", "first", {"password": "old"}, buffered=True)
    assert browser.get("/session").json == {"user": "ann"}
    browser.post("/logout")
    account["password"] = "new"
    assert is_replay(send(browser, "/login", "first", {"password": "old"}))
    assert browser.get("/session").json == {}


def test_a_cart_stays_empty_after_the_checkout(bank):
    bank.route("/add")(lambda: session.update(cart=[request.json]) or "")
    bank.route("/buy")(lambda: session.pop("cart"))
    browser = bank.app.test_client()
    send(browser, "/add", "add", "kettle")
    assert send(browser, "/buy", "buy").json == ["kettle"]
    assert is_replay(send(browser, "/add", "add", "kettle"))
    assert browser.get("/session").json == {}


@pytest.mark.parametrize("has_receipts", [True, False])
def test_a_cookie_keeps_its_newer_value(bank, has_receipts):
    browser = bank.app.test_client()
    for theme in ("dark", "light"):
        send(browser, "/theme", theme, theme)
    if not has_receipts:
        browser.delete_cookie(RECEIPTS)
    assert is_replay(send(browser, "/theme", "dark", "dark"))
    assert cookie(browser, "theme") == "light"


def test_a_cookie_that_has_been_deleted_since_stays_deleted(bank):
    browser = bank.app.test_client()
    send(browser, "/theme", "key", "dark")
    browser.delete_cookie("theme")
    assert "Set-Cookie" not in send(browser, "/theme", "key", "dark").headers


def test_a_missed_cookie_replaces_the_value_that_was_found_which_is_not_stored(bank):
    lost, browser = bank.app.test_client(), bank.app.test_client()
    for client in (lost, browser):
        client.set_cookie("theme", "the old value")
        send(client, "/theme", "key", "dark")
    assert (cookie(browser, "theme"), bank.runs) == ("dark", 1)
    assert cookie(browser, RECEIPTS) == cookie(lost, RECEIPTS)

    ((payload,),) = bank.sql("SELECT payload FROM idempotency_records")
    secret = identity.request_secret(("ann",), "header:idempotency-key", "key")
    sealed = msgpack.decode(payload[1:])
    opened = AESGCM(secret).decrypt(sealed[:12], sealed[12:], None)
    assert (b"theme=dark" in opened, b"old value" in opened) == (True, False)


def test_the_cookie_holds_the_last_16_receipts_and_nothing_else(bank):
    browser, issued = bank.app.test_client(), []
    browser.set_cookie(RECEIPTS, "not a receipt." + "x" * 3000)
    for number in range(20):
        send(browser, "/theme", str(number), "dark")
        issued.append(cookie(browser, RECEIPTS).split(".")[-1])
        assert cookie(browser, RECEIPTS).split(".") == issued[-16:]
    assert len(set(issued)) == 20


def test_the_cookie_lasts_five_minutes_and_reaches_as_far_as_the_session(bank):
    bank.app.config["SESSION_COOKIE_DOMAIN"] = "shop.test"
    answer = send(bank.app.test_client(), "/theme", "key", "dark", base_url="https://shop.test")
    _, *flags = answer.headers.getlist("Set-Cookie")[-1].split("; ")
    reach = {"Domain=shop.test", "Path=/", "SameSite=Lax", "Secure"}
    assert set(flags) == reach | {"HttpOnly", "Max-Age=300"}


def test_an_answer_that_leaves_the_browser_alone_has_no_receipt(bank):
    bank.route()(bank.pay)
    assert ["Set-Cookie" in bank.post().headers for _ in range(2)] == [False, False]
