"""An operator's whole visit over HTTP, behind Flask-Login and Flask-WTF's `CSRFProtect`."""

import pytest
import requests
from flask import redirect, request
from flask_login import LoginManager, UserMixin, current_user, login_user, logout_user
from flask_wtf.csrf import CSRFProtect, generate_csrf

from example_app.loopback import serving
from tests.console.desk import ROOT, Desk, forms_of, heading, link, words
from tests.support.bank import KEY, is_replay

ANSWER = {"status": "201", "body": '{"id": 1}', "reason": "The ledger has it"}


class Staff(UserMixin):
    id = "Olga"


def staffed_desk(bank):
    desk = Desk(bank, lambda: current_user.get_id())
    desk.add_payouts()
    app, csrf = bank.app, CSRFProtect(bank.app)
    for view in ("/pay", "/payouts"):
        csrf.exempt(app.view_functions[view])
    LoginManager(app).user_loader(lambda _: Staff())

    @app.before_request
    def require_sign_in():
        is_stranger = request.path.startswith(ROOT) and not current_user.is_authenticated
        return redirect("/sign-in") if is_stranger else None

    @app.route("/sign-in", methods=["GET", "POST"])
    def sign_in():
        if request.form.get("password") == "open sesame" and login_user(Staff()):
            return redirect(ROOT)
        return f'<form><input type="hidden" name="csrf_token" value="{generate_csrf()}">'

    @app.get("/sign-out")
    def sign_out():
        return str(logout_user())

    return desk


def visit(make_bank):
    desk = staffed_desk(bank := make_bank(MAX_CONTENT_LENGTH=64 * 1024))
    payment, payout = desk.open_case(), desk.open_case("/payouts", caller="bob")
    with serving(bank.app) as url, requests.Session() as browser:

        def get(path):
            return browser.get(url + path, timeout=30)

        def send(path, form, **typed):
            return browser.post(url + path, data=form | typed, timeout=30)

        def form(path, action=None):
            return next(each for each in forms_of(get(path)) if each.get("action") == action)

        def sign_in():
            return send("/sign-in", form("/sign-in"), password="open sesame")

        def search(caller):
            return send(ROOT + "/search", form(ROOT + "/search"), caller=caller, key=f" {KEY} ")

        assert get(ROOT + payment).url.endswith("/sign-in")
        assert "2 cases are open" in words(sign_in())
        assert link(search("ann"), "Open its case") == ROOT + payment

        # The sign-in ends, and then the whole session. Neither loses the text, nor acts on it.
        stale = form(ROOT + payment, "answer")
        for lose, status in ((lambda: get("/sign-out"), 403), (browser.cookies.clear, 400)):
            lose()
            page = send(ROOT + payment, stale, **ANSWER)
            assert page.status_code == status
            assert ANSWER["body"] in words(page)
            assert ANSWER["reason"] in words(page)
        sign_in()
        assert send(ROOT + payment, stale, **ANSWER).status_code == 400
        assert len(desk.ask("cases")) == 2

        long = ANSWER | {"body": f'"{"x" * 70_000}"'}
        page = send(ROOT + payment, form(ROOT + payment, "answer"), **long)
        assert "Answered with 201 by Olga" in words(page)
        assert heading(search("ann")) == "Completed"
        send(ROOT + payout, form(ROOT + payout, "discard"), reason="Closed", confirmed="on")
        assert heading(search("bob")) == "Discarded"

    assert is_replay(bank.post())
    assert bank.post("/payouts", caller="bob").status_code == 410
    assert (bank.amounts(), desk.ask("cases")) == ([5, -5], [])


@pytest.mark.databases("postgresql")
def test_on_postgresql(make_bank):
    visit(make_bank)


@pytest.mark.databases("mariadb")
def test_on_mariadb_or_mysql(make_bank):
    visit(make_bank)
