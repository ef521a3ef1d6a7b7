"""docs/forms.md, without a browser. tests/example/test_shop.py has a real one."""

import io
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from threading import Event
from types import SimpleNamespace
from typing import get_args

import pytest
from flask import flash, get_flashed_messages, redirect, render_template_string, request, session
from flask_wtf import CSRFProtect, FlaskForm
from werkzeug.http import parse_cache_control_header
from wtforms import IntegerField
from wtforms.validators import NumberRange

from flask_idem import IdempotencyError
from flask_idem.errors import Reason
from flask_idem.forms import IdempotencyField
from flask_idem.policies import FORM, FormField
from flask_idem.routing import duplicates
from flask_idem.wire.body import CHUNK
from tests.support.bank import Gate, is_replay

pytestmark = pytest.mark.databases("sqlite")

COOKIE = "idempotency_browser"
URLENCODED, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
either_encoding = pytest.mark.parametrize("content_type", [URLENCODED, MULTIPART])


@pytest.fixture
def bank(make_bank):
    bank = make_bank(SECRET_KEY="only for this test")

    @bank.app.route("/form", methods=["GET", "POST"])
    def form():
        return render_template_string("{{ session.user }}" + "{{ idempotency_field() }}" * 2)

    @bank.app.get("/me")
    def me():
        return {"user": session.get("user"), "flashes": get_flashed_messages()}

    def check_out():
        payment = bank.pay(int(request.form["amount"]))[0]["id"]
        session["user"] = f"guest {payment}"
        flash(f"Order {payment}")
        return redirect(f"/orders/{payment}")

    bank.check_out = check_out
    return bank


def inputs(page):
    return dict(re.findall(r'name="([^"]*)"[^>]* value="([^"]*)"', page.text))


def visit(bank):
    """A new browser, and the form that it has filled in."""
    browser = bank.app.test_client()
    return browser, inputs(browser.get("/form")) | {"amount": "5"}


def twin_of(bank, browser):
    """The same browser, for a request whose answer is never to arrive."""
    twin = bank.app.test_client()
    twin.set_cookie(COOKIE, browser.get_cookie(COOKIE).value)
    return twin


def code(response):
    assert response.mimetype == "text/html"
    return response.status_code, re.search("<code>(.*)</code>", response.text)[1]


@either_encoding
def test_a_guest_checkout_that_logs_the_visitor_in_runs_once(bank, content_type):
    bank.route(policy=FORM, scope=lambda: session.get("user", "nobody"))(bank.check_out)
    browser, form = visit(bank)
    first, again = (browser.post("/pay", data=form, content_type=content_type) for _ in range(2))
    assert (first.location, again.location, is_replay(again)) == ("/orders/1", "/orders/1", True)
    assert browser.get("/me").json == {"user": "guest 1", "flashes": ["Order 1"]}
    assert bank.amounts() == [5]


@pytest.mark.databases("sqlite", "postgresql", "mariadb")
def test_a_duplicate_waits_and_gets_the_redirect_the_flash_and_the_login(bank, monkeypatch):
    gate, is_waiting, wait = Gate(), Event(), duplicates._wait_for_attempt
    monkeypatch.setattr(
        duplicates, "_wait_for_attempt", lambda *args: is_waiting.set() or wait(*args)
    )
    bank.route(policy=FORM)(lambda: gate.wait() or bank.check_out())
    browser, form = visit(bank)
    twin = twin_of(bank, browser)
    with ThreadPoolExecutor(1) as pool, gate.holding(lambda: twin.post("/pay", data=form)):
        duplicate = pool.submit(browser.post, "/pay", data=form)
        assert is_waiting.wait(30)
    assert duplicate.result().location == "/orders/1"
    assert browser.get("/me").json == {"user": "guest 1", "flashes": ["Order 1"]}
    assert (bank.amounts(), FORM.wait) == ([5], timedelta(seconds=10))


def test_a_duplicate_that_waits_in_vain_is_told_to_reload(bank):
    gate = Gate()
    bank.route(policy=FORM, wait=timedelta(milliseconds=20))(lambda: gate.wait() or bank.pay())
    browser, form = visit(bank)
    with gate.holding(lambda: twin_of(bank, browser).post("/pay", data=form)):
        early = browser.post("/pay", data=form)
    assert code(early) == (409, "IDEMPOTENCY_KEY_IN_PROGRESS")
    assert "Reload this page" in early.text


@either_encoding
def test_a_changed_form_is_a_new_operation_and_each_version_replays(bank, content_type):
    bank.route(policy=FORM)(bank.check_out)
    bank.route("/other", policy=FORM)(bank.check_out)
    browser, form = visit(bank)
    answers = [
        browser.post(path, data=form | {"amount": amount}, content_type=content_type)
        for path, amount in [("/pay", "5"), ("/pay", "6"), ("/other", "5")] * 2
    ]
    assert [answer.location for answer in answers] == ["/orders/1", "/orders/2", "/orders/3"] * 2


