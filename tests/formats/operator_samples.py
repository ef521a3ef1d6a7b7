"""The cases, history and receipts behind a stored-format fixture. Add to them; never change one.

`python -m tests.formats.operator_samples > tests/formats/operator_vN.json` pins format N.
"""

import json
from decimal import Decimal

import sqlalchemy as sa
from flask import abort, session

from flask_idem import attempt
from tests.formats.samples import ENCRYPTION_KEY
from tests.support.bank import Bank

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
#: A case names the file that raised, so this one has no directory.
FAILURE = compile("1 / 0", "shop.py", "eval")
SETTINGS = {
    "IDEMPOTENCY_ENCRYPTION_KEYS": ENCRYPTION_KEY,
    "SECRET_KEY": "fixture",
    "TESTING": False,
}


def add_routes(bank):
    def top_up(wallet):
        attempt.note(due=Decimal("1.10"))
        return bank.pay() and eval(FAILURE)

    bank.route("/wallets/<int:wallet>")(top_up)
    bank.route()(lambda: bank.pay() and abort(502))
    bank.route("/login")(lambda: session.update(user=7) or {})
    bank.echo = bank.task(lambda text: text, name="echo").using(key=1, caller="bob")


def record():
    bank = Bank("sqlite://", **SETTINGS)
    add_routes(bank)
    bank.post()
    with bank.app.app_context():
        bank.idem.resolve(route="POST /pay", status=201, by="billing", reason="Paid.")
        bank.echo("bob@example.com")
    bank.post("/wallets/7", key="case", headers=[("Traceparent", f"00-{TRACE}-{'1' * 16}-01")])
    cookies = bank.post("/login", key="login").headers.getlist("Set-Cookie")
    (receipts,) = (cookie.partition(";")[0] for cookie in cookies if "receipts" in cookie)
    with bank.engine.connect() as connection:
        return {"receipts": receipts} | {
            table: [
                dict(row)
                for row in connection.execute(
                    sa.text(f"SELECT * FROM idempotency_{table}")
                ).mappings()
            ]
            for table in ("records", "history")
        }


if __name__ == "__main__":
    print(json.dumps(record(), default=bytes.hex, indent=1))
