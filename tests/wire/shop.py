"""A checkout under `CSRFProtect`, which clears the session and logs the visitor in."""

import re

from flask import flash, get_flashed_messages, redirect, render_template_string, request, session
from flask_wtf import CSRFProtect

from flask_idem.policies import FORM

FORM_PAGE = """<!doctype html><title>Form</title><h1>{{ heading }}</h1>
<form method="post" action="/pay">
  {{ idempotency_field() }}
  <input type="hidden" name="csrf_token" value="{{ csrf_token() }}">
  <input name="amount" value="5"> <button>Pay</button>
</form>"""


class Shop:
    #: The status with which the form is shown again.
    refusal = 422
    limit = 100

    def __init__(self, bank):
        self.bank, self.app = bank, bank.app
        CSRFProtect(self.app)
        self.app.get("/form", endpoint="form")(lambda: self.form("Order"))
        self.app.get("/done", endpoint="done")(self.confirm)

    def open(self, view=None, **options):
        self.bank.route(**{"policy": FORM} | options)(view or self.check_out)

    def form(self, heading):
        return render_template_string(FORM_PAGE, heading=heading)

    def check_out(self):
        if (amount := int(request.form["amount"])) > self.limit:
            return self.form("Too much"), self.refusal
        self.bank.pay(amount)
        session.clear()
        session["user"] = "ann"
        flash("Thank you")
        return redirect("/done", 303)

    def confirm(self):
        return f"<h1>{session.get('user')}: {', '.join(get_flashed_messages())}</h1>"

    def visit(self):
        """Return a new browser, and the fields of the form that it has loaded."""
        browser = self.app.test_client()
        return browser, fields(browser.get("/form"))

    def twin_of(self, browser):
        """Return a copy of the browser, for a request whose answer is to be lost."""
        twin = self.app.test_client()
        for name in ("session", "idempotency_browser"):
            twin.set_cookie(name, browser.get_cookie(name).value)
        return twin

    def let_pass(self, seconds):
        self.bank.sql(f"UPDATE idempotency_records SET written_at = written_at - {seconds * 1000}")


def fields(page):
    return dict(re.findall(r'name="([^"]*)"[^>]* value="([^"]*)"', page.text))


def heading(page):
    return re.search("<h1>(.*)</h1>", page.text)[1]
