"""A guarded view may do whatever works without the guard."""

import enum
import gc
import io
import sys

import pytest
import sqlalchemy as sa
from flask import Request, request
from sqlalchemy.orm import Session
from werkzeug.routing import Rule

from flask_idem import attempt
from tests.support.bank import THREE, UNKNOWN, is_replay, problem
from tests.support.processes import wait_until

INSERT = "INSERT INTO payment (amount) VALUES (5)"


@pytest.mark.databases("postgresql", "psycopg2")
@pytest.mark.parametrize("kind", ["bytes", "composed"])
@pytest.mark.parametrize("is_owned", [True, False])
def test_a_statement_that_is_not_text_may_write(bank, kind, is_owned):
    sql = pytest.importorskip(f"{bank.engine.driver}.sql")
    engine = bank.engine if is_owned else sa.create_engine(bank.engine.url, poolclass=sa.NullPool)

    @bank.route()
    def view():
        with engine.begin() as connection:
            text = request.json
            connection.exec_driver_sql(text.encode() if kind == "bytes" else sql.SQL(text).format())
        return "", 500

    assert [bank.post(key="read", json="SELECT 1").status_code for _ in range(2)] == [500, 500]
    assert bank.post(json=INSERT).status_code == 500
    assert (problem(bank.post(json=INSERT)), bank.amounts()) == (UNKNOWN, [5])


@pytest.mark.databases(*THREE)
@pytest.mark.parametrize("statement", ["SELECT 1", INSERT])
@pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning")
def test_sessions_that_are_left_to_the_garbage_collector(make_bank, statement):
    small = {"pool_size": 2, "max_overflow": 0, "pool_timeout": 0.5}
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS=small)

    @bank.route()
    def view():
        for _ in range(5):
            Session(bank.engine).execute(sa.text(statement))
            gc.collect()
        return bank.pay(1)

    assert [(r.status_code, is_replay(r)) for r in (bank.post(), bank.post())] == [
        (201, False),
        (201, True),
    ]
    assert bank.amounts() == [1]


@pytest.mark.databases("memory")
@pytest.mark.parametrize("read", ["data", "json", "form", "stream"])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_view_lowers_the_limit_on_its_body(bank, read, is_chunked):
    class Limited(Request):
        max_content_length = None  # Before Flask 3.1, a request's own cannot be set.

    bank.app.request_class = Limited

    @bank.route()
    def view():
        request.max_content_length = 10
        getattr(request, read) if read != "stream" else request.stream.read()
        return bank.pay()

    def send(key, body):
        kind = "application/x-www-form-urlencoded" if read == "form" else "application/json"
        options = {"data": body, "content_type": kind}
        if is_chunked:
            environ = {"wsgi.input_terminated": True, "wsgi.input": io.BytesIO(body)}
            options["environ_overrides"] = environ | {"CONTENT_LENGTH": ""}
        return bank.post(key=key, **options).status_code

    assert (send("long", b"1" * 11), bank.amounts()) == (413, [])
    assert send("short", b"1" * 10) == 201


@pytest.mark.databases("memory")
@pytest.mark.parametrize("shape", ["pending", "savepoints"])
def test_the_work_for_callbacks_grows_only_with_their_number(bank, shape):
    """This counts the lines and calls that Python runs, which unlike time do not vary."""
    called, counts = [], []

    @bank.route()
    def view():
        for _ in range(request.json):
            savepoint = bank.session.begin_nested() if shape == "savepoints" else None
            bank.add()
            attempt.on_commit(lambda: called.append(1))
            if savepoint:
                savepoint.commit()
        bank.session.commit()
        return {}

    def count(frame, *_):
        counts[-1] += 1
        counts[-1] += len(frame.f_locals["self"]._new) if frame.f_code.co_name == "new" else 0
        return count if "flask_idem" in frame.f_code.co_filename else None

    bank.post(json=1)  # The first request compiles our statements.
    for rows in (40, 400):
        counts.append(0)
        earlier = sys.gettrace()
        sys.settrace(count)
        try:
            bank.post(key=str(rows), json=rows)
        finally:
            sys.settrace(earlier)
    assert len(called) == 441
    assert counts[1] < 11 * counts[0]


@pytest.mark.databases("memory")
def test_a_route_keeps_its_name_on_a_werkzeug_whose_rules_have_no_text(bank, monkeypatch):
    monkeypatch.setattr(Rule, "__str__", object.__str__, raising=False)
    bank.route()(lambda: bank.pay() and ("", 500))
    bank.post()
    assert [case["route"] for case in bank.cases()] == ["POST /pay"]


@pytest.mark.databases("sqlite")
def test_a_query_that_is_a_member_of_an_enum_is_no_write(bank):
    queries = enum.Enum("Queries", {"COUNT": "SELECT count(*) FROM payment"}, type=str)
    bank.route()(lambda: bank.session.connection().exec_driver_sql(queries.COUNT) and ("", 500))
    assert [bank.post().status_code for _ in range(2)] == [500, 500]


@pytest.mark.databases("sqlite")
def test_a_task_that_is_declared_during_the_first_request_runs(make_bank):
    bank = make_bank(IDEMPOTENCY_POLL_SECONDS=3600)
    bank.route()(lambda: bank.task(lambda: bank.add(1) and None).defer() or bank.pay())
    bank.post()
    wait_until(lambda: bank.amounts() == [5, 1])
