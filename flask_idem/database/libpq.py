"""Sends a statement through ``psycopg.pq``, the layer of psycopg 3 that lies beneath its cursors.

That skips a cursor's bookkeeping, and lets us send a statement now and read its reply later.
The waiting is left to psycopg, so that under gevent we yield exactly when the app's statements do.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from psycopg import Connection, OperationalError, errors, generators
from psycopg.abc import PQGen
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult

from .senders import DriverStatement, Result, Values

_BINARY, _FAILED = Format.BINARY.value, ExecStatus.FATAL_ERROR.value
_BOOL, _BYTEA, _INT8, _INT2, _INT4, _TEXT = 16, 17, 20, 21, 23, 25
_OIDS = {"bytea": _BYTEA, "int8": _INT8, "text": _TEXT}


class LibpqSender:
    """Sends one statement on one connection. It never begins a transaction.

    With a ``name`` the statement is prepared, and without one it leaves nothing in the session.
    It converts values by itself, since an app's adapters for its own types could alter our ids.
    """

    def __init__(self, raw: Connection[Any], statement: DriverStatement, name: str | None) -> None:
        self._raw, self._pgconn, self._encoding = raw, raw.pgconn, raw.info.encoding
        self._statement = statement.numbered()
        self._sql = self._statement.sql.encode(self._encoding)
        self._name = name and name.encode()
        self._types = [_OIDS[each] for each in statement.postgresql_types()]
        self._formats = [_BINARY] * len(self._types)
        dumpers: dict[int, Callable[[Any], bytes]] = {
            _BYTEA: bytes,
            _INT8: partial(int.to_bytes, length=8, signed=True),
            _TEXT: partial(str.encode, encoding=self._encoding),
        }
        self._dumpers = [dumpers[oid] for oid in self._types]
        if self._name:
            self._pgconn.send_prepare(self._name, self._sql, self._types)
            self._checked(raw.wait(generators.execute(self._pgconn)))

    def run(self, values: Values) -> Result:
        self._queue(values)
        return self._result(self._raw.wait(generators.execute(self._pgconn)))

    def send(self, values: Values) -> None:
        """Send the statement, and return once all of it has left this process."""
        self._queue(values)
        self._raw.wait(generators.send(self._pgconn))

    def receive(self) -> Result:
        """Wait for the reply to the statement that has been sent."""
        return self._result(self._raw.wait(generators.fetch_many(self._pgconn)))

    def run_and_commit(self, values: Values) -> None:
        """Send the statement and a COMMIT in one round trip. If the first fails, so does that."""
        pgconn = self._pgconn
        with self._raw.lock:
            pgconn.enter_pipeline_mode()
            self._queue(values)
            pgconn.send_query_params(b"COMMIT", None)
            pgconn.pipeline_sync()
            self._raw.wait(self._end_pipeline())

    def _end_pipeline(self) -> PQGen[None]:
        results: list[PGresult] = []
        try:
            yield from generators.send(self._pgconn)
            for _ in ("statement", "COMMIT", "sync"):
                results += yield from generators.fetch_many(self._pgconn)
            self._pgconn.exit_pipeline_mode()
        except OperationalError:
            self._checked(results)  # A server that has ended the session may have said why.
            raise
        self._checked(results)

    def _queue(self, values: Values) -> None:
        pairs = zip(self._dumpers, self._statement.arrange(values), strict=True)
        dumped = [None if value is None else dump(value) for dump, value in pairs]
        if self._name:
            self._pgconn.send_query_prepared(self._name, dumped, self._formats, _BINARY)
        else:
            self._pgconn.send_query_params(self._sql, dumped, self._types, self._formats, _BINARY)

    def _result(self, results: list[PGresult]) -> Result:
        result = self._checked(results)[-1]
        rows = [self._row(result, number) for number in range(result.ntuples)]
        return Result(result.command_tuples or 0, rows)

    def _row(self, result: PGresult, number: int) -> list[object]:
        row: list[object] = []
        for column in range(result.nfields):
            data = result.get_value(number, column)
            if data is None or (oid := result.ftype(column)) == _BYTEA:
                row.append(data)
            elif oid in (_INT8, _INT4, _INT2, _BOOL):
                row.append(int.from_bytes(data, signed=True))
            else:
                row.append(data.decode(self._encoding))
        return row

    def _checked(self, results: list[PGresult]) -> list[PGresult]:
        """Return ``results``, or raise the first error among them."""
        for result in results:
            if result.status == _FAILED:
                raise errors.error_from_result(result, self._encoding)
        return results
