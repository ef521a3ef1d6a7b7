"""What an operator waits for, with many recovery cases among many records, on PostgreSQL."""

import json
import re
import statistics
import subprocess
import sys
import time
from functools import partial

import sqlalchemy as sa
from flask import Flask, abort
from flask_sqlalchemy import SQLAlchemy

from benchmarks.client import expect
from benchmarks.copies import HOUR_MS
from benchmarks.records import Records
from benchmarks.report import print_table
from flask_idem import Idempotency, attempt, idempotent
from tests.support.databases import PostgreSQL

ROUTE = "POST /wallets/<int:wallet>"
#: Runs a command, and then prints its peak memory in KiB.
MEASURED = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    " print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
)


def create_app(url):
    app = Flask(__name__)
    app.config.update(SQLALCHEMY_DATABASE_URI=url, IDEMPOTENCY_SWEEP_SECONDS=0)
    app.idem = Idempotency(SQLAlchemy(app), scope=lambda: "ann", app=app)
    app.secret_key = "benchmark"
    app.register_blueprint(app.idem.console(authorize=lambda: "benchmark"), url_prefix="/console")

    @app.post("/wallets/<int:wallet>")
    @idempotent(atomic=False)
    def top_up(wallet):
        attempt.note(invoice="F-2027-0001", amount=500)
        abort(502)

    return app


def run(quick):
    records, many = (100_000, 1000) if quick else (10_000_000, 100_000)
    with PostgreSQL(durable=True) as server:
        table = Records(server)
        table.fill(records)
        app = create_app(table.url)
        commands = {count: time_commands(app, table, count) for count in (many // 10, many)}
    print(f"Among {records:,} records, by the number of cases:\n")
    print_table(
        [
            {"Work": work} | {f"{count:,}": cells[work] for count, cells in commands.items()}
            for work in commands[many]
        ]
    )


def time_commands(app, table, count):
    add_cases(app, table, count)
    with app.app_context():
        idem = app.idem
        last = idem.cases(limit=50)[-1]
        cells = {
            "The first page of 50": median(lambda: idem.cases(limit=50)),
            "The next page": median(lambda: idem.cases(limit=50, after=last)),
            "A route with no case": median(lambda: idem.cases(limit=50, route="POST /other")),
            "A kind with no case": median(lambda: idem.cases(limit=50, kind="changed steps")),
            "One case": median(lambda: idem.case(last.id)),
        }
    cells |= time_console(app.test_client(), last)
    listed, cells["`flask idem cases --json`"] = run_command(table.url, "cases")
    expect("cases listed", len(listed), count)
    resolved, cells["`flask idem resolve`, for all"] = run_command(
        table.url, "resolve", "--route", ROUTE, "--free", "--yes"
    )
    expect("cases resolved", resolved["resolved"], count)
    return cells


def time_console(browser, case):
    token = re.search(r'name="(\w+)" value="(.*?)"', browser.get("/console/search").text)

    def show(path, text, **form):
        options = {"method": "POST", "data": form | {token[1]: token[2]}} if form else {}
        page = browser.open(f"/console/{path}", follow_redirects=True, **options)
        expect(f"{text!r} in {path}", text in page.text, True)

    pages = {
        "overview": partial(show, "", "are open"),
        "list": partial(show, "cases", "Next page"),
        "list, by a part of a route": partial(show, "cases?route=wallets", "Next page"),
        "list, by a caller with no case": partial(show, "cases?caller=+bob", "No open case"),
        "case": partial(show, f"cases/{case.id}", "F-2027-0001"),
        "search": partial(show, "search", "Open its case", caller="ann", key="one"),
        "search for a pasted key": partial(show, "search", "No record", caller="'a' ", key="'b' "),
    }
    return {f"The console's {name}": median(page) for name, page in pages.items()}


def add_cases(app, records, count):
    """Open a real case, and make copies of it out of records from all over the table."""
    app.test_client().post("/wallets/7", headers={"Idempotency-Key": "one"})
    table, column = records.table, records.table.c
    with records.engine.connect() as connection:
        real = connection.execute(table.select().where(column.expires_at.is_(None))).one()
        chosen = sa.select(column.id).where(column.id != real.id).order_by(column.id)
        names = "state", "route", "status", "payload", "expires_at"
        copy = {name: getattr(real, name) for name in names}
        copy["written_at"] = real.written_at - sa.cast(sa.func.random() * HOUR_MS, sa.BigInteger)
        connection.execute(
            table.update().where(column.id.in_(chosen.limit(count - 1))).values(copy)
        )
        connection.execute(sa.text(f"VACUUM ANALYZE {table.name}"))


def median(function):
    def seconds():
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return f"{statistics.median(seconds() for _ in range(5)) * 1000:,.0f} ms"


def run_command(url, *arguments):
    """Return what it prints, and how much time and memory it has taken."""
    flask = [sys.executable, "-m", "flask", "--app", f"{__name__}:create_app({url!r})", "idem"]
    started = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, *flask, *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds, mebibytes = time.perf_counter() - started, int(done.stderr.split()[-1]) / 1024
    return json.loads(done.stdout), f"{seconds:.0f} s, {mebibytes:.0f} MiB"
