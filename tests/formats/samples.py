"""The app and the requests behind the stored-format fixtures. Add to them; never change one.

`python -m tests.formats.samples > tests/formats/vN.json` pins a new format.
"""

import json
import uuid

import sqlalchemy as sa
from flask import abort, request, session

from flask_idem import attempt, policies
from tests.support.bank import Bank

ENCRYPTION_KEY = "Zmxhc2tfaWRlbSBmaXh0dXJlIGtleSwgMzIgYnl0ZXM="
JSON, FORM = "application/json", "application/x-www-form-urlencoded"
MULTIPART = (
    '--b\r\nContent-Disposition: form-data; name="note"\r\n\r\né\r\n'
    '--b\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n'
    "Content-Type: text/plain\r\n\r\ntext\r\n--b--\r\n"
)
AWKWARD_JSON = (
    r'{"😀": [1.10, -0.0, 1E3, 18446744073709551617], "\uff5e": "\u00e9\/\n\u007f", "a": {}}'
)

#: By key, each request that completes.
COMPLETED = {
    "json": {"data": AWKWARD_JSON, "content_type": JSON},
    "utf-16": {"data": AWKWARD_JSON.encode("utf-16"), "content_type": JSON},
    "not json": {"data": "[NaN]", "content_type": JSON},
    "form": {"data": "b=2&a=%C3%A9&b=1", "content_type": FORM},
    "multipart": {"data": MULTIPART, "content_type": "multipart/form-data; boundary=b"},
    "bytes": {"data": bytes(range(256)), "method": "PUT"},
    "query": {"path": "/echo/é?b=2&a=%FF&b=1", "data": b""},
    "tuple scope": {"path": "/tenant"},
    "wallet": {"path": "/debit", "json": {"operationId": 7}},
    "secret": {"path": "/secret"},
    "encrypted": {},
}


def add_routes(bank):
    def echo(name=None):
        headers = [("Link", "<a>, <b>"), ("Link", "<c>"), ("Content-Type", "image/png")]
        return b"\xff" + attempt.derived_key("charge").encode(), "201 Paid", headers

    def steps():
        held = attempt.step("hold", lambda: {"runs": bank.runs})
        return held if request.headers.get("Finish") else abort(500)

    bank.route()(echo)
    bank.route("/echo/<name>")(echo)
    bank.route("/tenant", scope=lambda: ("é", 7, uuid.UUID(int=1)))(echo)
    bank.route("/debit", policy=policies.WALLET)(lambda: ({"balance": 0}, 409))
    bank.route("/secret", secrets=["apiKey"])(lambda: {"apiKey": "shown once", "id": 1})
    bank.route("/large")(lambda: (bytes(2**23), 201, {"Location": "/files/1"}))
    bank.route("/steps")(steps)
    bank.route("/unknown", atomic=False)(lambda: abort(500))


def add_routes_since_format_2(bank):
    @bank.task
    def pay_out(amount):
        attempt.step("hold", lambda: bank.add(-amount) and None)
        return amount if bank.provider_is_up else abort(502)

    def log_in():
        session["user"] = (7, "é")
        return "", 303, {"Set-Cookie": "theme=dark"}

    def pay():
        paid = pay_out(request.json["amount"])
        return [paid] if request.headers.get("Finish") else abort(500)

    bank.provider_is_up, bank.pay_out = True, pay_out
    bank.route("/login", vary=["Version"], ignore=["trace"])(log_in)
    bank.route("/form", policy=policies.FORM)(lambda: "ordered")
    bank.route("/committed")(lambda: bank.pay() and abort(500))
    bank.route("/bound")(lambda: attempt.derived_key("charge") and abort(500))
    bank.route("/moved")(lambda: ("", 307, {"Location": "/pay"}))
    bank.route("/task")(pay)


LOGIN = {"key": "login", "headers": [("Version", "2")]}
FORM_ORDER = {"data": {"idempotency_key": "form", "amount": "5", "csrf_token": "first"}}


def submit_form(bank):
    browser = bank.app.test_client()
    browser.set_cookie("idempotency_browser", "b" * 32)
    return browser.post("/form", **FORM_ORDER)


def record_since_format_2(bank):
    bank.post("/login", json={"trace": 1}, **LOGIN)
    assert submit_form(bank).status_code == 200
    for name in ("committed", "bound", "moved"):
        bank.post(f"/{name}", key=name)
    bank.post(key="moved")
    bank.post("/task", key="finished")
    bank.provider_is_up = False
    bank.post("/task", key="half done", json={"amount": 6})
    bank.post(caller="eve")
    with bank.app.app_context():
        bank.idem.erase("eve")
        bank.idem.once("prize", 1, lambda: 7, payload={"b": 1.5, "a": "é"})
        bank.pay_out.defer(amount=7)
        bank.session.commit()


def summary(response):
    return [response.status, [list(header) for header in response.headers], response.data.hex()]


def record():
    plain, encrypting = (
        Bank("sqlite://", SECRET_KEY="fixture"),
        Bank("sqlite://", IDEMPOTENCY_ENCRYPTION_KEYS=ENCRYPTION_KEY),
    )
    add_routes(plain), add_routes_since_format_2(plain), add_routes(encrypting)
    for name in ("large", "steps", "unknown"):
        plain.post(f"/{name}", key=name)
    with plain.app.app_context():
        plain.idem.once("award", ("é", 7), lambda: {"points": 10})
        plain.session.commit()
    record_since_format_2(plain)
    replays = {}
    for key, options in COMPLETED.items():
        bank = encrypting if key == "encrypted" else plain
        bank.post(key=key, **options)
        replays[key] = summary(bank.post(key=key, **options))
    query = sa.text("SELECT * FROM idempotency_records")
    rows = [
        dict(row)
        for b in (plain, encrypting)
        for row in b.engine.connect().execute(query).mappings()
    ]
    tasks = plain.engine.connect().execute(sa.text("SELECT * FROM idempotency_tasks")).mappings()
    return {"records": rows, "tasks": list(map(dict, tasks)), "replays": replays}


if __name__ == "__main__":
    print(json.dumps(record(), default=bytes.hex, indent=1))
