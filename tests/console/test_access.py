"""Who gets in, which forms are accepted, and that nobody's text becomes markup."""

import pytest
from flask import abort, redirect
from jinja2 import DictLoader
from markupsafe import Markup
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized

from flask_idem import UsageError
from tests.console.desk import ROOT, Desk, words

pytestmark = pytest.mark.databases("sqlite")

PAGES = ("/", "/cases", "/tasks", "/search", "/history", "/console.css")
TOKEN = "idempotency_console_token"


@pytest.mark.parametrize("stranger", [None, "", True, False, 7, b"Olga", ["Olga"]])
def test_anything_but_a_name_is_refused_on_every_route(bank, stranger):
    names = ["Olga"]
    desk = Desk(bank, lambda: names[-1])
    case = desk.open_case()
    form = desk.form(case, "free")
    names.append(stranger)

    rules = [rule for rule in bank.app.url_map.iter_rules() if rule.rule.startswith(ROOT)]
    assert len(rules) > len(PAGES)
    for rule in rules:
        for method in rule.methods:
            path = rule.rule.replace("/cases/<case_id>", case)
            assert desk.client.open(path, method=method, data=form).status_code == 403
    assert "href" not in desk.get(case).text
    assert len(desk.ask("cases")) == 1


def test_authorize_is_required(bank):
    with pytest.raises(TypeError, match="authorize"):
        bank.idem.console()
    with pytest.raises(UsageError, match="authorize must be a function"):
        bank.idem.console(authorize="Olga")


def test_authorize_may_be_async_and_may_redirect(bank):
    async def to_sign_in():
        abort(redirect("/sign-in"))

    assert Desk(bank, to_sign_in).get("/").location == "/sign-in"


@pytest.mark.parametrize(
    "refusal", [Unauthorized(www_authenticate=WWWAuthenticate("basic")), Forbidden()]
)
def test_what_was_typed_outlives_the_apps_own_refusal(bank, refusal):
    def authorize():
        if not names:
            raise refusal
        return names[0]

    names = ["Olga"]
    desk = Desk(bank, authorize)
    form = desk.form(case := desk.open_case(), "free")
    names.clear()
    page = desk.post(case, form)
    assert (page.status_code, form["reason"] in page.text) == (refusal.code, True)
    assert ("WWW-Authenticate" in page.headers) == (page.status_code == 401)


def test_a_mistake_in_authorize_is_not_shown_to_a_stranger(bank, caplog):
    def authorize():
        raise UsageError("the details")

    page = Desk(bank, authorize).get("/")
    assert page.status_code == 500
    assert "the details" not in page.text
    assert "the details" in caplog.text


def test_a_missing_secret_key_stops_the_app_from_starting(bank):
    with pytest.raises(UsageError, match="Set SECRET_KEY"):
        bank.app.register_blueprint(bank.idem.console(authorize=lambda: "Olga"))


def test_a_post_needs_the_token_of_its_own_session(desk):
    case = desk.open_case()
    form = desk.form(case, "free")
    without = {name: value for name, value in form.items() if name != TOKEN}
    refused = [desk.post(case, without | wrong) for wrong in ({}, {TOKEN: ""}, {TOKEN: "é"})]
    desk.client = desk.bank.app.test_client()
    refused += [desk.post(case, form), desk.post(case, without), desk.post("/search", without)]
    desk.get(case)
    refused.append(desk.post(case, form))

    for page in refused:
        assert page.status_code == 400
        assert "This form is out of date" in words(page)
    assert len(desk.ask("cases")) == 1


def test_a_get_changes_nothing(desk):
    case = desk.open_case()
    assert desk.get(case, **desk.form(case, "free")).status_code == 200
    assert len(desk.ask("cases")) == 1


def test_no_response_is_cached_or_framed(desk):
    case = desk.open_case()
    responses = [*map(desk.get, (*PAGES, case, "/cases/0")), desk.post(case, {})]
    for response in [*responses, desk.post(case, desk.form(case, "free"))]:
        policy = response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert response.headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize("kind", [str, Markup])
def test_text_stays_text_whatever_the_apps_jinja_settings(bank, kind):
    text = "\"'><marquee>{{ 6 * 7 }}"
    bank.app.jinja_env.autoescape = False
    bank.app.jinja_loader = DictLoader(dict.fromkeys(["layout.html", "case.html"], "the app's"))
    desk = Desk(bank, lambda: kind(text))
    case = desk.open_case(caller=text, json={"memo": text})
    task = desk.fail_task(f"{text}@")
    desk.defer(text)

    pages = [*map(desk.get, ("/cases", "/tasks", case, task))]
    pages += [desk.get("/cases", route=text, caller=f"</textarea>{text}"), desk.search(text, text)]
    pages.append(desk.act(case, "answer", status=text, body=f"</textarea>{text}", reason=text))
    pages.append(desk.act(case, "answer", status="200", body='"<marquee>"', reason=text))
    pages += [desk.search(text), desk.get("/history")]
    for page in pages:
        assert "<marquee>" not in page.text
        assert words(page).count("<marquee>") > 1  # The operator's name is on every page.


def test_characters_that_hide_or_reorder_text_are_spelt_out(desk):
    case = desk.open_case(json={"memo": "Zoë \u202e001\x85"})
    assert r'memo = "Zoë \u202e001\u0085"' in words(desk.get(case))
