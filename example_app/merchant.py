"""Plays the merchant that receives our webhooks. It acts once on each event."""

import os
from typing import Any

from flask import Flask, abort, current_app, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import JSON, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from flask_idem import Idempotency

from .database import create_tables
from .signing import is_signed


class Model(DeclarativeBase):
    pass


class Event(Model):
    __tablename__ = "events"

    id: Mapped[int] = mapped_column(primary_key=True)
    body: Mapped[dict[str, Any]] = mapped_column(JSON)


db = SQLAlchemy(model_class=Model)
idem = Idempotency(db, scope=lambda: "the one sender")


def create_app(**overrides: Any) -> Flask:
    app = Flask(__name__)
    app.config.update(
        {
            "SQLALCHEMY_DATABASE_URI": os.getenv("MERCHANT_DATABASE_URL", "sqlite:///merchant.db"),
            "WALLET_SECRET": os.getenv("WALLET_SECRET"),
        },
        **overrides,
    )
    db.init_app(app)
    idem.init_app(app)
    app.post("/webhooks")(receive_event)
    with app.app_context():
        create_tables(db)
    return app


def receive_event() -> tuple[str, int]:
    secret = current_app.config["WALLET_SECRET"]
    if not (secret and is_signed(request, secret)):
        abort(401)
    event = request.get_json()
    idem.once("event", event["id"], lambda: db.session.add(Event(body=event)))
    db.session.commit()
    return "", 204


def events(app: Flask) -> list[dict[str, Any]]:
    """Return the events that the merchant has acted on, oldest first."""
    with app.app_context():
        return list(db.session.scalars(select(Event.body).order_by(Event.id)))
