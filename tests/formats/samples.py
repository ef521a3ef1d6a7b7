"""The app and the requests behind the stored-format fixtures. Add to them; never change one.

`python -m tests.formats.samples > tests/formats/vN.json` pins a new format.
"""

import json
import uuid

import sqlalchemy as sa
from flask import abort, request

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


def summary(response):
    return [response.status, [list(header) for header in response.headers], response.data.hex()]


def record():
    plain, encrypting = (
        Bank("sqlite://"),
        Bank("sqlite://", IDEMPOTENCY_ENCRYPTION_KEYS=ENCRYPTION_KEY),
    )
    add_routes(plain), add_routes(encrypting)
    for name in ("large", "steps", "unknown"):
        plain.post(f"/{name}", key=name)
    with plain.app.app_context():
        plain.idem.once("award", ("é", 7), lambda: {"points": 10})
        plain.session.commit()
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
    return {"records": rows, "replays": replays}


if __name__ == "__main__":
    print(json.dumps(record(), default=bytes.hex, indent=1))
