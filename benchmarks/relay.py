"""A loopback relay that holds back whatever a client sends to a database, and counts its trips.

It has a process of its own, so that it shares no GIL with what is timed.
"""

import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from select import select

import sqlalchemy as sa

from tests.support.processes import HOST, Server
from tests.support.servers import PROJECT


class Relay(Server):
    """Clients of the database at `url` connect to this object's `url` instead."""

    working_directory = PROJECT

    def __init__(self, url, delay_seconds):
        super().__init__()
        url = sa.make_url(url)
        self.arguments = (self.port, url.port, delay_seconds)
        self.url = url.set(port=self.port).render_as_string()

    def command(self):
        return [sys.executable, "-m", __name__, *self.arguments]

    def count_round_trips(self, action):
        """Whatever a client sends before it next hears from the database is one round trip."""
        before = len(self.log())
        action()
        return len(self.log()) - before

    def ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


def serve(port, database_port, delay_seconds):
    with socket.create_server((HOST, port)) as listener:
        while True:
            ends = listener.accept()[0], socket.create_connection((HOST, database_port))
            threading.Thread(target=forward, args=(*ends, delay_seconds), daemon=True).start()


def forward(client, database, delay_seconds):
    """As on a real line, messages that are sent without waiting for an answer travel together."""
    on_the_way, last_sender = deque(), None
    with client, database, suppress(ConnectionError):
        for end in (client, database):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            timeout = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
            for sender in select([client, database], [], [], timeout)[0]:
                if not (data := sender.recv(65536)):
                    return
                if sender is client:
                    on_the_way.append((time.monotonic() + delay_seconds, data))
                    if last_sender is not client:
                        print(end=".", flush=True)  # to the log, for `count_round_trips`
                else:
                    client.sendall(data)
                last_sender = sender
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                database.sendall(on_the_way.popleft()[1])


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
