"""One app for each tenant's database, behind werkzeug's dispatcher, which can kill its worker.

The apps share one `db`, one `idem` and one task, as those of an app factory do.
"""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa
from flask import Flask, current_app, request
from flask_sqlalchemy import SQLAlchemy
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from flask_idem import Idempotency, idempotent

db = SQLAlchemy()
idem = Idempotency(db, scope=lambda: "ann")


class Entry(db.Model):
    """Nothing here is unique, so that an effect that is repeated shows as a second row."""

    id = sa.Column(sa.Integer, primary_key=True)
    tenant = sa.Column(sa.String(20), nullable=False)
    name = sa.Column(sa.String(20), nullable=False)
    kind = sa.Column(sa.String(20), nullable=False)


def reach(spot, tenant, name):
    """Kill this worker if the test has left a file for this spot, which works only once."""
    with suppress(FileNotFoundError):
        Path(current_app.config["KILLS"], f"{tenant}.{name}.{spot}").unlink()
        signal.raise_signal(signal.SIGKILL)


@idem.task
def ship(tenant, name):
    db.session.add(Entry(tenant=tenant, name=name, kind="shipment"))
    db.session.flush()
    reach("task", tenant, name)


@idempotent(commit=True)
def order():
    tenant, name = current_app.config["TENANT"], request.json["name"]
    db.session.add(Entry(tenant=tenant, name=name, kind="order"))
    ship.defer(tenant, name)
    db.session.flush()
    reach("request", tenant, name)
    return {"tenant": tenant}, 201


def create_app(tenant, url, kills, **config):
    app = Flask(__name__)
    app.config.update(TENANT=tenant, SQLALCHEMY_DATABASE_URI=url, KILLS=kills, **config)
    db.init_app(app)
    idem.init_app(app)
    app.post("/orders")(order)
    app.get("/health")(lambda: "")
    return app


def create_dispatcher():
    config = {"IDEMPOTENCY_LEASE_SECONDS": 1, "IDEMPOTENCY_POLL_SECONDS": 0.1}
    apps = {
        f"/{tenant}": create_app(tenant, url, os.environ["KILLS"], **config)
        for tenant, url in json.loads(os.environ["TENANTS"]).items()
    }
    return DispatcherMiddleware(NotFound(), apps)
