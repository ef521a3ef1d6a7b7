"""The playground, in headless Chromium. The tests share a server, and each has its own account."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from example_app import create_app, provider
from example_app.database import create_tables
from example_app.demo import stalled
from example_app.extensions import db, idem
from example_app.loopback import serving
from flask_idem.testing import run_tasks
from tests.example.callers import Operator, losing_answers

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 664}
LOW_DESKTOP = {"width": 1280, "height": 400}
PAYOUTS = "**/payouts"


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("playground")
    with ExitStack() as running:
        bank = provider.create_app(
            SQLALCHEMY_DATABASE_URI=f"sqlite:///{folder}/provider.db",
            IDEMPOTENCY_POLL_SECONDS=0,
            DELAY_SECONDS=0,
        )
        running.callback(provider.idem.close, bank)
        app = create_app(
            SQLALCHEMY_DATABASE_URI=f"sqlite:///{folder}/example.db?timeout=60",
            IDEMPOTENCY_POLL_SECONDS=0,
            PROVIDER_URL=running.enter_context(serving(bank)),
        )
        running.callback(idem.close, app)
        with app.app_context():
            create_tables(db)
        url = running.enter_context(serving(app))
        page = running.enter_context(browser.new_page())
        # Time stands still unless a test moves it, so a busy machine cannot part a double press.
        page.clock.set_fixed_time(0)
        site = SimpleNamespace(app=app, bank=bank, url=url, page=page, errors=[], requests=[])
        page.on("pageerror", lambda error: site.errors.append(error))
        page.on("request", lambda request: site.requests.append(request))
        yield site


@pytest.fixture
def page(site):
    page = site.page
    page.set_viewport_size(DESKTOP)
    api_key = Operator(site.app).api_key
    page.goto(f"{site.url}/?visit={api_key[-8:]}#{api_key}")  # A new fragment alone loads nothing.
    expect(page.locator("#balance")).to_have_text("500.00")
    site.requests.clear()
    site.errors.clear()
    yield page
    page.unroute_all()
    assert site.errors == []
    assert all(request.url.startswith(f"{site.url}/") for request in site.requests)


@pytest.fixture
def sent(site):
    """A function that lists the key and the amount of each payout that the page has asked for."""
    return lambda: [
        (request.headers["idempotency-key"], request.post_data_json["amount"])
        for request in site.requests
        if request.url.endswith("/payouts")
    ]


def button(page, label):
    return page.locator("#payment").get_by_role("button", name=label)


def press(page, label, amount=None):
    """Press by keyboard, which is quicker than a click, and wait for every answer."""
    if amount is not None:
        page.get_by_label("Amount").fill(amount)
    button(page, label).press("Enter")
    settle(page)


def settle(page):
    page.wait_for_function("() => !document.querySelector('[data-outcome=waiting]')")


def newest(page):
    return page.locator("#answers li").first


def expect_page(page, verdicts, balance):
    expect(page.locator(".verdict")).to_have_text(verdicts[::-1])
    expect(page.locator("#balance")).to_have_text(balance)


def test_a_payment_is_sent_retried_and_changed(page, sent):
    press(page, "Send a payment", "19.99")
    press(page, "Change the amount")
    expect(newest(page)).to_contain_text("Type another amount")
    press(page, "Change the amount", "7")
    press(page, "Retry", "nonsense")

    expect_page(page, ["Paid", "Not sent", "Mismatch", "Replayed"], "480.01")
    expect(page.locator("#entries td")).to_have_text(
        ["payout", "-19.99", "480.01", "deposit", "500.00", "500.00"]
    )
    key = sent()[0][0]
    assert sent() == [(key, 1999), (key, 700), (key, 1999)]


@pytest.mark.parametrize("window", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_caller_and_a_key_can_be_copied_whole_for_a_search(page, site, sent, window):
    def copy(selector):
        page.locator(selector).click(timeout=5000)
        return page.evaluate("getSelection().toString()")

    page.set_viewport_size(window)
    press(page, "Send a payment")
    expect(page.locator("#caller")).to_contain_text("operator:")
    caller, key = copy("#caller"), copy("#answers .key")

    assert key == sent()[0][0]
    with site.app.app_context():
        assert idem.lookup(caller, key).status == 201
    assert page.evaluate("document.documentElement.scrollWidth") <= window["width"]
    page.reload()
    expect(page.locator("#key")).to_have_text(key)


def test_a_changed_amount_takes_over_the_key_of_a_rejected_payment(page):
    press(page, "Send a payment", "500.01")
    expect(newest(page)).to_contain_text("The balance does not cover this amount.")
    press(page, "Change the amount", "5")
    expect(newest(page)).to_contain_text("had not used up the key")
    press(page, "Retry")

    expect_page(page, ["Rejected", "Paid", "Replayed"], "495.00")


def test_an_amount_is_read_as_it_was_meant_or_not_at_all(page, sent):
    page.get_by_label("Amount").clear()
    page.keyboard.type("1,50\n")
    expect_page(page, ["Paid"], "498.50")
    press(page, "Send a payment", "1,000")
    expect(newest(page)).to_contain_text("at most two decimals")
    assert len(sent()) == 1

    clear = {"1.5": 150, "1,5": 150, " 2 ": 200, "2.": 200, ".07": 7, "0,29": 29, "007": 700}
    clear |= {"1000": 1000_00, "1,000.00": 1000_00, "1,000,000.00": 1_000_000_00}
    doubtful = ["", ".", "0", "0.00", "-5", "1.005", "1.000", "1.000,00", "1,00.00", "0,100.00"]
    doubtful += ["1,5,0", "1 50", "1e3", "0x10", "$5", "5k", "1000000.01", "9" * 400]
    meanings = clear | dict.fromkeys(doubtful)
    read = "async texts => texts.map((await import('./static/money.js')).centsIn)"
    assert dict(zip(meanings, page.evaluate(read, list(meanings)), strict=True)) == meanings


def test_two_copies_at_once_pay_once_and_no_card_goes_stale(page, site):
    with stalled(site.bank):
        button(page, "Double-click").click()
        expect(page.locator("[data-outcome=duplicate]")).to_have_count(1)

    expect_page(page, ["Duplicate", "Paid"], "475.00")
    expect(page.locator("#answers")).not_to_contain_text("running")


def test_a_double_press_pays_once_however_it_is_made(page, sent):
    send, field = button(page, "Send a payment"), page.get_by_label("Amount")
    double_presses = [
        send.dblclick,
        button(page, "Lose the response").dblclick,
        lambda: [send.press("Enter"), send.press("Enter")],
        lambda: [send.press("Space"), send.press("Space")],
        lambda: [field.press("Enter"), settle(page), field.press("Enter")],
    ]
    for count, double_press in enumerate(double_presses, 1):
        page.clock.set_fixed_time(2 * count)
        double_press()
        settle(page)
        assert (len(sent()), len(set(sent()))) == (2 * count, count)
    expect(page.locator("#balance")).to_have_text("375.00")


def test_impatience_and_a_key_held_down_pay_once(page, site, sent):
    page.clock.set_fixed_time(0)
    with stalled(site.bank):
        button(page, "Send a payment").press("Enter")
        page.clock.set_fixed_time(10)
        page.keyboard.down("Enter")
        expect(page.locator("[data-outcome=duplicate]")).to_have_count(1)
    settle(page)
    page.clock.set_fixed_time(20)
    page.keyboard.down("Enter")  # Still down, so the key repeats.
    page.keyboard.up("Enter")

    expect_page(page, ["Duplicate", "Paid"], "475.00")
    assert len(sent()) == 2


def test_a_double_click_with_an_invalid_amount_sends_nothing(page, sent):
    press(page, "Send a payment")
    page.get_by_label("Amount").fill("-1")
    button(page, "Send a payment").dblclick()

    assert len(sent()) == 1
    expect_page(page, ["Paid", "Not sent", "Not sent"], "475.00")


def test_a_lost_response_is_recovered_by_a_retry_even_after_a_reload(page):
    press(page, "Lose the response", "40")
    expect_page(page, ["Lost"], "460.00")
    page.reload()
    expect_page(page, [], "460.00")
    expect(page.get_by_label("Amount")).to_have_value("40.00")
    press(page, "Retry")

    expect_page(page, ["Replayed"], "460.00")


def test_a_lost_card_retries_its_own_payment(page, sent):
    press(page, "Lose the response", "40")
    press(page, "Send a payment", "7")
    page.locator("#answers").get_by_role("button", name="Retry").dblclick()

    expect_page(page, ["Lost", "Paid", "Replayed"], "453.00")
    assert sent()[2:] == [sent()[0]]


def test_the_balance_follows_money_that_moves_elsewhere(page, site):
    api_key = page.url.partition("#")[2]
    player = page.evaluate("key => JSON.parse(sessionStorage[key]).player", api_key)
    headers = {"Authorization": f"Bearer {api_key}", "Idempotency-Key": "k" * 16}
    page.request.post(f"{site.url}/{player}/deposits", data={"amount": 100}, headers=headers)

    expect_page(page, [], "501.00")


@pytest.mark.parametrize("window", [PHONE, LOW_DESKTOP], ids=["phone", "low desktop"])
def test_an_answer_arrives_in_sight_and_no_button_moves(page, window):
    page.set_viewport_size(window)
    page.get_by_label("Amount").fill("")
    for _ in range(10):
        page.keyboard.press("Enter")
    page.get_by_label("Amount").fill("1")

    for label in ("Send a payment", "Retry"):
        page.locator("#answers").evaluate("list => list.scrollTop = list.scrollHeight")
        button(page, label).focus()
        place = button(page, label).bounding_box()
        page.mouse.click(place["x"] + 20, place["y"] + place["height"] - 5)
        settle(page)
        expect(newest(page)).to_be_in_viewport(ratio=0.99)
        assert button(page, label).bounding_box() == place
    expect_page(page, ["Not sent"] * 10 + ["Paid", "Replayed"], "499.00")
    assert page.evaluate("document.documentElement.scrollWidth") <= window["width"]


def test_a_refused_payout_says_so_and_its_refund_shows(page, site):
    def to_closed_account(route):
        route.continue_(post_data=route.request.post_data_json | {"account": "closed"})

    def refund_after_the_first_look(route):
        run_tasks(site.app)
        route.abort()

    page.route(PAYOUTS, to_closed_account)
    page.route("**/entries", refund_after_the_first_look, times=1)
    press(page, "Send a payment")
    expect(page.locator("#entries")).to_contain_text("refund")
    press(page, "Retry")

    expect_page(page, ["Refused", "Needs review"], "500.00")


def test_a_held_payout_says_so_and_a_retry_settles_it(page, site):
    with losing_answers(site.bank):
        press(page, "Send a payment")
    expect_page(page, ["Held"], "475.00")
    press(page, "Retry")

    expect_page(page, ["Held", "Paid"], "475.00")


def test_no_other_answer_claims_more_than_it_knows(page):
    def problem(code):
        return json.dumps({"code": code, "detail": "<b>Why.</b>"})

    answers = [
        (502, "<h1>Bad Gateway</h1>", "Unknown", "may have been paid"),
        (408, "<h1>Timeout</h1>", "Unknown", "may have been paid"),
        (200, "<h1>Log in to the Wi-Fi</h1>", "Unknown", "may have been paid"),
        (201, '{"id": "cut sh', "Unknown", "may have been paid"),
        (500, problem("INTERNAL_SERVER_ERROR"), "Unknown", "may have been paid"),
        (503, problem("IDEMPOTENCY_STORE_UNAVAILABLE"), "Unknown", "may have been paid"),
        (409, problem("IDEMPOTENCY_OUTCOME_UNKNOWN"), "Needs review", "A person must check"),
        (410, problem("IDEMPOTENCY_RESPONSE_NOT_STORED"), "Key used", "may or may not"),
        (201, '{"status": "paid"}', "Paid", "with no id"),
        (501, problem("NO_PROVIDER"), "Rejected", "<b>Why.</b> This request moved no money."),
        (401, problem("UNAUTHORIZED"), "Rejected", "Open the link"),
    ]
    pending = [{"status": status, "body": body} for status, body, *_ in answers]
    page.route(PAYOUTS, lambda route: route.fulfill(**pending.pop(0)))
    for status, _, verdict, meaning in answers:
        press(page, "Send a payment")
        card = newest(page).inner_text()
        assert all(words in card for words in (str(status), verdict, meaning)), card


def test_a_stopped_server_is_explained_until_it_is_back(page):
    page.route("**/operator/**", lambda route: route.abort("connectionrefused"))
    press(page, "Send a payment")
    expect(page.locator("#stale")).to_have_text("This may be out of date. No answer arrived.")
    page.unroute_all()
    press(page, "Retry")

    expect_page(page, ["No answer", "Paid"], "475.00")
    expect(page.locator("#stale")).to_be_empty()


def test_a_server_that_never_answers_is_given_up_on(page):
    page.evaluate(
        "() => { const real = AbortSignal.timeout.bind(AbortSignal);"
        " AbortSignal.timeout = (ms) => real(ms / 1000); }"
    )
    unanswered = []
    page.route(PAYOUTS, lambda route: unanswered.append(route))
    press(page, "Send a payment")

    expect_page(page, ["No answer"], "500.00")


def test_a_wrong_api_key_is_explained(page):
    page.evaluate("location.hash = 'wrong'")

    expect(page.get_by_role("alert")).to_contain_text("Open the link that the demo printed")
    expect(button(page, "Send a payment")).to_be_disabled()


def test_a_browser_without_storage_is_told(browser, site):
    with browser.new_page() as page:
        page.add_init_script("Storage.prototype.getItem = () => { throw new Error('Denied.'); }")
        page.goto(site.url)
        expect(page.get_by_role("alert")).to_contain_text("may not work. Denied.")
