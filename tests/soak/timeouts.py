"""What an app needs so that its own connections outlive a black hole, for each driver."""

import os
import socket
import threading
from contextlib import suppress

import sqlalchemy as sa

_OPTIONS = {
    "psycopg": ["connect_timeout"],
    "psycopg2": ["connect_timeout"],
    "pg8000": ["timeout"],
    "pymysql": ["connect_timeout", "read_timeout", "write_timeout"],
    "mysqldb": ["connect_timeout", "read_timeout", "write_timeout"],
}


def timeout_arguments(driver, seconds):
    return dict.fromkeys(_OPTIONS[driver], seconds)


def add_watchdog(engine, seconds):
    """libpq has no read timeout, so cut a connection that stays out of the pool for `seconds`."""
    if not engine.driver.startswith("psycopg"):
        return

    @sa.event.listens_for(engine, "connect", insert=True)  # SQLAlchemy queries a new connection
    @sa.event.listens_for(engine, "checkout")
    def arm(connection, record, *_):
        disarm(connection, record)
        line = socket.socket(fileno=os.dup(connection.fileno()))
        timer = threading.Timer(seconds, _cut, [line])
        timer.daemon = True
        timer.start()
        record.record_info["watchdog"] = timer, line

    @sa.event.listens_for(engine, "checkin")
    def disarm(connection, record):
        if watchdog := record.record_info.pop("watchdog", None):
            timer, line = watchdog
            timer.cancel()
            line.close()


def _cut(line):
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
