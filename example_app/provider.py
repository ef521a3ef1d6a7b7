"""Plays a payment provider, which is another service with a database of its own.

It has one customer and no authentication, so keep it on loopback.
"""

import os
import time
from datetime import timedelta
from typing import Any

from flask import Flask, current_app
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from webargs.flaskparser import use_kwargs

from flask_idem import Idempotency, idempotent

from .database import create_tables
from .schemas import identifier, money


class Model(DeclarativeBase):
    pass


class Transfer(Model):
    __tablename__ = "transfers"

    id: Mapped[int] = mapped_column(primary_key=True)
    reference: Mapped[str]
    amount: Mapped[int]
    account: Mapped[str]
    status: Mapped[str]


db = SQLAlchemy(model_class=Model)
idem = Idempotency(db, scope=lambda: "the one customer")


def create_app(**overrides: Any) -> Flask:
    app = Flask(__name__)
    database_url = os.environ.get("PROVIDER_DATABASE_URL", "sqlite:///provider.db")
    app.config.update({"SQLALCHEMY_DATABASE_URI": database_url, "DELAY_SECONDS": 0.5}, **overrides)
    db.init_app(app)
    idem.init_app(app)
    app.post("/transfers")(create_transfer)
    with app.app_context():
        create_tables(db)
    return app


# A derived key protects a caller only for as long as the provider remembers it.
@idempotent(retention=timedelta(days=365), commit=True)
@use_kwargs({"reference": identifier(), "amount": money(), "account": identifier()})
def create_transfer(reference: str, amount: int, account: str) -> tuple[dict[str, object], int]:
    time.sleep(current_app.config["DELAY_SECONDS"])  # Banks take a moment.
    status = "refused" if account.startswith("closed") else "paid"
    transfer = Transfer(reference=reference, amount=amount, account=account, status=status)
    db.session.add(transfer)
    db.session.flush()
    return {"id": transfer.id, "status": status}, 201
