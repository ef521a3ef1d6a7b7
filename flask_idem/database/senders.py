"""Hands a statement's text and values to a driver."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, Protocol

from msgspec import Struct
from sqlalchemy.types import TypeEngine

Values = Mapping[str, Any]

_numbers = count(1)
_COM_QUERY = 3


def new_statement_name() -> str:
    return f"flask_idem_{next(_numbers)}"


class Result(Struct, frozen=True):
    """A statement's row count, and the rows that it returned."""

    count: int
    rows: list[Any]


class DriverStatement(Struct, frozen=True):
    """A statement in the form that a driver takes."""

    sql: str
    #: Each parameter's value, if none is given for it.
    defaults: Values
    #: The order of the parameters, for a driver that does not take them by name.
    positions: Sequence[str] | None
    types: Mapping[str, TypeEngine[Any]]
    returns_rows: bool

    def arrange(self, values: Values) -> Any:
        named = {**self.defaults, **values}
        return named if self.positions is None else tuple(map(named.__getitem__, self.positions))

    def numbered(self) -> "DriverStatement":
        """Return it as PostgreSQL itself takes it, with ``$1`` for the first parameter."""
        names = list(self.defaults)
        marks = {name: f"${number}" for number, name in enumerate(names, 1)}
        sql = self.sql % self.arrange(marks)
        return DriverStatement(sql, self.defaults, names, self.types, self.returns_rows)

    def postgresql_types(self) -> list[str]:
        return [_POSTGRESQL_TYPES[self.types[name].python_type] for name in self.defaults]


_POSTGRESQL_TYPES: Mapping[type, str] = {bytes: "bytea", int: "int8", str: "text"}


class Sender(Protocol):
    """Runs one statement on one connection, as often as it is asked to."""

    def run(self, values: Values) -> Result: ...


class CursorSender:
    """Keeps its cursor, since psycopg is slow to find a new cursor's adapters."""

    def __init__(self, cursor: Any, statement: DriverStatement) -> None:
        self._cursor, self._statement = cursor, statement

    def run(self, values: Values) -> Result:
        cursor, statement = self._cursor, self._statement
        cursor.execute(statement.sql, statement.arrange(values))
        rows = cursor.fetchall() if statement.returns_rows else []
        return Result(cursor.rowcount, rows)


class PyMySQLSender(CursorSender):
    """Can also send a write now and read its reply later, as the two halves of PyMySQL's query."""

    def send(self, values: Values) -> None:
        raw = self._cursor.connection
        sql = self._cursor.mogrify(self._statement.sql, self._statement.arrange(values))
        raw._execute_command(_COM_QUERY, sql.encode(raw.encoding, "surrogateescape"))

    def receive(self) -> Result:
        return Result(self._cursor.connection._read_query_result(), [])
