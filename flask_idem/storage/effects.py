"""What a statement does, as far as its text tells."""

import re
from enum import Enum, IntEnum, auto

from sqlalchemy.engine.default import DefaultExecutionContext

from .dialects import Dialect


class Effect(IntEnum):
    #: A query that SQLAlchemy built, with no function call and no lock.
    READ = 0
    #: Changes no row, but may leave a lock or a setting behind, or is apt to fail.
    MARK = 1
    #: Calls a function that we do not know, and which may write.
    CALL = 2
    WRITE = 3


class Control(Enum):
    BEGIN = auto()
    SAVEPOINT = auto()
    ROLLBACK_TO = auto()
    END = auto()


_LEAD = re.compile(r"(?:[\s(]|--[^\n]*|/\*.*?\*/)*+(\w*)", re.S)
_LOCK = re.compile(r" (?:FOR (?:UPDATE|SHARE|NO KEY|KEY)|LOCK IN )")
_BEFORE_BRACKET = re.compile(r"\b(\w++)\s*\(")
_KEYWORDS = frozenset({"AND", "AS", "EXISTS", "FROM", "IN", "JOIN", "NOT", "ON", "OR", "WHERE"})
_PURE_FUNCTIONS = frozenset(
    {"ANY", "CAST", "COALESCE", "COUNT", "LOWER", "MAX", "MIN", "NOW", "SET_CONFIG", "SUM"}
)
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"|--[^\n]*")
_INNER_WRITE = re.compile(
    r"\b(?:(?:INSERT|MERGE|REPLACE)\s+INTO|INSERT\s+OR|DELETE\s+FROM|UPDATE\s[^()]*?\bSET)\b", re.I
)
_ROLLBACK_TO = re.compile(r"ROLLBACK\s+(?:WORK\s+|TRANSACTION\s+)?TO\b", re.I)
_HARMLESS = frozenset(
    {"SET", "RESET", "SHOW", "PRAGMA", "EXPLAIN", "DESCRIBE", "LOCK", "RELEASE", "VALUES", "TABLE"}
)


def classify(
    statement: str, context: DefaultExecutionContext, dialect: Dialect
) -> Effect | Control:
    if context.is_crud:
        return Effect.WRITE
    if not context.is_text and statement.startswith("SELECT"):
        return _query_effect(statement)
    lead = _LEAD.match(statement)
    assert lead is not None
    verb, start = lead[1].upper(), lead.start(1)
    if verb == "BEGIN":
        return Control.BEGIN
    if verb == "SAVEPOINT":
        return Control.SAVEPOINT
    if _ROLLBACK_TO.match(statement, start):
        return Control.ROLLBACK_TO
    if dialect.commits.match(statement, start):
        return Control.END
    if verb in {"SELECT", "WITH"}:
        return max(_query_effect(statement), Effect.MARK)
    return Effect.MARK if verb in _HARMLESS else Effect.WRITE


def _query_effect(statement: str) -> Effect:
    if "(" not in statement:
        return Effect.MARK if _LOCK.search(statement) else Effect.READ
    code = _QUOTED.sub("x", statement)
    if _INNER_WRITE.search(code):
        return Effect.WRITE
    names = set(_BEFORE_BRACKET.findall(code.upper())) - _KEYWORDS
    if not names <= _PURE_FUNCTIONS:
        return Effect.CALL
    return Effect.MARK if names or _LOCK.search(code) else Effect.READ
