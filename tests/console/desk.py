"""A bank with a console, and an operator who uses it through its own forms."""

import html
import re

from flask import request

from flask_idem import GiveUp, attempt
from tests.support.bank import KEY

ROOT = "/idempotency"


class Desk:
    """Its views fail after their commit for as long as `is_broken` is set."""

    def __init__(self, bank, authorize=lambda: "Olga", root=ROOT):
        self.bank, self.root, self.is_broken, self.sent = bank, root, True, []
        bank.app.secret_key = "only for tests"
        bank.app.config["PROPAGATE_EXCEPTIONS"] = False
        bank.app.register_blueprint(bank.idem.console(authorize=authorize), url_prefix=root)
        self.client = bank.app.test_client()

        @bank.route("/pay")
        @bank.route("/wallets/<int:wallet>/pay")
        def pay(wallet=None):
            attempt.note(memo=request.json.get("memo", "rent"))
            answer = bank.pay()
            if self.is_broken:
                raise ConnectionError
            return answer

        @bank.task
        def send_receipt(address):
            if self.is_broken:
                raise GiveUp(f"No mailbox {address}") if "@" in address else TimeoutError
            self.sent.append(address)

        self.send_receipt = send_receipt

    def add_payouts(self, *, is_refunded=False):
        """Add `/payouts`, whose task holds the money in a step and then gives up."""
        bank = self.bank
        refund = bank.task(lambda: bank.add(5) and None, name="refund")

        @bank.task(**{"on_give_up": refund} if is_refunded else {})
        def pay_out():
            attempt.step("hold", lambda: bank.add(-5) and None)
            raise GiveUp("No such account")

        bank.route("/payouts")(lambda: pay_out())

    def ask(self, method, *arguments, **options):
        with self.bank.app.app_context():
            return getattr(self.bank.idem, method)(*arguments, **options)

    def open_case(self, path="/pay", key=KEY, caller="ann", **options):
        """Return the address of a new case."""
        assert self.bank.post(path, key=key, caller=caller, **options).status_code == 500
        return f"/cases/{self.ask('lookup', caller, key).id}"

    def defer(self, *addresses):
        with self.bank.app.app_context():
            for address in addresses:
                self.send_receipt.defer(address)
            self.bank.session.commit()

    def fail_task(self, address="ann@example.com"):
        self.defer(address)
        self.bank.work()
        return f"/cases/{self.ask('cases', kind='failed task')[-1].id}"

    def get(self, path, **query):
        return self.client.get(self.root + path, query_string=query or None)

    def post(self, path, fields, **options):
        return self.client.post(self.root + path, data=fields, **options)

    def form(self, path, action=None):
        """Return the hidden fields of a page's form, with a reason."""
        (fields,) = [each for each in forms_of(self.get(path)) if each.get("action") == action]
        return fields | {"reason": "Checked the ledger"}

    def act(self, path, action, **typed):
        return self.post(path, self.form(path, action) | typed, follow_redirects=True)

    def search(self, caller, key=KEY):
        fields = self.form("/search") | {"caller": caller, "key": key}
        return self.post("/search", fields, follow_redirects=True)


def forms_of(response):
    hidden = re.compile(r'type="hidden" name="(.*?)" value="(.*?)"')
    return [dict(hidden.findall(form)) for form in response.text.split("<form")[1:]]


def words(response):
    """Return what a page reads like."""
    return " ".join(html.unescape(re.sub("<[^>]*>", "", response.text)).split())


def heading(response, level=2):
    return html.unescape(re.search(f"<h{level}>(.*?)</h{level}>", response.text, re.S)[1]).strip()


def link(response, text):
    found = re.search(f'href="([^"]*)">(<code>)?{text}', response.text)
    return found and html.unescape(found[1])
