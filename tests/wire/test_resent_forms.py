"""What a visitor gets for sending the same form again."""

import pytest
from flask import redirect

from flask_idem.policies import DEFAULT, FORM
from tests.support.bank import is_replay
from tests.wire.shop import heading

pytestmark = pytest.mark.databases("sqlite")

THANKED, SENT_BEFORE = "ann: Thank you", "You have already sent this form"


@pytest.mark.parametrize(
    ("was_received", "seconds", "status", "shown"),
    [
        (True, 0, 200, THANKED),
        (True, 11, 409, SENT_BEFORE),
        (False, 0, 200, THANKED),
        (False, 280, 200, THANKED),
        (False, 301, 409, SENT_BEFORE),
    ],
)
def test_a_resend_gets_the_redirect_or_is_told_that_it_was_sent(
    shop, was_received, seconds, status, shown
):
    """The view has cleared the session, so `CSRFProtect` refuses a browser that got the answer."""
    shop.open()
    browser, form = shop.visit()
    (browser if was_received else shop.twin_of(browser)).post("/pay", data=form)
    shop.let_pass(seconds)
    again = browser.post("/pay", data=form, follow_redirects=True)
    assert (again.status_code, heading(again), shop.bank.runs) == (status, shown, 1)


def test_a_stale_csrf_token_is_still_refused_for_a_form_that_has_not_run(shop):
    shop.open()
    browser, form = shop.visit()
    browser.post("/pay", data=form)
    for sender, changes in [(browser, {"amount": "6"}), (shop.visit()[0], {})]:
        refusal = sender.post("/pay", data=form | changes)
        assert (refusal.status_code, "CSRF" in refusal.text) == (400, True)
    assert shop.bank.runs == 1


def test_a_stale_csrf_token_does_not_show_a_stored_page_after_a_logout(shop):
    shop.open(lambda: "Your account number")
    browser, form = shop.visit()
    browser.post("/pay", data=form)
    browser.delete_cookie("session")
    again = browser.post("/pay", data=form)
    assert (again.status_code, heading(again), shop.bank.runs) == (409, SENT_BEFORE, 1)


@pytest.mark.parametrize("by_replay", [False, True])
def test_a_redirect_that_sets_no_cookie_has_a_receipt_too(shop, by_replay):
    shop.open(lambda: redirect("/done?order=1&new"))
    browser, form = shop.visit()
    if by_replay:
        shop.twin_of(browser).post("/pay", data=form)
    browser.post("/pay", data=form)
    shop.let_pass(11)
    page = browser.post("/pay", data=form)
    assert (page.status_code, "IDEMPOTENCY_ALREADY_SENT" in page.text) == (409, True)
    assert '<a href="/done?order=1&amp;new">' in page.text


@pytest.mark.parametrize("answer", [("Your ticket", 200), ("", 307, {"Location": "/elsewhere"})])
def test_any_other_answer_is_replayed(shop, answer):
    shop.open(lambda: shop.bank.pay() and answer)
    browser, form = shop.visit()
    browser.post("/pay", data=form)
    shop.let_pass(3600)
    assert is_replay(browser.post("/pay", data=form))


def test_other_policies_replay_a_redirect_at_any_age(shop):
    shop.app.config["WTF_CSRF_ENABLED"] = False
    shop.open(lambda: redirect("/done"), policy=DEFAULT)
    shop.bank.post()
    shop.let_pass(3600)
    assert is_replay(shop.bank.post())


@pytest.mark.parametrize(
    ("location", "is_linked"),
    [
        *((safe, True) for safe in ("/a:b", "done", "?at=1:2", "//a.test/", "HTTPS://a.test/")),
        *((other, False) for other in ("javascript:x", " Java\tScript:x", "data:,", "app://x")),
    ],
)
def test_the_page_links_only_to_a_web_address(location, is_linked):
    error = FORM.error("already_sent", "", location=location)
    assert ("<a " in error.get_body(), error.link is not None) == (is_linked, is_linked)
