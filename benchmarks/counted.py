"""Runs under callgrind, and sends requests to routes that are not guarded.

Each kind of app has a process of its own, since some of the extension's listeners are global.
"""

import gc
import os
import subprocess
import sys
from io import BytesIO

import sqlalchemy as sa
from werkzeug.test import create_environ

from benchmarks.client import JSON, Client, call, expect, payment
from benchmarks.guards import decorator, unprotected
from benchmarks.ledger import Entry, create_app, pay, session
from benchmarks.tasks import deferring_guard

#: Callgrind writes out its count at each call of this C function, which nothing else here calls.
MARKER = "getsid"
WARM_UP, BLOCKS, BLOCK = 30, 3, 30

WITHOUT = "no extension"
GUARDS = {WITHOUT: unprotected, "flask_idem": decorator, "flask_idem with tasks": deferring_guard}


def no_query():
    return {"amount": 1250}


def one_query():
    return {"amount": session().scalar(sa.select(Entry.amount).where(Entry.id == 1))}


ROUTES = {
    "GET, no query": ("GET", no_query, 200),
    "GET, one query": ("GET", one_query, 200),
    "POST, no query": ("POST", no_query, 200),
    "POST, an insert and a commit": ("POST", pay, 201),
}


def sender(app, number, method, view, status):
    app.add_url_rule(f"/{number}", str(number), view, methods=[method])
    body = payment("unused") if method == "POST" else b""
    environ = create_environ(
        f"/{number}", method=method, data=body, content_type=JSON, headers={"X-Caller": "counted"}
    )

    def send(count):
        return [call(app, environ | {"wsgi.input": BytesIO(body)})[1] for _ in range(count)]

    return lambda count: expect("the statuses", send(count), [status] * count)


def main(url, name):
    app = create_app(url, GUARDS[name])
    senders = [sender(app, number, *route) for number, route in enumerate(ROUTES.values())]
    client = Client(app, pay)
    client.first()  # starts whatever the extension runs in the background
    for send in senders:
        send(WARM_UP)
    gc.freeze()  # or one full collection would outweigh a block
    subprocess.run(["callgrind_control", "--instr=on", str(os.getpid())], check=True)
    for send in senders:
        for _ in range(BLOCKS):
            os.getsid(0)
            send(BLOCK)
    os.getsid(0)
    client.finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
