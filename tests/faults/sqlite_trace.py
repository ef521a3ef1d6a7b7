"""SQLite has no wire to tap, so its statements are watched from inside the server process."""

import signal
import sys

import sqlalchemy as sa
from flask import has_request_context, request


def install(record):
    """Record each statement of a request, and obey a header such as `Kill: after 3`."""

    def trace(sql):
        if not has_request_context():
            return
        record(" ".join(sql.split()))
        position = request.environ["statement"] = request.environ.get("statement", -1) + 1
        if request.headers.get("Kill") == f"before {position}":
            signal.raise_signal(signal.SIGKILL)
        elif request.headers.get("Kill") == f"after {position}":
            sys.setprofile(_die_at_the_next_call)

    @sa.event.listens_for(sa.Pool, "checkout")
    def watch(connection, *_):
        connection.set_trace_callback(trace)


def _die_at_the_next_call(frame, event, argument):
    # SQLite runs the statement once `trace` returns, and no Python is called until it is done.
    if event != "return":
        signal.raise_signal(signal.SIGKILL)
