"""A form that its view shows again keeps its key, and can still be tried again."""

from dataclasses import replace

import pytest

from flask_idem import attempt
from flask_idem.policies import FORM
from tests.support.bank import THREE, is_replay
from tests.wire.shop import fields, heading

pytestmark = pytest.mark.databases("sqlite")

KEY = "idempotency_key"
either_status = pytest.mark.parametrize("status", [200, 422])


@pytest.mark.databases(*THREE)
@either_status
@pytest.mark.parametrize("mode", [{}, {"commit": True}, {"atomic": True}])
def test_the_same_correction_of_an_earlier_page_is_the_same_order(shop, status, mode):
    shop.refusal = status
    shop.app.config["WTF_CSRF_ENABLED"] = False  # Or a stale token would stop a second order.
    shop.open(lambda: [shop.bank.Payment.query.all(), shop.check_out()][1], **mode)
    browser, blank = shop.visit()
    shown_again = fields(browser.post("/pay", data=blank | {"amount": "500"}))
    for form in (shown_again, blank):
        assert browser.post("/pay", data=form | {"amount": "5"}).location == "/done"
    assert shop.bank.amounts() == [5]


@either_status
def test_the_same_values_are_tried_again_from_each_page_and_take_effect_once(shop, status):
    shop.refusal, shop.limit = status, 0
    shop.open()
    browser, form = shop.visit()
    for runs in (1, 2):
        page = browser.post("/pay", data=form)
        assert (heading(page), shop.bank.runs) == ("Too much", runs)
        form = fields(page)
    shop.limit = 100
    twin = shop.twin_of(browser)
    for sender in (browser, browser, twin):  # Only the twin's CSRF token stays good.
        assert sender.post("/pay", data=form).location == "/done"
    assert shop.bank.amounts() == [5]


def test_a_reload_of_a_stored_page_does_not_run_the_view(shop):
    shop.open(lambda: shop.form("Your message has been mailed"))
    browser, form = shop.visit()
    for runs in (1, 2):
        page, reloaded = (browser.post("/pay", data=form) for _ in range(2))
        assert (is_replay(reloaded), reloaded.text, shop.bank.runs) == (True, page.text, runs)
        form = fields(page)


WRITES = {
    "committed": lambda bank: bank.pay(),
    "flushed": lambda bank: bank.add() and bank.session.flush(),
    "pending": lambda bank: bank.add(),
    "step": lambda _: attempt.step("mail", lambda: None),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("atomic", [None, True])
def test_a_view_that_has_written_renders_a_new_key(shop, write, atomic):
    shop.open(lambda: [WRITES[write](shop.bank), shop.form("Next")][1], commit=True, atomic=atomic)
    browser, form = shop.visit()
    following = fields(browser.post("/pay", data=form))
    assert (following[KEY] != form[KEY], set(following)) == (True, set(form))


def test_the_key_is_new_where_a_corrected_form_would_be_a_mismatch(shop):
    shop.refusal = 200
    shop.open(policy=replace(FORM, changed_request_is_new=False))
    browser, form = shop.visit()
    shown_again = fields(browser.post("/pay", data=form | {"amount": "500"}))
    assert browser.post("/pay", data=shown_again).location == "/done"


def test_a_kept_key_is_escaped(shop):
    shop.open()
    browser, form = shop.visit()
    hostile = {KEY: '"><script>', "idempotency_shown_on": '"><script>', "amount": "500"}
    assert "<script>" not in browser.post("/pay", data=form | hostile).text
