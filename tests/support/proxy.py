"""Provides a loopback TCP proxy that sees each round trip to a database, and can break one."""

import re
import selectors
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from sqlalchemy import make_url


class BlackHole(Exception):
    """Raised by a watcher to silence its connection, which stays open but passes nothing again."""


class PostgreSQLWire:
    """Splits one connection's traffic into round trips."""

    PROTOCOL_3 = b"\x00\x03"

    def __init__(self):
        self._unread = b""
        self._started = False
        self._prepared = {}
        self._statements = []

    def requests(self, data):
        """Yield the SQL of each round trip that `data` completes; "" for one that only prepares."""
        self._unread += data
        for kind, body in self._messages():
            if kind == b"P":
                name, sql, _ = body.split(b"\0", 2)
                self._prepared[name] = sql
            elif kind == b"B":
                self._statements.append(self._prepared[body.split(b"\0", 2)[1]])
            elif kind == b"Q":
                self._statements.append(self._text_of(body.rstrip(b"\0")))
            if kind in (b"Q", b"S"):
                yield b"; ".join(self._statements).decode(errors="replace")
                self._statements.clear()

    def _text_of(self, query):
        """Treat PREPARE and EXECUTE as the protocol's own messages for them are treated."""
        if prepared := re.fullmatch(rb"PREPARE (\w+) \(.*?\) AS (.*)", query, re.S):
            self._prepared[prepared[1]] = prepared[2]
            return b""
        executed = re.match(rb"EXECUTE (\w+) ", query)
        return self._prepared[executed[1]] if executed else query

    def reply(self, data):
        """Pass a reply on at once. PostgreSQL sends a short one only when the request is done."""
        return data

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


class MySQLWire:
    """Splits one connection's traffic into round trips. MariaDB's is the same."""

    FIRST_PACKET_OF_A_QUERY = b"\x00\x03"
    TLS, QUERY_ATTRIBUTES = 1 << 11, 1 << 27
    MORE_RESULTS = 1 << 3

    def __init__(self):
        self._unread = b""
        self._held = b""
        self._greeted = False

    def requests(self, data):
        """Yield the SQL of each query that `data` completes."""
        packets, self._unread = self._split(self._unread + data)
        for packet in packets:
            if packet.startswith(self.FIRST_PACKET_OF_A_QUERY):
                yield packet[2:].decode(errors="replace")

    def reply(self, data):
        """Return the data to pass on now, holding it back until the whole query has run."""
        self._held += data
        packets, incomplete = self._split(self._held)
        if incomplete or self._has_more_results(packets[-1][1:]):
            return b""
        data, self._held = self._held, b""
        if not self._greeted:
            self._greeted = True
            return self._offering_plain_queries(data)
        return data

    @staticmethod
    def _split(data):
        """Return the complete packets, without their length prefixes, and the remaining bytes."""
        packets, start = [], 0
        while len(data) >= (end := start + 4 + int.from_bytes(data[start : start + 3], "little")):
            packets.append(data[start + 3 : end])
            start = end
        return packets, data[start:]

    def _has_more_results(self, body):
        if body[:1] not in (b"\x00", b"\xfe") or not self._greeted or len(body) > 255:
            return False
        if body[:1] == b"\xfe" and len(body) > 7:  # a request to log in another way
            return False
        status = 3
        if body[:1] == b"\x00":  # The status follows two integers of varying length.
            status = 1
            for _ in range(2):
                status += {b"\xfc": 3, b"\xfd": 4, b"\xfe": 9}.get(body[status : status + 1], 1)
        return bool(int.from_bytes(body[status : status + 1]) & self.MORE_RESULTS)

    def _offering_plain_queries(self, greeting):
        """Remove TLS and query attributes from a greeting, so that the client's SQL is readable."""
        if greeting[4] == 0xFF:  # an error, such as too many connections
            return greeting
        greeting = bytearray(greeting)
        capabilities = greeting.index(0, 5) + 14  # two bytes here, and two more three bytes later
        greeting[capabilities + 1] &= ~(self.TLS >> 8)
        greeting[capabilities + 6] &= ~(self.QUERY_ATTRIBUTES >> 24)
        return bytes(greeting)