def test_two_visitors_with_one_key_from_a_cached_page_are_kept_apart(bank):
    bank.route(policy=FORM)(bank.check_out)
    (ann, form), (bob, _) = visit(bank), visit(bank)
    for browser in (ann, bob, ann, bob):
        browser.post("/pay", data=form)
    assert [browser.get("/me").json["user"] for browser in (ann, bob)] == ["guest 1", "guest 2"]
    assert bank.amounts() == [5, 5]


@pytest.mark.parametrize("cookie", [None, "", "guessable"])
def test_without_the_cookie_nothing_runs_until_each_visitor_has_one(bank, cookie):
    bank.route(policy=FORM)(bank.check_out)
    _, form = visit(bank)
    ann, bob = bank.app.test_client(), bank.app.test_client()
    for browser in (ann, bob):
        if cookie is not None:
            browser.set_cookie(COOKIE, cookie)
        refusal = browser.post("/pay", data=form)
        assert code(refusal) == (400, "IDEMPOTENCY_BROWSER_UNKNOWN")
        assert "WWW-Authenticate" not in refusal.headers
    assert bank.runs == 0
    reloads = [browser.post("/pay", data=form).location for browser in (ann, bob) * 2]
    assert reloads == ["/orders/1", "/orders/2"] * 2


def test_each_rendering_has_a_new_key_and_a_browser_keeps_its_one_cookie(bank):
    browser = bank.app.test_client()
    pages = [browser.get("/form") for _ in range(2)]
    assert len({key for page in pages for key in re.findall('value="(.{22})"', page.text)}) == 4
    assert [len(page.headers.getlist("Set-Cookie")) for page in pages] == [1, 0]


def test_a_post_from_another_site_does_not_replace_the_cookie_that_it_lacks(bank):
    page = bank.app.test_client().post("/form", headers={"Sec-Fetch-Site": "cross-site"})
    assert (list(inputs(page)), page.headers.get("Set-Cookie")) == (["idempotency_key"], None)


@pytest.mark.parametrize(
    ("scheme", "config", "flags"),
    [
        ("http", {}, {"SameSite=Lax"}),
        ("https", {"SAMESITE": "Strict"}, {"SameSite=Lax", "Secure"}),
        ("http", {"SAMESITE": "None", "SECURE": True}, {"SameSite=None", "Secure"}),
        ("http", {"DOMAIN": "shop.test"}, {"SameSite=Lax", "Domain=shop.test"}),
    ],
)
def test_the_cookies_flags(bank, scheme, config, flags):
    bank.app.config.update({f"SESSION_COOKIE_{name}": value for name, value in config.items()})
    page = bank.app.test_client().get("/form", base_url=f"{scheme}://shop.test")
    assert set(page.headers["Set-Cookie"].split("; ")[1:]) == flags | {"HttpOnly", "Path=/"}


@pytest.mark.parametrize(
    ("own", "kept"),
    [("", {}), ("public, max-age=600, s-maxage=600", {}), ("no-store", {"no-store": None})],
)
def test_the_page_is_kept_for_going_back_and_not_for_another_visit(bank, own, kept):
    @bank.app.after_request
    def cache(response):
        response.headers.update({"Cache-Control": own, "Vary": "Accept-Language"})
        return response

    page, other = map(bank.app.test_client().get, ["/form", "/me"])
    assert page.headers["Vary"] == "Accept-Language"
    assert (other.headers["Cache-Control"], "Cookie" in other.vary) == (own, True)
    directives = dict(parse_cache_control_header(page.headers["Cache-Control"]))
    assert directives == {"private": None, "max-age": "0"} | kept


def test_the_helper_works_in_an_imported_macro_and_outside_a_request(bank):
    macros = bank.app.jinja_env.from_string(
        "{% macro m() %}{{ idempotency_field() }}{% endmacro %}"
    )
    with bank.app.app_context():
        page = render_template_string("{% from macros import m %}{{ m() }}", macros=macros)
    assert page.startswith('<input type="hidden" name="idempotency_key" value="')


@either_encoding
@pytest.mark.parametrize(
    ("configured", "sent", "is_compared"),
    [
        (None, "csrf_token", False),
        (None, "billing-csrf_token", False),
        ("token", "token", False),
        ("token", "card_token", True),
    ],
)
def test_the_csrf_token_is_not_compared(bank, content_type, configured, sent, is_compared):
    if configured:
        bank.app.config["WTF_CSRF_FIELD_NAME"] = configured
    bank.route(policy=FORM, ignore=["x"])(bank.check_out)
    browser, form = visit(bank)
    for value in "12":
        browser.post("/pay", data=form | {sent: value, "x": value}, content_type=content_type)
    assert bank.runs == 1 + is_compared


def test_an_upload_is_compared_and_reaches_the_view(bank):
    bank.route(policy=FORM)(lambda: {"size": len(request.files["scan"].read())})
    browser, form = visit(bank)
    answers = [
        browser.post("/pay", data={"scan": (io.BytesIO(letter * 3_000_000), "a.pdf")} | form)
        for letter in (b"a", b"a", b"b")
    ]
    assert [is_replay(answer) for answer in answers] == [False, True, False]
    assert {answer.json["size"] for answer in answers} == {3_000_000}


