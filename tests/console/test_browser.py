"""The console in Chromium, over HTTP."""

import pytest
from playwright.sync_api import expect

from example_app.loopback import serving
from tests.example.conftest import browser  # noqa: F401
from tests.support.bank import KEY

pytestmark = pytest.mark.databases("sqlite")


@pytest.fixture
def page(browser, desk):  # noqa: F811
    """A phone's page, which fails the test if the content security policy blocks anything."""
    with (
        serving(desk.bank.app) as url,
        browser.new_context(base_url=url, viewport={"width": 320, "height": 640}) as context,
    ):
        page, messages = context.new_page(), []
        page.on("console", lambda message: messages.append(message.text))
        yield page
        assert [message for message in messages if "Content Security" in message] == []


def tab_to(page, target):
    for _ in range(30):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            assert target.evaluate("element => getComputedStyle(element).outlineStyle") == "solid"
            return
    pytest.fail(f"Tab does not reach {target}")


def test_a_case_is_settled_by_keyboard_after_a_slip_in_the_json(page, desk):
    desk.open_case()
    page.goto(desk.root)
    for name in ("Start with the oldest", "POST /pay"):
        tab_to(page, page.get_by_role("link", name=name))
        with page.expect_navigation():
            page.keyboard.press("Enter")

    form = page.get_by_role("form", name="Supply the answer")
    for label, text in {"Status": "201", "Body": '\n{"id": 1', "Reason": "It was paid"}.items():
        tab_to(page, form.get_by_label(label))
        page.keyboard.type(text)
    tab_to(page, form.get_by_role("button"))
    page.keyboard.press("Enter")

    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    expect(form.get_by_label("Body")).to_have_value('\n{"id": 1')
    expect(form.get_by_label("Body")).to_be_focused()
    page.keyboard.press("Control+End")
    page.keyboard.type("}")
    tab_to(page, form.get_by_role("button"))
    page.keyboard.press("Enter")
    expect(page.get_by_text("Answered with 201 by Olga")).to_be_visible()
    assert desk.bank.post().json == {"id": 1}


def test_a_double_click_and_a_second_tab_act_once(page, desk):
    case = desk.root + desk.open_case()
    tabs = [page, page.context.new_page()]
    forms = [tab.get_by_role("form", name="Let it run again") for tab in tabs]
    for tab, form in zip(tabs, forms, strict=True):
        tab.goto(case)
        form.get_by_label("Reason").fill("Reversed")
    for tab, form in zip(tabs, forms, strict=True):
        form.get_by_role("button").dblclick()
        expect(tab.get_by_text("Freed by Olga")).to_be_visible()
    expect(tabs[1].get_by_role("alert")).to_contain_text("already closed")
    assert len(desk.ask("history")) == 1


def test_back_keeps_a_typed_answer_and_returns_to_a_search(page, desk):
    desk.open_case()
    page.goto(desk.root + "/search")
    page.get_by_label("Who sent it").fill("ann")
    page.get_by_label("Key").fill(KEY)
    page.get_by_role("button").click()
    page.get_by_role("link", name="Open its case").click()
    body = page.get_by_role("form", name="Supply the answer").get_by_label("Body")
    body.fill('{"id": 1}')
    page.get_by_role("link", name="History").click()
    expect(page.get_by_role("heading", name="History")).to_be_visible()

    page.go_back()
    expect(body).to_have_value('{"id": 1}')
    page.go_back()
    expect(page.get_by_role("heading", name="Not known")).to_be_visible()
    expect(page.get_by_label("Key")).to_have_value(KEY)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_page_fits_a_phone(page, desk, scheme):
    long = "w" * 200
    desk.act(desk.open_case(), "free", reason=long)
    cases = [desk.open_case(caller=long, json={"memo": long}), desk.fail_task(f"{long}@")]
    desk.defer(long)
    page.emulate_media(color_scheme=scheme)

    def assert_it_fits():
        assert page.evaluate("document.documentElement.scrollWidth") <= 320, page.url
        red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
        assert (red > 128) == (scheme == "light")

    for path in ("/", "/cases?since=2020-01-01T00:00", *cases, "/tasks", "/history", "/search"):
        page.goto(desk.root + path)
        assert_it_fits()
    page.get_by_label("Who sent it").fill(long)
    page.get_by_label("Key").fill(KEY)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Open its case")).to_be_visible()
    assert_it_fits()
    assert KEY not in page.url
