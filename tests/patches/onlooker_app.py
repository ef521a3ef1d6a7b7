"""Prints all that some unguarded code can see. Its arguments are a database's URL and a set-up.

With "guarded", the process first serves a guarded request and runs a task. With "plain", it never
imports flask_idem.
"""

import asyncio
import contextvars
import gc
import json
import logging
import random
import signal
import sys
import warnings
import weakref
from contextlib import closing

import sqlalchemy as sa
from flask import Flask, g, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import Session
from werkzeug.middleware.proxy_fix import ProxyFix

url, set_up = sys.argv[1:]
seen = []
random.seed(1)
app = Flask(__name__)
app.config.update(SQLALCHEMY_DATABASE_URI=url, TESTING=True)
app.wsgi_app = ProxyFix(app.wsgi_app)
db = SQLAlchemy(app)


class Row(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    name = db.Column(db.String(20), unique=True)


def note(what, value):
    seen.append([what, repr(value)])


def attempt(what, function):
    try:
        note(what, function())
    except Exception as error:
        note(what, (type(error), str(error).partition("\n")[0]))


@app.before_request
def choose_the_sessions_options():
    db.session(info={"caller": "ann"})  # This raises if the session exists already.


@app.teardown_appcontext
def note_teardown(_error):
    note("teardown", sorted(g))


@app.post("/rows")
def add_rows():
    session = db.session()
    session.add(Row(name="first"))
    session.commit()
    attempt("duplicate", lambda: session.add(Row(name="first")) or session.flush())
    session.rollback()
    with session.begin_nested():
        session.add(Row(name="second"))
    connection = session.connection()
    note("info", (session.info, [key for key in connection.info if isinstance(key, str)]))
    note("types", (type(connection), type(connection.connection), type(request.stream)))
    attempt("bytes", lambda: connection.exec_driver_sql(b"SELECT 1").all())
    if connection.dialect.driver == "psycopg":
        from psycopg import sql

        composed = sql.SQL("SELECT {}").format(sql.Literal(2))
        attempt("composed", lambda: connection.exec_driver_sql(composed).all())
    with closing(connection.connection.cursor()) as cursor:
        note("cursor", type(cursor))
    session.commit()
    note("body", request.get_data())
    return session.scalars(sa.select(Row.name).where(Row.name.ilike("%S%", escape="\\"))).all(), 201


@app.get("/rows")
async def count_rows():
    await asyncio.sleep(0)
    return {"rows": db.session.query(Row).count()}


@app.post("/fail")
def fail():
    db.session.add(Row(name="lost"))
    db.session.flush()
    raise LookupError("as planned")


def set_up_the_guard():
    from flask_idem import Idempotency, idempotent
    from flask_idem.testing import run_tasks

    idem, tries = Idempotency(db, scope=lambda: "ann", app=app), []
    note("set up", "")

    @idem.task
    def fail_once():
        tries.append(1)
        assert len(tries) > 1

    @app.post("/guarded")
    @idempotent(atomic=True)
    def guarded():
        db.session.execute(sa.delete(Row))
        fail_once.defer()
        db.session.commit()
        return {}, 201

    def use():
        headers = {"Idempotency-Key": "key"}
        assert app.test_client().post("/guarded", headers=headers).json == {}
        logging.disable()
        run_tasks(app)
        logging.disable(logging.NOTSET)
        assert tries

    return use


def run_unguarded_code():
    client = app.test_client()
    for method, path in [("POST", "/rows"), ("GET", "/rows"), ("PUT", "/rows"), ("POST", "/fail")]:

        def send(method=method, path=path):
            response = client.open(path, method=method, data="hi", headers={"Idempotency-Key": ""})
            return response.status, sorted(response.headers), response.data

        attempt(path, send)
    app.wsgi_app.x_for = 2
    note("middleware", (isinstance(app.wsgi_app, ProxyFix), app.wsgi_app.x_for))
    with app.app_context():
        session = Session(db.engine)
        session.execute(sa.insert(Row).values(name="dropped"))
        dropped = weakref.ref(session)
        del session
        gc.collect()
        note("dropped", (dropped(), db.engine.pool.checkedout()))
    note("context", sorted(v.name for v, value in contextvars.copy_context().items() if value))
    note("process", (random.random(), signal.getsignal(signal.SIGTERM), logging.root.handlers))


app.config["IDEMPOTENCY_POLL_SECONDS"] = 0
use_the_guard = set_up_the_guard() if set_up == "guarded" else note("set up", "")
at_set_up = seen.copy()
with app.app_context():
    db.drop_all()
    db.create_all()
    engine = db.engine
if use_the_guard:
    use_the_guard()
seen[:] = at_set_up

for event in ("begin", "commit", "rollback", "savepoint"):
    sa.event.listen(engine, event, lambda *_, event=event: note("event", event))
sa.event.listen(engine, "before_cursor_execute", lambda _, __, sql, *rest: note("sql", sql))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    run_unguarded_code()
note("warnings", [str(each.message) for each in caught])
assert ("flask_idem" in sys.modules) == (set_up == "guarded")
print(json.dumps(seen))
