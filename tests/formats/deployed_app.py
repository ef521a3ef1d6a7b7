"""Makes the moves on its command line with the flask_idem on its path, and prints the results."""

import json
import os
import sys

import sqlalchemy as sa
from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy

import flask_idem
from flask_idem import Idempotency, attempt, idempotent
from flask_idem.testing import run_tasks

app = Flask(__name__)
app.config.update(SQLALCHEMY_DATABASE_URI=os.environ["DATABASE_URL"], IDEMPOTENCY_POLL_SECONDS=0)
app.config.from_prefixed_env()
db = SQLAlchemy(app)
idem = Idempotency(db, scope=lambda: "ann")
idem.init_app(app)
CAN_RECOVER = "derived_keys" in flask_idem.RecoveryCase.__annotations__


class Payment(db.Model):
    id = sa.Column(sa.Integer, primary_key=True)
    name = sa.Column(sa.String(9))
    is_paid = sa.Column(sa.Boolean)


@idem.task
def pay(name):
    db.session.add(payment := Payment(name=name))
    db.session.flush()
    payment.is_paid = True


@app.post("/<int:status>")
@idempotent(**{"recover": lambda _: ({}, 201)} if CAN_RECOVER else {})
def view(status):
    attempt.derived_key("charge")
    db.session.add(payment := Payment(name=request.json))
    db.session.flush()
    payment.is_paid = True
    db.session.commit()
    return {}, status


def move(verb, name=None):
    if verb in ("pay", "fail"):
        path, headers = "/201" if verb == "pay" else "/500", {"Idempotency-Key": name * 16}
        return app.test_client().post(path, json=name, headers=headers).status_code
    with app.app_context():
        if verb == "cases":
            return len(list(idem.cases()))
        if verb == "work":
            run_tasks(app)
            return sorted(db.session.scalars(sa.select(Payment.name)))
        if verb == "defer":
            pay.using(key=name).defer(name)
        else:
            task = next(each for each in idem.tasks() if each.arguments[0][0] == name)
            idem.resolve(task, discard=True, by="ann", reason="Cancelled.")
        return db.session.commit()


if __name__ == "__main__":
    with app.app_context():
        db.create_all()
    print(json.dumps([flask_idem.__file__, *(move(*each.split()) for each in sys.argv[1:])]))
