"""The app under measurement: its views insert a row, commit and return JSON."""

import sqlalchemy as sa
from flask import Flask, current_app, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "ledger"

    id: Mapped[int] = mapped_column(primary_key=True)
    caller: Mapped[str] = mapped_column(sa.String(32))
    amount: Mapped[int]


class Total(Base):
    __tablename__ = "totals"

    id: Mapped[int] = mapped_column(primary_key=True)
    amount: Mapped[int]


def caller():
    return request.headers["X-Caller"]


def session():
    return current_app.extensions["sqlalchemy"].session


def add_entry(amount):
    entry = Entry(caller=caller(), amount=amount)
    session().add(entry)
    session().flush()
    return entry


def describe(entry):
    return {"id": entry.id, "amount": entry.amount}


def pay():
    payment = describe(add_entry(request.json["amount"]))
    session().commit()
    return payment, 201


def pay_and_read():
    entry = add_entry(request.json["amount"])
    session().commit()
    return describe(entry), 201  # the commit expired the entry, so this selects it again


def pay_without_commit():
    return describe(add_entry(request.json["amount"])), 201


DRIVERS = ("psycopg", "psycopg2")
ENDS = "ends at its commit"
SHAPES = {ENDS: pay, "reads after its commit": pay_and_read}


def create_app(url, guard, views=(pay, pay_and_read, pay_without_commit), **config):
    """Serve each view at POST /<its name>, behind a guard from `benchmarks.guards`."""
    app = Flask(__name__)
    app.config.update(SQLALCHEMY_DATABASE_URI=url, **config)
    db = SQLAlchemy(app)  # one for each app, so that no guard's listeners reach another app
    decorate = guard(app, db)
    for view in views:
        app.post(f"/{view.__name__}")(decorate(view))
    with app.app_context():
        Base.metadata.create_all(db.engine)
        db.create_all()
        db.engine.dispose()  # gunicorn's workers must not inherit a connection
    return app


def count_entries(url, caller):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.scalar(sa.select(sa.func.count()).where(Entry.caller == caller))
