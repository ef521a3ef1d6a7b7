"""One policy for a route that serves both a form and `fetch`."""

from dataclasses import replace

import pytest
from flask_smorest import Api, Blueprint
from marshmallow import Schema, fields

from flask_idem import UsageError, idempotent
from flask_idem.policies import DEFAULT, FORM, HEADER_OR_FORM, STRIPE, WALLET, FormField
from tests.support.bank import is_replay, problem

pytestmark = pytest.mark.databases("sqlite")

NAVIGATION = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"


@pytest.fixture(autouse=True)
def _no_csrf(shop):
    shop.app.config["WTF_CSRF_ENABLED"] = False


def plain(view):
    return view


def hidden(view):
    """Has no `functools.wraps`, so the guard is found only as the request gets to it."""
    return lambda: view()


@pytest.mark.parametrize("outer", [plain, hidden, idempotent(policy=HEADER_OR_FORM)])
def test_the_key_is_the_headers_or_else_the_forms(shop, outer):
    bank = shop.bank
    guarded = idempotent(policy=HEADER_OR_FORM)(lambda: bank.pay())
    shop.app.post("/pay", endpoint="pay")(
        outer(lambda: guarded()) if outer is not plain else guarded
    )
    browser, form = shop.visit()
    for send in (
        lambda: browser.post("/pay", data=form),
        lambda: browser.post("/pay", data=form | {"amount": "6"}),
        lambda: bank.post(),
        lambda: browser.post("/pay", data=form, headers={"Idempotency-Key": "k", "Caller": "ann"}),
    ):
        first, again = send(), send()
        assert (first.status_code, is_replay(first), is_replay(again)) == (201, False, True)
    assert problem(bank.post(json={})) == (422, "IDEMPOTENCY_KEY_REUSED")
    assert problem(bank.post(caller=None, data=form)) == (401, "IDEMPOTENCY_CALLER_UNKNOWN")
    assert len(bank.amounts()) == 4


@pytest.mark.parametrize(
    ("accept", "media_type"),
    [
        (NAVIGATION, "text/html"),
        ("*/*", "application/problem+json"),
        ("application/json, text/html;q=0", "application/problem+json"),
    ],
)
def test_an_error_is_a_page_only_for_a_request_that_asks_for_html(shop, accept, media_type):
    shop.open(policy=HEADER_OR_FORM)
    browser, form = shop.visit()
    browser.post("/pay", data=form)
    shop.let_pass(11)
    for body, code in [
        ({"data": form}, "IDEMPOTENCY_ALREADY_SENT"),
        ({"data": {"amount": "5"}}, "IDEMPOTENCY_KEY_REQUIRED"),
        ({"json": {}}, "IDEMPOTENCY_KEY_REQUIRED"),
    ]:
        error = browser.post("/pay", headers={"Accept": accept, "Caller": "ann"}, **body)
        assert (error.mimetype, code in error.text) == (media_type, True)


def test_a_route_that_changes_to_it_finds_its_earlier_records(make_bank, shop):
    browser, form = shop.visit()
    cookie = browser.get_cookie("idempotency_browser")

    def deploy(policy):
        bank = make_bank()
        bank.route(policy=policy)(bank.pay)
        client = bank.app.test_client()
        client.set_cookie(cookie.key, cookie.value)
        return bank.post, lambda: client.post("/pay", data=form)

    deploy(DEFAULT)[0](), deploy(FORM)[1]()
    assert [is_replay(send()) for send in deploy(HEADER_OR_FORM)] == [True, True]


def test_other_policies_can_be_paired_and_options_apply_to_both(shop):
    shop.open(shop.bank.pay, policy=replace(STRIPE, for_forms=FORM), required=False)
    assert shop.bank.post(key=None, data={"amount": "5"}).status_code == 201
    malformed = shop.bank.post(key=None, data={"idempotency_key": ""})
    assert malformed.json["error"]["code"] == "IDEMPOTENCY_KEY_INVALID"


def test_show_finds_a_key_in_a_field_of_another_name(shop):
    shop.open(policy=replace(DEFAULT, for_forms=replace(FORM, key=FormField("nonce"))))
    browser, _ = shop.visit()
    browser.post("/pay", data={"nonce": "k", "amount": "5"})
    caller = browser.get_cookie("idempotency_browser").value
    assert "POST /pay" in shop.bank.cli("show", f"--caller={caller}", "--key=k").stdout


@pytest.mark.parametrize(("policy", "for_forms"), [(WALLET, FORM), (DEFAULT, DEFAULT)])
def test_any_other_pair_is_refused(policy, for_forms):
    with pytest.raises(UsageError, match="for_forms"):
        replace(policy, for_forms=for_forms)


def test_openapi_shows_both_places_and_requires_neither(shop):
    shop.app.config.update(API_TITLE="Shop", API_VERSION="1", OPENAPI_VERSION="3.1.0")
    api, blueprint = Api(shop.app), Blueprint("orders", __name__)

    @blueprint.post("/orders")
    @idempotent(policy=HEADER_OR_FORM)
    @blueprint.arguments(Schema.from_dict({"amount": fields.Int()}, name="Order"), location="form")
    def order(_values):
        return {}

    api.register_blueprint(blueprint)
    operation = api.spec.to_dict()["paths"]["/orders"]["post"]
    assert [(p["name"], p["required"]) for p in operation["parameters"]] == [
        ("Idempotency-Key", False)
    ]
    assert "idempotency_key" in str(operation["requestBody"])
    assert "IDEMPOTENCY_ALREADY_SENT" in operation["responses"]["409"]["description"]
