"""Real clicks, in headless Chromium."""

import time
from threading import Event

import pytest
from flask import request
from playwright.sync_api import expect

from example_app.loopback import serving
from flask_idem.policies import HEADER_OR_FORM
from tests.example.conftest import browser  # noqa: F401

pytestmark = pytest.mark.databases("sqlite")


@pytest.fixture
def visit(browser, shop):  # noqa: F811
    with serving(shop.app) as url, browser.new_page() as page:
        yield lambda: page.goto(f"{url}/form") and page


def pay(page, amount=None):
    if amount:
        page.locator("[name=amount]").fill(amount)
    page.get_by_role("button").click()


def expect_heading(page, text):
    expect(page.get_by_role("heading")).to_have_text(text)


@pytest.mark.parametrize("view_ms", [0, 250])
@pytest.mark.parametrize("gap_ms", [0, 50, 150, 250, 400])
def test_a_double_click_orders_once_and_thanks_once(shop, visit, gap_ms, view_ms):
    has_clicked_twice = Event()

    @shop.app.before_request
    def be_slow():
        if request.path == "/done":  # So the second click lands on the form, at any gap.
            has_clicked_twice.wait(30)
            time.sleep(0.2)

    shop.open(lambda: time.sleep(view_ms / 1000) or shop.check_out())
    page, methods = visit(), []
    page.on("request", lambda sent: methods.append(sent.method))
    box = page.get_by_role("button").bounding_box()
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    time.sleep(gap_ms / 1000)
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    has_clicked_twice.set()
    expect_heading(page, "ann: Thank you")
    assert shop.bank.amounts() == [5]
    assert methods.count("POST") == 2 or gap_ms == 0  # Chromium may merge clicks that are so close.


def test_back_and_the_same_form_says_so_and_does_not_undo_a_logout(shop, visit):
    shop.open()
    page = visit()
    pay(page)
    expect_heading(page, "ann: Thank you")
    page.context.clear_cookies(name="session")
    page.go_back()
    pay(page)
    expect_heading(page, "None:")

    shop.let_pass(11)
    page.go_back()
    pay(page)
    expect_heading(page, "You have already sent this form")
    page.get_by_role("link").click()
    expect_heading(page, "None:")
    assert shop.bank.amounts() == [5]


@pytest.mark.parametrize("status", [200, 422])
def test_back_twice_and_the_same_correction_orders_once(shop, visit, status):
    shop.refusal = status
    shop.app.config["WTF_CSRF_ENABLED"] = False  # Or a stale token would stop a second order.
    shop.open()
    page = visit()
    pay(page, "500")
    expect_heading(page, "Too much")
    pay(page, "7")
    expect_heading(page, "ann: Thank you")
    shop.let_pass(11)
    page.evaluate("setTimeout(() => history.go(-2))")
    expect_heading(page, "Order")
    pay(page, "7")
    expect_heading(page, "You have already sent this form")
    assert shop.bank.amounts() == [7]


def test_fetch_gets_json_where_the_form_gets_a_page(shop, visit):
    shop.open(policy=HEADER_OR_FORM)
    page = visit()
    body = "new URLSearchParams(new FormData(document.forms[0]))"
    send = f"fetch('/pay', {{method: 'POST', body: {body}}})"
    assert "Thank you" in page.evaluate(f"{send}.then(answer => answer.text())")
    shop.let_pass(11)
    error = page.evaluate(f"{send}.then(answer => answer.json())")
    assert error["code"] == "IDEMPOTENCY_ALREADY_SENT"
    pay(page)
    expect_heading(page, "You have already sent this form")
