"""DBOS in the form of `benchmarks.guards`. It is a singleton, so a process can have one such app.

Each request is one workflow, whose only step is the view, in a `SQLAlchemyDatasource` at READ
COMMITTED with no pre-ping. With no Conductor key and no telemetry, DBOS connects to its database
and nothing else.
"""

import hashlib
from contextlib import nullcontext
from functools import partial, wraps
from operator import call

from dbos import DBOS, SetWorkflowID, SQLAlchemyDatasource
from flask import g, has_request_context, request
from sqlalchemy.orm import Session, sessionmaker

from benchmarks.client import JSON
from benchmarks.ledger import caller
from benchmarks.peer_guards import CONTENDERS

#: It is on by default, and costs a round trip whenever a connection leaves the pool.
ENGINE = {"pool_pre_ping": False}


def configure(url, **settings):
    quiet = {"enable_otlp": False, "log_level": "WARNING"}
    database = {"system_database_url": url, "db_engine_kwargs": ENGINE}
    DBOS(config={"name": "ledger"} | database | quiet | settings)


class StepSession(Session):
    """DBOS commits a step itself, with the proof that it ran. This lets the same views be steps."""

    def commit(self):
        self.flush()
        self.expire_all()


def dbos(app, db, around_step=call):
    """Each request is a workflow, named by its caller and key, whose one step is the view."""
    url = app.config["SQLALCHEMY_DATABASE_URI"]
    configure(url)
    with app.app_context():
        sessions = sessionmaker(class_=StepSession)
        ledger = SQLAlchemyDatasource.create(url, engine=db.engine, sessionmaker=sessions)

    @ledger.transaction(isolation_level="READ COMMITTED")
    def run_view(endpoint):
        db.session.registry.set(ledger.sql_session())
        return app.view_functions[endpoint].__wrapped__()

    @DBOS.workflow(name="answer")
    def answer(endpoint, caller, body):
        # After a crash, DBOS runs the workflow again in a thread of its own.
        again = partial(app.test_request_context, data=body, content_type=JSON)
        with nullcontext() if has_request_context() else again(headers={"X-Caller": caller}):
            g.ran = True
            return _digest(body), around_step(partial(run_view, endpoint))

    def decorate(view):
        @wraps(view)
        def guarded():
            with SetWorkflowID(f"{caller()}:{request.headers['Idempotency-Key']}"):
                digest, (body, status) = answer(request.endpoint, caller(), request.data)
            if digest != _digest(request.data):  # DBOS does not compare a workflow's arguments
                return {}, 422
            return body, status, {} if "ran" in g else {"Idempotent-Replayed": "true"}

        return guarded

    DBOS.launch()
    return decorate


def _digest(body):
    return hashlib.sha256(body).digest()


#: Apart from the others, since its threads do not survive the fork of a preloaded app.
WITH_DBOS = CONTENDERS | {"DBOS": dbos}
