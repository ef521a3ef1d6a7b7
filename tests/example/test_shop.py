"""The checkout, in headless Chromium."""

import re
import time
from threading import Event, Semaphore

import pytest
from flask import request, request_started
from playwright.sync_api import expect
from sqlalchemy import event, select, text

from example_app.extensions import db
from example_app.loopback import serving
from example_app.shop import Purchase
from tests.example.marks import sqlite_only

pytestmark = sqlite_only

SENT_AGAIN = "Nothing more was bought. This checkout had already placed order 1."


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
    """The page leads with the message, or else thanks for the last order, and lists them all."""
    message = message or f"Thank you. Order {len(quantities)} is confirmed."
    expect(page.get_by_role("status")).to_be_visible()
    assert re.match(message, page.get_by_role("status").inner_text())
    expect(page.locator("td:nth-child(3)")).to_have_text([str(n) for n in quantities[::-1]])
    assert ordered() == quantities


def age_records(seconds):
    older = text("UPDATE idempotency_records SET written_at = written_at - :ms")
    db.session.execute(older, {"ms": seconds * 1000})
    db.session.commit()


def order_and_lose_the_answer(app, page):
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


def ordered():
    db.session.remove()
    return db.session.scalars(select(Purchase.quantity).order_by(Purchase.id)).all()


def test_a_double_click_orders_once(page, posts):
    running, released = Event(), Event()

    @event.listens_for(Purchase, "before_insert", once=True)
    def stall(*_):
        running.set()
        assert released.wait(30)

    # The second click makes the browser drop the first request, so it sees only the replay.
    box = page.get_by_role("button", name="Place order").bounding_box()
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    assert running.wait(30)
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    assert [posts.acquire(timeout=30) for _ in range(2)] == [True, True]
    released.set()
    expect_orders(page, [2], SENT_AGAIN)


@pytest.mark.parametrize("gap", [0, 0.1, 0.2, 0.3, 0.4])
@pytest.mark.parametrize("width", [1280, 360])
def test_a_double_click_ends_on_a_page_that_names_the_order(page, width, gap):
    page.set_viewport_size({"width": width, "height": 800})
    box = page.get_by_role("button", name="Place order").bounding_box()
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    time.sleep(gap)
    page.mouse.click(box["x"] + 9, box["y"] + 9)

    expect_orders(page, [2], f"Thank you. Order 1 is confirmed.|{SENT_AGAIN}")
    for link in page.get_by_role("link").all():
        assert link.bounding_box()["y"] + link.bounding_box()["height"] < box["y"]


@pytest.mark.parametrize("seconds", [0, 600])
def test_a_reload_after_a_lost_answer_orders_once(app, page, seconds):
    order_and_lose_the_answer(app, page)
    age_records(seconds)
    page.reload()
    expect_orders(page, [2], SENT_AGAIN)


def test_a_first_order_is_listed_although_its_answer_was_lost(app, page):
    order_and_lose_the_answer(app, page)
    page.goto(page.url.partition("checkout")[0] + "orders")
    assert page.locator(".email").all_inner_texts() == ["ann@example.com"]


def test_a_bookmarked_checkout_makes_a_new_order_in_a_new_browser(page):
    bookmark = page.url
    order(page)
    expect_orders(page, [2])
    page.context.clear_cookies()
    page.goto(bookmark)
    page.get_by_label("E-mail").fill("ann@example.com")
    page.get_by_label("Tickets").fill("2")
    order(page)

    assert page.get_by_role("status").inner_text() == "Thank you. Order 2 is confirmed."
    assert page.locator("td:first-child").all_inner_texts() == ["2"]
    assert ordered() == [2, 2]


def test_an_order_that_is_not_listed_is_never_confirmed(page):
    order(page)
    expect_orders(page, [2])
    confirmation = page.url
    page.go_back()
    page.context.clear_cookies(name="session")
    order(page)
    unknown = "We cannot tell whether order 1 is yours."
    assert page.get_by_role("status").inner_text().startswith(f"Nothing more was bought. {unknown}")

    page.goto(confirmation)
    assert page.get_by_role("status").inner_text().startswith(unknown)
    assert page.locator(".email").count() == 0
    assert ordered() == [2]


def test_an_expired_form_does_not_vouch_for_an_earlier_send(page):
    page.context.clear_cookies(name="session")
    order(page)
    assert "we do not know whether that placed an order" in page.get_by_role("alert").inner_text()
    order(page)
    expect_orders(page, [2])


@pytest.mark.parametrize("length", [65, 254])
def test_a_long_address_is_kept_whole(page, length):
    address = "@example.com".rjust(length, "a")
    page.get_by_label("E-mail").fill(address)
    order(page)
    expect_orders(page, [2])
    assert page.locator(".email").inner_text() == address


def test_an_address_that_is_too_long_is_refused_and_not_cut_off(page):
    address = "@example.com".rjust(255, "a")
    page.get_by_label("E-mail").fill(address)
    assert page.get_by_label("E-mail").input_value() == address
    order(page)
    expect(page.get_by_role("alert")).to_have_text("An address has at most 254 characters.")
    expect(page.get_by_label("E-mail")).to_have_value(address)
    assert ordered() == []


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


@pytest.mark.parametrize("seconds", [0, 60, 600])
def test_a_resend_leads_with_nothing_more_was_bought_and_names_its_own_order(page, seconds):
    order(page)
    expect_orders(page, [2])
    green = page.get_by_role("status").evaluate("box => getComputedStyle(box).borderColor")
    page.go_back()
    page.get_by_label("Tickets").fill("3")
    order(page)
    expect_orders(page, [2, 3])
    page.go_back()
    page.get_by_label("Tickets").fill("2")
    age_records(seconds)
    order(page)

    expect_orders(page, [2, 3], SENT_AGAIN)
    expect(page.get_by_role("status")).not_to_have_css("border-color", green)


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
