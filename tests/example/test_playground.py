"""The playground, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from example_app.demo import stalled
from example_app.loopback import serving
from tests.example.marks import sqlite_only

pytestmark = sqlite_only


@pytest.fixture
def page(browser, app, provider_app, operator):
    requested, errors = [], []
    with serving(app) as url, browser.new_page() as page:
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{url}/#{operator.api_key}")
        expect(page.locator("#balance")).to_have_text("500.00")
        yield page
    assert errors == []
    assert all(address.startswith(f"{url}/") for address in requested)


def press(page, label):
    page.get_by_role("button", name=label).click()


def expect_page(page, verdicts, balance):
    expect(page.locator(".verdict")).to_have_text(verdicts[::-1])
    expect(page.locator("#balance")).to_have_text(balance)


def test_a_payment_is_sent_retried_and_changed(page, transfers):
    page.get_by_label("Amount").fill("19.99")
    press(page, "Send a payment")
    expect_page(page, ["Paid"], "480.01")
    press(page, "Retry")
    press(page, "Change the amount")

    expect_page(page, ["Paid", "Replayed", "Mismatch"], "480.01")
    expect(page.locator("#entries td")).to_have_text(
        ["payout", "-19.99", "480.01", "deposit", "500.00", "500.00"]
    )
    assert transfers() == [1999]


def test_a_lost_response_is_recovered_by_a_retry(page, transfers):
    press(page, "Lose the response")
    expect_page(page, ["Lost"], "475.00")
    press(page, "Retry")

    expect_page(page, ["Lost", "Replayed"], "475.00")
    assert transfers() == [2500]


@pytest.mark.parametrize(("label", "clicks"), [("Double-click", 1), ("Send a payment", 2)])
def test_a_double_click_pays_once(page, provider_app, transfers, label, clicks):
    with stalled(provider_app):
        page.get_by_role("button", name=label).click(click_count=clicks)
        expect(page.locator("[data-outcome=running]")).to_have_count(1)

    expect(page.locator("[data-outcome=paid]")).to_have_count(1)
    expect(page.locator("#balance")).to_have_text("475.00")
    assert transfers() == [2500]


def test_failures_are_explained(page):
    page.get_by_label("Amount").fill("500.01")
    press(page, "Send a payment")
    expect(page.locator(".meaning")).to_have_text("The balance does not cover this amount.")

    page.evaluate("location.hash = 'wrong'")
    expect(page.get_by_role("alert")).to_contain_text("Open the link that the demo printed")
