"""A loopback TCP proxy that sees each round trip to PostgreSQL or MariaDB, and can break one."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from select import select

from sqlalchemy import make_url


class PostgreSQLRequests:
    """Splits what a client sends into round trips."""

    PROTOCOL_3 = b"\x00\x03"

    def __init__(self):
        self._unread = b""
        self._started = False
        self._prepared = {}
        self._statements = []

    def feed(self, data):
        """Yield the SQL of each round trip that `data` completes; "" for one that only prepares."""
        self._unread += data
        for kind, body in self._messages():
            if kind == b"P":
                name, sql, _ = body.split(b"\0", 2)
                self._prepared[name] = sql
            elif kind == b"B":
                self._statements.append(self._prepared[body.split(b"\0", 2)[1]])
            elif kind == b"Q":
                self._statements.append(body.rstrip(b"\0"))
            if kind in (b"Q", b"S"):
                yield b"; ".join(self._statements).decode(errors="replace")
                self._statements.clear()

    def _messages(self):
        while True:
            start = 1 if self._started else 0  # Start-up messages have no type byte.
            end = start + int.from_bytes(self._unread[start : start + 4])
            if len(self._unread) < max(end, start + 4):
                return
            message, self._unread = self._unread[:end], self._unread[end:]
            body = message[start + 4 :]
            self._started = self._started or body.startswith(self.PROTOCOL_3)
            yield message[:start], body


class MariaDBRequests:
    """Splits what a client sends into round trips."""

    FIRST_PACKET_OF_A_QUERY = b"\x00\x03"

    def __init__(self):
        self._unread = b""

    def feed(self, data):
        """Yield the SQL of each query that `data` completes."""
        self._unread += data
        while len(self._unread) >= (end := 4 + int.from_bytes(self._unread[:3], "little")):
            packet, self._unread = self._unread[3:end], self._unread[end:]
            if packet.startswith(self.FIRST_PACKET_OF_A_QUERY):
                yield packet[2:].decode(errors="replace")


class Proxy(socketserver.ThreadingTCPServer):
    """Relays to the database at `url`. Clients connect, without TLS, to this object's `url`."""

    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Relay)
        url = make_url(url)
        is_postgresql = url.get_backend_name() == "postgresql"
        self.requests_class = PostgreSQLRequests if is_postgresql else MariaDBRequests
        self.database_address = (url.host, url.port)
        self.url = url.set(port=self.server_address[1]).render_as_string(hide_password=False)
        self.watcher = _ignore

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    @contextmanager
    def watching(self, watcher):
        """Call `watcher(moment, sql)` on both sides of every round trip.

        At "before" the database has not seen the statement. At "after" it has run it, and the
        client has not seen the reply. A watcher that raises `ConnectionError` cuts that connection.
        """
        self.watcher = watcher
        try:
            yield
        finally:
            self.watcher = _ignore

    @contextmanager
    def recording(self):
        """Collect the SQL of each round trip in the list that this yields."""
        round_trips = []

        def record(moment, sql):
            if moment == "before":
                round_trips.append(sql)

        with self.watching(record):
            yield round_trips


def _ignore(moment, sql):
    pass


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with (
            suppress(ConnectionError),
            socket.create_connection(self.server.database_address) as database,
        ):
            for end in (self.request, database):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._relay(self.request, database)

    def _relay(self, client, database):
        requests = self.server.requests_class()
        unanswered = []
        while True:
            (sender, *_), _, _ = select([client, database], [], [])
            if not (data := sender.recv(65536)):
                return
            if sender is client:
                for sql in requests.feed(data):
                    self.server.watcher("before", sql)
                    unanswered.append(sql)
                database.sendall(data)
            else:
                while unanswered:
                    self.server.watcher("after", unanswered.pop(0))
                client.sendall(data)
