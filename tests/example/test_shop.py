"""The checkout, in headless Chromium."""

import time
from threading import Event, Semaphore

import pytest
from flask import request, request_started
from playwright.sync_api import expect
from sqlalchemy import event, select, text

from example_app.extensions import db
from example_app.loopback import serving
from example_app.shop import SENT_AGAIN, Purchase
from tests.example.marks import sqlite_only

pytestmark = sqlite_only


@pytest.fixture
def app(make_app):
    return make_app(SECRET_KEY="only for this test")


@pytest.fixture
def page(browser, app):
    with serving(app) as url, browser.new_page() as page:
        page.goto(f"{url}/shop/")
        page.get_by_label("E-mail").fill("ann@example.com")
        page.get_by_label("Tickets").fill("2")
        yield page


@pytest.fixture
def posts(app):
    """Is released once for each POST that arrives."""
    arrivals = Semaphore(0)

    def count(_app):
        if request.method == "POST":
            arrivals.release()

    with request_started.connected_to(count, app):
        yield arrivals


def order(page):
    page.get_by_role("button", name="Place order").click()


def expect_orders(page, quantities, message=None):
    """The visitor is logged in, is thanked for the last order, and sees all that there are."""
    message = message or f"Thank you. Order {len(quantities)} is confirmed."
    expect(page.get_by_role("status").first).to_contain_text(message)
    expect(page.locator("td:nth-child(3)")).to_have_text([str(n) for n in quantities[::-1]])
    assert ordered() == quantities


def ordered():
    db.session.remove()
    return db.session.scalars(select(Purchase.quantity).order_by(Purchase.id)).all()


def test_a_double_click_orders_once(page, posts):
    running, released = Event(), Event()

    @event.listens_for(Purchase, "before_insert", once=True)
    def stall(*_):
        running.set()
        assert released.wait(30)

    # The second click makes the browser drop the first request, so only the replay logs it in.
    box = page.get_by_role("button", name="Place order").bounding_box()
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    assert running.wait(30)
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    assert [posts.acquire(timeout=30) for _ in range(2)] == [True, True]
    released.set()
    expect_orders(page, [2])


@pytest.mark.parametrize("gap", [0, 0.1, 0.2, 0.3, 0.4])
@pytest.mark.parametrize("width", [1280, 360])
def test_a_double_click_ends_on_the_confirmation(page, width, gap):
    page.set_viewport_size({"width": width, "height": 800})
    box = page.get_by_role("button", name="Place order").bounding_box()
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    time.sleep(gap)
    page.mouse.click(box["x"] + 9, box["y"] + 9)

    expect_orders(page, [2], "is confirmed.")
    for link in page.get_by_role("link").all():
        assert link.bounding_box()["y"] + link.bounding_box()["height"] < box["y"]


def test_a_reload_after_a_lost_answer_orders_once(app, page):
    serve = app.wsgi_app

    def lose_the_answer(environ, start_response):
        app.wsgi_app = serve
        serve(environ, lambda *_: None).close()
        start_response("504 Gateway Timeout", [("Content-Type", "text/html")])
        return [b"<h1>Gateway Timeout</h1>"]

    app.wsgi_app = lose_the_answer
    order(page)
    expect(page.get_by_role("heading")).to_have_text("Gateway Timeout")
    assert ordered() == [2]
    page.reload()
    expect_orders(page, [2])


def test_back_repeats_nothing_but_a_changed_form_or_a_new_visit_is_a_new_order(page):
    order(page)
    expect_orders(page, [2])
    page.go_back()
    expect(page.get_by_label("Tickets")).to_have_value("2")
    order(page)
    expect_orders(page, [2], SENT_AGAIN)

    page.go_back()
    page.get_by_label("Tickets").fill("3")
    order(page)
    expect_orders(page, [2, 3])

    page.get_by_role("link", name="Start a new order").click()
    page.get_by_label("E-mail").fill("ann@example.com")
    page.get_by_label("Tickets").fill("3")
    order(page)
    expect_orders(page, [2, 3, 3])


def test_a_late_resend_is_told_that_nothing_more_was_bought(page):
    order(page)
    expect_orders(page, [2])
    page.go_back()
    db.session.execute(text("UPDATE idempotency_records SET written_at = written_at - 60000"))
    db.session.commit()
    with page.expect_response("**/order") as answer:
        order(page)
    assert "idempotent-replayed" not in answer.value.headers
    expect_orders(page, [2], SENT_AGAIN)


@pytest.mark.parametrize("has_same_address", [False, True])
def test_a_second_tab_does_not_let_back_order_again(page, has_same_address):
    with page.expect_popup() as second_tab:
        page.evaluate("url => { open(url) }", page.url if has_same_address else "/shop/")
    expect(second_tab.value.get_by_label("Tickets")).to_be_visible()
    order(page)
    expect_orders(page, [2])
    page.go_back()
    expect(page.get_by_label("Tickets")).to_have_value("2")
    order(page)
    expect_orders(page, [2], SENT_AGAIN)


def test_only_the_address_wraps_on_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.get_by_label("E-mail").fill("annabel.featherstonehaugh@mail.example.com")
    page.get_by_label("Tickets").fill("10")
    order(page)
    expect_orders(page, [10])
    count_lines = """cell => {
        const text = new Range();
        text.selectNodeContents(cell);
        return text.getClientRects().length;
    }"""
    assert page.get_by_role("cell", name="180.00").evaluate(count_lines) == 1
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_quantity_with_decimals_gets_one_clear_message(page):
    page.get_by_label("Tickets").fill("2.0")
    order(page)
    expect(page.get_by_role("alert")).to_have_text(
        "Type a whole number from 1 to 10, with no decimals."
    )


def test_an_unknown_address_gets_a_page(page):
    assert page.goto(f"{page.url}/order").status == 404
    expect(page.get_by_role("heading", name="There is no such page")).to_be_visible()


def test_a_corrected_form_orders_once(page):
    key = page.locator("[name=idempotency_key]")
    first_key = key.input_value()
    page.get_by_label("E-mail").fill("ann@example")
    order(page)
    expect(page.get_by_role("alert")).to_have_text("Use an address like ann@example.com.")
    assert key.input_value() == first_key

    page.get_by_label("E-mail").fill("ann@example.com")
    order(page)
    expect_orders(page, [2])


def test_a_browser_without_the_cookie_is_given_one_and_told_to_reload(page):
    page.context.clear_cookies(name="idempotency_browser")
    order(page)
    expect(page.get_by_role("heading")).to_have_text("Please send the form again")
    assert ordered() == []
    page.reload()
    expect_orders(page, [2])


def test_the_shop_says_that_it_needs_a_secret_key(app, client):
    app.secret_key = None
    assert client.get("/shop/").json["code"] == "NO_SECRET_KEY"
