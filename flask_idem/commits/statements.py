"""Classifies a statement by its text."""

import re
from collections.abc import Callable
from enum import IntEnum, auto
from functools import cached_property, lru_cache, wraps
from typing import Any, TypeVar, cast

from ..database.dialects import Dialect

Reader = TypeVar("Reader", bound=Callable[..., object])

#: A longer statement is unlikely to come again, and remembering it would take much memory.
_LONGEST_REMEMBERED = 4096


class Kind(IntEnum):
    """Says what a statement does to the data or to the transaction."""

    #: A query or a setting. Only the database knows whether it wrote.
    QUERY = auto()
    WRITE = auto()
    #: A write that runs code which may end the transaction, such as a MySQL procedure.
    ROUTINE = auto()
    #: A write that commits by itself, as far as we know.
    SELF_COMMITTING = auto()
    #: No statement, but a use of the driver's own connection. Anything may follow from it.
    DRIVER = auto()
    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    SAVEPOINT = auto()
    ROLLBACK_TO = auto()
    RELEASE = auto()


WRITES = frozenset({Kind.WRITE, Kind.ROUTINE, Kind.SELF_COMMITTING})
ENDINGS = frozenset({Kind.SELF_COMMITTING, Kind.COMMIT, Kind.ROLLBACK})


class Statement:
    """A statement's text, with its kind and its first word."""

    def __init__(self, kind: Kind, verb: str, sql: str) -> None:
        self.kind, self.verb, self.sql = kind, verb, sql

    @cached_property
    def is_simple_select(self) -> bool:
        """Whether it is a SELECT with no call, lock or subquery, such as a refresh."""
        sql = self.sql
        has_no_brackets = self.verb == "SELECT" and sql.count("(") == sql.count("%(")
        return has_no_brackets and " FOR " not in sql and " LOCK " not in sql

    @cached_property
    def only_reads_rows(self) -> bool:
        """Whether it is one SELECT that calls no function, although it may lock its rows."""
        sql = self.sql
        return self.verb == "SELECT" and not (may_write(sql) or calls_a_function(sql))

    @cached_property
    def table(self) -> str:
        """The table that it writes to, or else its verb. This never contains its values."""
        target = _TARGET.search(self.sql, 0, 1000) if self.verb in _DML else None
        return _QUOTES.sub("", target[1]) if target else f"({self.verb})"

    @property
    def savepoint(self) -> str:
        return _code(self.sql).split()[-1].strip(';"`')


USE_OF_THE_DRIVER = Statement(Kind.DRIVER, "the driver's connection", "")

# MySQL runs what is inside /*! */, so that is no comment.
_VERB = re.compile(r"(?:[\s(;]|(?:--|#)[^\n]*|/\*(?!M?!).*?\*/)*+(\w*)", re.S)
_NOT_CODE = re.compile(
    r"""(?P<name>"[^"]*"|`[^`]*`)|'[^']*'|(?P<tag>\$\w*\$).*?(?P=tag)"""
    r"|(?:--|#\s)[^\n]*|/\*(?!M?!).*?\*/",
    re.S,
)
_TARGET = re.compile(r"\b(?:INTO|FROM|COPY|UPDATE(?:\s+OR\s+\w+)?)\s+([\w.\"`]+)", re.I)
_QUOTES = re.compile(r"[\"`]")
_INNER_WRITE = re.compile(
    r"\b(?:(?:INSERT|DELETE|MERGE)\s|REPLACE\s+INTO\b|UPDATE\b[^()]*?\bSET\b)"
)
#: These functions send a message and write no row, so the database may not know of a write.
_MESSAGE = re.compile("pg_notify|pg_logical_emit_message", re.I)
_ROUTINE = re.compile(
    r"CALL|EXECUTE|BEGIN\s+NOT|SET\s+STATEMENT|LOAD\s+DATA|(?:CREATE|DROP)\s+TEMPORARY"
)
_SETTING_THAT_COMMITS = re.compile(r"\bAUTOCOMMIT\b|^SET\s+(?:PASSWORD|DEFAULT\s+ROLE)")

_DML = frozenset({"INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE", "COPY"})
_QUERIES = frozenset(
    {"SELECT", "WITH", "VALUES", "TABLE", "SHOW", "EXPLAIN", "DESCRIBE", "PRAGMA", "USE"}
)
_SETTINGS = frozenset({"SET", "RESET", "LOCK", "UNLOCK"})
_CONTROL = {
    "BEGIN": Kind.BEGIN,
    "START": Kind.BEGIN,
    "COMMIT": Kind.COMMIT,
    "END": Kind.COMMIT,
    "ABORT": Kind.ROLLBACK,
    "SAVEPOINT": Kind.SAVEPOINT,
    "RELEASE": Kind.RELEASE,
}
_READ = re.compile(
    r"[\s(]*+(?:$|(?:SELECT|VALUES|SHOW|DESCRIBE|EXPLAIN|PRAGMA|SET(?!\s+STATEMENT)|USE|WITH"
    r"|LOCK|START|COMMIT|END|ROLLBACK|ABORT|SAVEPOINT|RELEASE|XA|PREPARE\s+TRANSACTION)\b"
    # Other words after BEGIN open a block of code.
    r"|BEGIN\s*+(?:$|WORK|TRAN|DEFERR|IMMEDIATE|EXCLUSIVE|ISOLATION|READ))"
)
_BEFORE_BRACKET = re.compile(r"(?<![\w$.])([\w$.]++[\"`]?)\s*+\(")
_NO_CALLS = frozenset(
    """
    ALL AND ANY AS BETWEEN BY CASE DISTINCT ELSE EXCEPT EXISTS FILTER FROM HAVING IN INTERSECT JOIN
    LATERAL LIKE LIMIT NOT ON OR OVER SELECT THEN UNION USING VALUES WHEN WHERE
    ABS AVG CAST COALESCE CONCAT COUNT DATE DATE_TRUNC EXTRACT GREATEST LEAST LENGTH LOWER MAX MIN
    FOUND_ROWS NOW NULLIF NUMERIC ROUND ROW_COUNT ROW_NUMBER SUM UPPER VARCHAR
    """.split()  # noqa: SIM905
)
_INTO = re.compile(r"\bINTO\b")
_MORE_THAN_A_SELECT = re.compile(f";|into|{_MESSAGE.pattern}", re.I)