class Proxy(socketserver.ThreadingTCPServer):
    """Relays to the database at `url`. Clients connect, without TLS, to this object's `url`.

    The kernel acknowledges what a silenced connection is sent, so TCP keepalives never fire.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.redirect(url)
        url = make_url(url)
        self.wire_class = PostgreSQLWire if url.get_backend_name() == "postgresql" else MySQLWire
        self.url = url.set(port=self.server_address[1]).render_as_string(hide_password=False)
        self.watcher = _ignore
        self.relays = set()
        self.closed = False
        self.flowing = threading.Event()
        self.flowing.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closed = True
        self.shutdown()
        self.server_close()
        for relay in self.relays.copy():
            _shut(relay.client)
            _shut(relay.database)
        self.flowing.set()

    @property
    def connections(self):
        """The number of connections that clients hold open, including silenced ones."""
        return sum(relay.has_client for relay in self.relays.copy())

    def black_hole(self):
        """Silence every connection that is open now. Not even a close gets through."""
        for relay in self.relays.copy():
            relay.is_silenced = True

    def end_silenced_sessions(self):
        """Close the database's end of silenced connections, without their clients being told."""
        for relay in self.relays.copy():
            if relay.is_silenced:
                _shut(relay.database)

    @contextmanager
    def partitioned(self):
        """Hold back all that is sent on old and new connections, and deliver it afterwards."""
        self.flowing.clear()
        try:
            yield
        finally:
            self.flowing.set()

    def redirect(self, url):
        """Send new connections to the server at `url`. Open ones stay where they are."""
        url = make_url(url)
        self.database_address = (url.host, url.port)

    @contextmanager
    def watching(self, watcher):
        """Call `watcher(moment, sql)` on both sides of every round trip.

        At "before" the database has not seen the statement. At "after" it has run it, and the
        client has not seen the reply. A watcher that raises `ConnectionError` cuts that connection,
        and one that raises `BlackHole` silences it. One round trip may hold several statements.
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


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


class _Relay(socketserver.BaseRequestHandler):
    """Carries one client's connection to the database, and calls the proxy's watcher."""

    def setup(self):
        self.client, self.database = self.request, socket.socket()
        self.has_client = True
        self.is_silenced = False
        self._wire = self.server.wire_class()
        self._unanswered = []
        self.server.relays.add(self)

    def handle(self):
        with suppress(OSError):
            try:
                self._wait_until_flowing()
                self.database.connect(self.server.database_address)
                self._relay()
            except BlackHole:
                self._discard_traffic()

    def finish(self):
        self.server.relays.discard(self)
        self.database.close()

    def _relay(self):
        for end in (self.client, self.database):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for sender, data in self._arrivals():
            self._wait_until_flowing()
            if not data:
                return
            if sender is self.client:
                for sql in self._wire.requests(data):
                    self.server.watcher("before", sql)
                    self._unanswered.append(sql)
                self._pass_on(data, self.database)
            elif reply := self._wire.reply(data):
                while self._unanswered:
                    self.server.watcher("after", self._unanswered.pop(0))
                self._pass_on(reply, self.client)

    def _pass_on(self, data, receiver):
        self._wait_until_flowing()  # again, since a watcher may have begun a fault
        receiver.sendall(data)

    def _wait_until_flowing(self):
        if not self.is_silenced:
            self.server.flowing.wait()
        if self.server.closed:
            raise ConnectionAbortedError
        if self.is_silenced:
            raise BlackHole

    def _discard_traffic(self):
        """Discard whatever arrives, and keep each end open until it closes by itself."""
        for _ in self._arrivals():
            pass

    def _arrivals(self):
        """Yield each sender with its data. Empty data means that this end has closed."""
        with selectors.PollSelector() as open_ends:
            for end in (self.client, self.database):
                open_ends.register(end, selectors.EVENT_READ)
            while open_ends.get_map():
                for ready, _ in open_ends.select():
                    sender, data = ready.fileobj, b""
                    with suppress(OSError):
                        data = sender.recv(65536)
                    if not data:
                        open_ends.unregister(sender)
                        self.has_client &= sender is not self.client
                    yield sender, data
