"""Cookies and `flask.session`: replayed promptly, sealed, and undone with held commits."""

from hashlib import sha256

import pytest
from flask import (
    abort,
    flash,
    get_flashed_messages,
    make_response,
    render_template_string,
    request,
    session,
)

from tests.support.bank import KEY, THREE, is_replay

pytestmark = pytest.mark.databases("memory")


@pytest.fixture
def bank(make_bank):
    bank = make_bank(SECRET_KEY="for tests", TESTING=False)
    bank.app.get("/me")(lambda: {"flashes": get_flashed_messages(), **session})
    return bank


class Browser:
    def __init__(self, bank):
        self.client = bank.app.test_client()

    def post(self, key=KEY, **body):
        return self.client.post("/pay", headers={"Idempotency-Key": key, "Caller": "ann"}, **body)

    def state(self):
        cookie = self.client.get_cookie("theme")
        return self.client.get("/me").json, cookie and cookie.value


NOBODY = ({"flashes": []}, None)
ANN = ({"flashes": ["Welcome"], "user": 1}, "dark")


def sign_up(bank):
    session["user"] = bank.pay()[0]["id"]
    flash("Welcome")
    response = make_response("private answer", request.args.get("status", 201, int))
    response.set_cookie("theme", "dark")
    return response


@pytest.mark.databases(*THREE)
@pytest.mark.parametrize(("seconds", "state"), [(290, ANN), (310, NOBODY)])
def test_only_a_prompt_replay_logs_the_browser_in(bank, seconds, state):
    bank.route()(lambda: sign_up(bank))
    Browser(bank).post()  # The answer is lost.
    bank.sql(f"UPDATE idempotency_records SET written_at = written_at - {seconds * 1000}")
    browser = Browser(bank)
    assert is_replay(browser.post())
    assert browser.state() == state


def test_an_old_replay_does_not_undo_a_newer_change(bank):
    @bank.route()
    def add_to_cart():
        session.setdefault("cart", []).append(request.json)
        session.modified = True
        return {}

    browser = Browser(bank)
    for item in "ABA":
        browser.post(key=item, json=item)
    assert browser.state()[0]["cart"] == ["A", "B"]


def test_a_logout_is_replayed(bank):
    bank.route()(lambda: session.clear() or {})
    for browser in (Browser(bank), Browser(bank)):
        with browser.client.session_transaction() as cookie:
            cookie["user"] = 1
        browser.post()
        assert browser.state() == NOBODY
    assert bank.runs == 1


def test_the_guard_does_not_count_as_reading_the_session(bank):
    bank.route()(bank.pay)
    assert ["Vary" in bank.post().headers for _ in range(2)] == [False, False]


@pytest.mark.parametrize("ending", ["raise", "abort", "return"])
@pytest.mark.parametrize("atomic", [None, True])
def test_the_cookie_and_the_row_agree_after_a_failure(bank, atomic, ending):
    @bank.route(atomic=atomic)
    def view():
        response = sign_up(bank)
        response.status_code = 500
        return response if ending == "return" else abort(500) if ending == "abort" else 1 / 0

    browser = Browser(bank)
    assert browser.post().status_code == 500
    if atomic:
        assert (bank.amounts(), browser.state()) == ([], NOBODY)
    else:
        assert (bank.amounts(), browser.state()[0]) == ([5], ANN[0])


def test_the_tables_reveal_no_response_cookie_or_password(bank):
    bank.route()(lambda: sign_up(bank))
    for key in (KEY, KEY[::-1]):
        bank.post(key=key, json={"password": "guessable"})
    stored = bank.stored_bytes()
    for text in (b"private answer", b"Welcome", b"theme", KEY.encode()):
        assert text not in stored
        assert sha256(text).digest() not in stored
    # Were they not keyed, equal requests would show, and a guess could be checked.
    assert bank.sql("SELECT count(DISTINCT fingerprint) FROM idempotency_records") == [(2,)]


@pytest.mark.databases("sqlite")
def test_a_form_gives_a_new_browser_its_cookie_on_every_version_of_flask(bank):
    bank.app.get("/form", endpoint="form")(
        lambda: render_template_string("{{ idempotency_field() }}")
    )
    assert "idempotency_browser=" in bank.app.test_client().get("/form").headers["Set-Cookie"]
