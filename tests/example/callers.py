"""Clients of the example app, for its tests."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier
from uuid import uuid4

from flask import request_finished

from example_app.auth import add_operator
from example_app.extensions import db
from example_app.signing import sign


def new_key():
    return str(uuid4())


def replayed(response):
    return response.headers.get("Idempotent-Replayed") == "true"


def error_of(response):
    return response.status_code, response.json.get("code")


def hidden_fields(page):
    inputs = re.findall(r'<input[^>]* type="hidden"[^>]*>', page)
    return dict(re.search(r'name="(.*?)".* value="(.*?)"', tag).groups() for tag in inputs)


def losing_answers(app):
    """While this lasts the app does its work, but its callers get a gateway's 502."""

    def lose(_sender, response):
        response.status = 502

    return request_finished.connected_to(lose, app)


def at_once(calls):
    """Start the calls together, each on a thread of its own, and return their results."""
    barrier = Barrier(len(calls))

    def run(call):
        barrier.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


class Operator:
    """A new operator, which sends a new key with each request unless it is given one."""

    def __init__(self, app):
        self.app = app
        with app.app_context():
            self.id, self.api_key, self.wallet_secret = add_operator("Operator")

    def headers(self, key=..., api_key=None):
        headers = {"Authorization": f"Bearer {api_key or self.api_key}"}
        if key is not None:
            headers["Idempotency-Key"] = new_key() if key is ... else key
        return headers

    def send(self, method, path, body=None, **credentials):
        headers = self.headers(**credentials)
        return self.app.test_client().open(path, method=method, json=body, headers=headers)

    def post(self, path, body=None, **credentials):
        return self.send("POST", path, body, **credentials)

    def get(self, path, **credentials):
        db.session.remove()  # pytest-flask would keep the last request's snapshot open.
        return self.send("GET", path, **credentials)

    def look_up(self, key, **credentials):
        return self.get(f"/operator/requests/{key}", **credentials)

    def issue_api_key(self):
        return self.post("/operator/api-keys").json["apiKey"]

    def add_player(self, balance=0):
        player = Player(self, self.post("/operator/players", {"name": "Player"}).json["id"])
        if balance:
            assert player.post("deposits", balance).status_code == 201
        return player

    def call_wallet(self, kind, body, *, age=0, secret=None, tamper=None):
        path, data, timestamp = f"/wallet/{kind}", json.dumps(body).encode(), int(time.time()) - age
        request = {
            "path": path,
            "data": data,
            "X-Operator-Id": self.id,
            "X-Timestamp": str(timestamp),
            "X-Signature": sign(secret or self.wallet_secret, timestamp, path, data),
            "Content-Type": "application/json",
            **(tamper or {}),
        }
        path, data = request.pop("path"), request.pop("data")
        return self.app.test_client().post(path, data=data, headers=request)


class Player:
    def __init__(self, operator, player_id):
        self.operator = operator
        self.id = player_id
        self.path = f"/operator/players/{player_id}"

    def post(self, what, amount, **credentials):
        return self.operator.post(f"{self.path}/{what}", {"amount": amount}, **credentials)

    def payout(self, amount=300, account="savings"):
        """A function that sends this payout, with the same key each time."""
        body = {"amount": amount, "account": account}
        return partial(self.operator.post, f"{self.path}/payouts", body, key=new_key())

    @property
    def balance(self):
        return self.operator.get(self.path).json["balance"]

    @property
    def entries(self):
        return self.operator.get(f"{self.path}/entries").json[::-1]

    @property
    def amounts(self):
        return [entry["amount"] for entry in self.entries]
