"""What a statement does, as far as its text tells."""

import re
from enum import Enum, IntEnum, auto

from sqlalchemy.engine.default import DefaultExecutionContext

from .dialects import Dialect


class Effect(IntEnum):
    #: A query that SQLAlchemy built, with no function call and no lock.
    READ = 0
    #: Looks harmless, but it may lock, change a setting, or write from inside a function.
    OPAQUE = 1
    WRITE = 2


class Control(Enum):
    BEGIN = auto()
    SAVEPOINT = auto()
    ROLLBACK_TO = auto()
    END = auto()


_LEAD = re.compile(r"(?:[\s(]|--[^\n]*|/\*.*?\*/)*+(\w*)", re.S)
_CALL_OR_LOCK = re.compile(r"(?<=\w)\(| FOR (?:UPDATE|SHARE|NO KEY|KEY)| LOCK IN ")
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
        return Effect.OPAQUE if _CALL_OR_LOCK.search(statement) else Effect.READ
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
        return Effect.WRITE if _INNER_WRITE.search(_QUOTED.sub("x", statement)) else Effect.OPAQUE
    return Effect.OPAQUE if verb in _HARMLESS else Effect.WRITE
