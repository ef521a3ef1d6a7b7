"""Sends a statement through ``psycopg.pq``, the layer of psycopg 3 that lies beneath its cursors.

That skips a cursor's bookkeeping, and lets us send a statement now and read its reply later.
The waiting is left to psycopg, so that under gevent we yield exactly when the app's statements do.
"""

import re
from collections.abc import Callable
from operator import methodcaller
from struct import Struct
from typing import Any

from psycopg import Connection, OperationalError, __version__, errors, generators
from psycopg.abc import PQGen
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult

from .senders import DriverStatement, Result, Values, new_statement_name

_BINARY, _FAILED = Format.BINARY.value, ExecStatus.FATAL_ERROR.value
_BOOL, _BYTEA, _INT8, _INT2, _INT4, _TEXT = 16, 17, 20, 21, 23, 25
_OIDS = {"bytea": _BYTEA, "int8": _INT8, "text": _TEXT}
#: An older psycopg keeps the names of prepared statements that a DISCARD ALL has dropped.
_FOLLOWS_DISCARDS = [*map(int, re.findall(r"\d+", __version__))] >= [3, 3, 11]


class LibpqSender:
    """Sends one statement on one connection. It never begins a transaction.

    With a ``name`` the statement is prepared, and without one it leaves nothing in the session.
    It converts values by itself, since an app's adapters for its own types could alter our ids.
    """

    def __init__(self, raw: Connection[Any], statement: DriverStatement, name: str | None) -> None:
        self._raw, self._pgconn, self._encoding = raw, raw.pgconn, raw.info.encoding
        self._sql = statement.numbered().sql.encode(self._encoding)
        self._name = name.encode() if name else None
        self._types = tuple(_OIDS[each] for each in statement.postgresql_types())
        self._formats = [_BINARY] * len(self._types)
        dumpers: dict[int, Callable[[Any], bytes]] = {
            _BYTEA: bytes,
            _INT8: Struct("!q").pack,
            _TEXT: methodcaller("encode", self._encoding),
        }
        pairs = zip(statement.defaults.items(), self._types, strict=True)
        self._parameters = [(name, default, dumpers[oid]) for (name, default), oid in pairs]
        if self._name:
            self._pgconn.send_prepare(self._name, self._sql, self._types)
            self._checked(raw.wait(generators.execute(self._pgconn)))

    def run(self, values: Values) -> Result:
        self._queue(values, self._name)
        return self._result(self._raw.wait(generators.execute(self._pgconn)))

    def send(self, values: Values) -> None:
        """Send the statement, and return once all of it has left this process."""
        self._queue(values, self._name)
        self._raw.wait(generators.send(self._pgconn))

    def receive(self) -> Result:
        """Wait for the reply to the statement that has been sent."""
        return self._result(self._raw.wait(generators.fetch_many(self._pgconn)))

    def run_and_commit(self, values: Values) -> None:
        """Send the statement and a COMMIT in one round trip. If the first fails, so does that.

        The connection is the app's, and only psycopg knows when its prepared statements are gone.
        So ours goes in psycopg's own cache, and only if the app's statements rely on that already.
        """
        pgconn, key, replies = self._pgconn, (self._sql, self._types), 3
        with self._raw.lock:
            is_cached = _FOLLOWS_DISCARDS and self._raw.prepare_threshold is not None
            cache: Any = self._raw._prepared._names if is_cached else {}
            pgconn.enter_pipeline_mode()
            if (name := cache.get(key)) is None and 0 < len(cache) < (self._raw.prepared_max or 0):
                name, replies = new_statement_name().encode(), 4
                pgconn.send_prepare(name, self._sql, self._types)
            self._queue(values, name)
            pgconn.send_query_params(b"COMMIT", None)
            pgconn.pipeline_sync()
            results = self._raw.wait(self._end_pipeline(replies))
            if name and results[0].status != _FAILED:
                cache[key] = name
            self._checked(results)

    def _end_pipeline(self, replies: int) -> PQGen[list[PGresult]]:
        results: list[PGresult] = []
        try:
            yield from generators.send(self._pgconn)
            for _ in range(replies):
                results += yield from generators.fetch_many(self._pgconn)
            self._pgconn.exit_pipeline_mode()
        except OperationalError:
            self._checked(results)  # A server that has ended the session may have said why.
            raise
        return results

    def _queue(self, values: Values, name: bytes | None) -> None:
        dumped = [
            None if (value := values.get(parameter, default)) is None else dump(value)
            for parameter, default, dump in self._parameters
        ]
        if name:
            self._pgconn.send_query_prepared(name, dumped, self._formats, _BINARY)
        else:
            self._pgconn.send_query_params(self._sql, dumped, self._types, self._formats, _BINARY)

    def _result(self, results: list[PGresult]) -> Result:
        result, rows = self._checked(results)[-1], []
        for number in range(result.ntuples):
            row: list[object] = []
            for column in range(result.nfields):
                data = result.get_value(number, column)
                if data is None or (oid := result.ftype(column)) == _BYTEA:
                    row.append(data)
                elif oid in (_INT8, _INT4, _INT2, _BOOL):
                    row.append(int.from_bytes(data, signed=True))
                else:
                    row.append(data.decode(self._encoding))
            rows.append(row)
        return Result(result.command_tuples or 0, rows)

    def _checked(self, results: list[PGresult]) -> list[PGresult]:
        """Return ``results``, or raise the first error among them."""
        for result in results:
            if result.status == _FAILED:
                raise errors.error_from_result(result, self._encoding)
        return results