def _remembered(read: Reader) -> Reader:
    """Keep the results for recent statements, since an app sends the same few again and again."""
    recall = lru_cache(512)(read)

    @wraps(read)
    def read_or_recall(sql: str, *rest: Any) -> object:
        return recall(sql, *rest) if len(sql) <= _LONGEST_REMEMBERED else read(sql, *rest)

    return cast(Reader, read_or_recall)


def text_of(statement: Any, cursor: Any) -> str:
    """Return the text of anything that a driver takes for a statement, such as bytes."""
    if isinstance(statement, str):
        return str.__str__(statement)  # An enum's own would give its name.
    if isinstance(statement, bytes | bytearray):
        return statement.decode(errors="replace")
    return str(statement.as_string(cursor) if hasattr(statement, "as_string") else statement)


@_remembered
def may_write(sql: str) -> bool:
    """Tell from the text alone whether it may write. All but the known reads may."""
    if _verb(sql) == "SELECT" and not _MORE_THAN_A_SELECT.search(sql):
        return False
    code = _code(sql)
    is_read = all(map(_READ.match, code.split(";")))
    return not is_read or any(each.search(code) for each in (_INNER_WRITE, _INTO, _MESSAGE))


@_remembered
def calls_a_function(sql: str) -> bool:
    """Tell whether the text calls anything but the commonest built-in functions."""
    return not _NO_CALLS.issuperset(_BEFORE_BRACKET.findall(_code(sql)))


def reads_the_last_result(sql: str) -> bool:
    """Tell whether a statement of ours just before this one would change its answer, on MySQL."""
    return bool(re.search(r"\b(?:ROW_COUNT|FOUND_ROWS)\b", sql, re.I))


@_remembered
def read_statement(sql: str, dialect: Dialect) -> Statement:
    """Classify a statement by the rules of ``dialect``."""
    verb = _verb(sql)
    kind = Kind.WRITE if verb in _DML else _kind(sql, verb, dialect)
    if (
        ";" in sql
        and dialect.runs_scripts
        and len(parts := _code(sql).rstrip("; \n").split(";")) > 1
    ):
        kinds = {_kind(part, _verb(part), dialect) for part in parts}
        if dialect.commits_implicitly and kind not in ENDINGS:
            kind = Kind.ROUTINE  # MySQL's blocks and escapes hide where a statement ends.
        elif kinds & ENDINGS:
            kind = Kind.SELF_COMMITTING
        elif kinds & WRITES:
            kind = Kind.WRITE
    return Statement(kind, verb, sql)


def _kind(sql: str, verb: str, dialect: Dialect) -> Kind:
    if verb in _DML or (verb in _QUERIES and _MESSAGE.search(sql)):
        return Kind.WRITE
    if verb == "SELECT":
        return Kind.QUERY
    code = _code(sql).strip()
    # MySQL's DO only evaluates an expression, where PostgreSQL's runs any code.
    if verb in _QUERIES or (verb == "DO" and dialect.commits_implicitly):
        return Kind.WRITE if _INNER_WRITE.search(code) else Kind.QUERY
    if verb == "ROLLBACK":
        return Kind.ROLLBACK_TO if "TO" in code.split() else Kind.ROLLBACK
    if not dialect.commits_implicitly:
        if verb == "PREPARE" and "TRANSACTION" in code.split():
            return Kind.COMMIT
        return _CONTROL.get(verb, Kind.QUERY if verb in _SETTINGS else Kind.WRITE)
    # Here only a short list of statements is known not to commit.
    if _ROUTINE.match(code):
        return Kind.ROUTINE
    if verb == "SET" and not _SETTING_THAT_COMMITS.search(code):
        return Kind.QUERY
    kind = _CONTROL.get(verb, Kind.COMMIT if verb in _SETTINGS else Kind.SELF_COMMITTING)
    return Kind.COMMIT if kind is Kind.BEGIN else kind


def _verb(sql: str) -> str:
    found = _VERB.match(sql)
    return found[1].upper() if found else ""


def _code(sql: str) -> str:
    """Return the statement in upper case, without its strings and comments."""
    if "\\'" in sql:
        return sql.upper()  # Where such a string ends depends on the server's settings.
    return _NOT_CODE.sub(lambda found: found["name"] or " ", sql).upper()