@either_encoding
def test_the_key_is_found_at_the_end_of_a_form_that_only_the_view_allows(bank, content_type):
    @bank.route(policy=FORM)
    def view():
        request.max_form_parts, request.max_form_memory_size = 2000, 4_000_000
        return {"fields": len(request.form)}

    browser, form = visit(bank)
    form = {f"row{n}": "1" for n in range(1200)} | {"text": "x" * 3_000_000} | form
    first, again = (browser.post("/pay", data=form, content_type=content_type) for _ in range(2))
    assert (first.json, is_replay(again)) == ({"fields": 1203}, True)


def test_a_key_across_two_chunks_is_read_whole_and_the_view_gets_the_raw_body(bank):
    bank.route(policy=replace(FORM, key_pattern="a b"))(lambda: request.get_data())
    browser, _ = visit(bank)
    for short_by in (0, 1, 9, 18, 20):
        body = b"text=".ljust(CHUNK - short_by, b"x") + b"&idempotency%5Fkey=a+b"
        assert browser.post("/pay", data=body, content_type=URLENCODED).data == body


def test_a_form_without_a_usable_key_does_not_run(bank):
    bank.route(policy=FORM)(bank.check_out)
    browser, form = visit(bank)
    missing = [
        bank.app.test_client().post("/pay", data={"amount": "5"}),
        browser.post("/pay", json=form),
        browser.post("/pay", query_string=form),
        browser.post("/pay", data={"idempotency_key": (io.BytesIO(b"key"), "a.txt")}),
        browser.post("/pay", data=b"--x\r\nbroken", content_type=f"{MULTIPART}; boundary=x"),
        browser.post("/pay", data=b"broken", content_type=MULTIPART),
    ]
    malformed = [
        browser.post("/pay", data={"idempotency_key": key}, content_type=content_type)
        for key in ("", "é", "k" * 256, "k" * 600_000)
        for content_type in (URLENCODED, MULTIPART)
    ]
    assert set(map(code, missing)) == {(400, "IDEMPOTENCY_KEY_REQUIRED")}
    assert set(map(code, malformed)) == {(400, "IDEMPOTENCY_KEY_INVALID")}
    assert "idempotency_field()" in missing[0].text
    assert bank.runs == 0


def test_where_the_key_is_optional_a_form_without_one_needs_no_cookie(bank):
    bank.route(policy=FORM, required=False)(bank.check_out)
    for _ in range(2):
        bank.app.test_client().post("/pay", data={"amount": "5"})
    assert bank.amounts() == [5, 5]


@pytest.mark.parametrize("reason", get_args(Reason))
def test_each_error_is_a_page_in_which_text_stays_text(reason):
    page = FORM.error(reason, "<script>{0}").get_response()
    assert page.content_type == "text/html; charset=utf-8"
    assert b"<h1>" in page.data
    assert b"&lt;script&gt;{0}" in page.data


def test_an_apps_own_error_page_still_sets_the_cookie(bank):
    bank.app.register_error_handler(IdempotencyError, lambda error: (error.reason, error.code))
    bank.route(policy=FORM)(bank.check_out)
    browser, form = bank.app.test_client(), visit(bank)[1]
    assert browser.post("/pay", data=form).text == "unauthenticated"
    assert browser.post("/pay", data=form).location == "/orders/1"


@pytest.mark.parametrize(("prefix", "name"), [("", "idempotency_key"), ("billing-", "nonce")])
def test_a_flask_wtf_form_is_shown_again_with_its_key_and_then_runs_once(bank, prefix, name):
    class Order(FlaskForm):
        once = IdempotencyField(key_name=name)
        amount = IntegerField(validators=[NumberRange(min=1)])

    def view():
        form, order = Order(prefix=prefix), SimpleNamespace()
        if not form.validate_on_submit():
            return form.hidden_tag()
        form.populate_obj(order)
        return bank.pay(**vars(order))

    CSRFProtect(bank.app)
    bank.app.get("/pay")(view)
    bank.route(policy=replace(FORM, key=FormField(name)))(view)
    browser = bank.app.test_client()
    blank = inputs(browser.get("/pay"))
    shown_again = inputs(browser.post("/pay", data=blank | {f"{prefix}amount": "0"}))
    assert shown_again[name] == blank[name]
    assert set(shown_again) - set(blank) == {"idempotency_shown_on"}
    for _ in range(2):
        assert browser.post("/pay", data=shown_again | {f"{prefix}amount": "5"}).json == {"id": 1}
    assert bank.amounts() == [5]


def test_only_the_field_needs_wtforms():
    program = "import sys; sys.modules['wtforms'] = None; import flask_idem"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_show_finds_each_version_of_a_form(bank):
    bank.route(policy=FORM)(bank.check_out)
    browser, form = visit(bank)
    for amount in "56":
        browser.post("/pay", data=form | {"amount": amount})
    which = f"--caller={browser.get_cookie(COOKIE).value}", f"--key={form['idempotency_key']}"
    shown = bank.cli("show", *which, "--response").stdout
    assert sorted(re.findall(r"Location: (/orders/.)", shown)) == ["/orders/1", "/orders/2"]
