"""Sends a statement through ``psycopg.pq``, the layer of psycopg 3 that lies beneath its cursors.

That takes a third of a cursor's time, and lets us send a statement now and read its reply later.
"""

import selectors
from typing import Any

from psycopg import Connection, errors
from psycopg.adapt import Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult

from .senders import Form, Result, Values

_BINARY, _FAILED = Format.BINARY.value, ExecStatus.FATAL_ERROR.value


class LibpqSender:
    """Sends one statement on one connection. It never begins a transaction.

    With a ``name`` the statement is prepared, and without one it leaves nothing in the session.
    """

    def __init__(self, raw: Connection[Any], form: Form, name: str | None) -> None:
        self._raw, self._pgconn = raw, raw.pgconn
        self._form = form.numbered()
        self._sql = self._form.sql.encode(raw.info.encoding)
        self._name = name and name.encode()
        self._types = [raw.adapters.types.get_oid(each) for each in form.postgresql_types()]
        self._formats: list[Any] = [_BINARY] * len(self._types)
        self._transformer = Transformer(raw)
        self._transformer.set_dumper_types(self._types, Format.BINARY)
        # Not epoll, which takes a descriptor of its own. gevent makes either of these cooperative.
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._selector.register(self._pgconn.socket, selectors.EVENT_READ)
        if self._name:
            self._pgconn.send_prepare(self._name, self._sql, self._types)
            self._flush()
            self.receive()

    def run(self, values: Values) -> Result:
        self.send(values)
        return self.receive()

    def send(self, values: Values) -> None:
        """Send the statement, and return once all of it has left this process."""
        dumped = self._transformer.dump_sequence(self._form.arrange(values), self._formats)
        if self._name:
            self._pgconn.send_query_prepared(self._name, dumped, self._formats, _BINARY)
        else:
            self._pgconn.send_query_params(self._sql, dumped, self._types, self._formats, _BINARY)
        self._flush()

    def receive(self) -> Result:
        """Wait for the reply to the statement that has been sent."""
        result = self._checked(self._results())
        if not (count := result.ntuples):
            return Result(result.command_tuples or 0, [])
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, count, tuple)
        self._transformer.set_pgresult(None, set_loaders=False)  # It may hold a large response.
        return Result(count, rows)

    def run_and_commit(self, values: Values) -> None:
        """Send the statement and a COMMIT in one round trip. If the first fails, so does that."""
        pgconn = self._pgconn
        dumped = self._transformer.dump_sequence(self._form.arrange(values), self._formats)
        with self._raw.lock:
            pgconn.enter_pipeline_mode()
            pgconn.send_query_params(self._sql, dumped, self._types, self._formats)
            pgconn.send_query_params(b"COMMIT", None)
            pgconn.pipeline_sync()
            self._flush()
            results = self._results() + self._results() + self._results()  # The sync has one too.
            pgconn.exit_pipeline_mode()
        self._checked(results)

    def _flush(self) -> None:
        while self._pgconn.flush():
            # libpq asks us to read meanwhile, or both sides could be stuck writing.
            self._selector.modify(self._pgconn.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._selector.select()
            self._selector.modify(self._pgconn.socket, selectors.EVENT_READ)
            self._pgconn.consume_input()

    def _results(self) -> list[PGresult]:
        """Wait for all the results of the next statement."""
        pgconn = self._pgconn
        results: list[PGresult] = []
        while True:
            while pgconn.is_busy():
                self._selector.select()
                pgconn.consume_input()
            if (result := pgconn.get_result()) is None:
                return results
            results.append(result)

    def _checked(self, results: list[PGresult]) -> PGresult:
        """Raise the first error among ``results``, or else return the last of them."""
        for result in results:
            if result.status == _FAILED:
                raise errors.error_from_result(result, self._raw.info.encoding)
        return results[-1]
