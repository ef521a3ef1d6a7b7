"""What a statement does, as far as its text and the database's catalog tell."""

import re
from collections.abc import Callable
from enum import Enum, IntEnum, auto

from sqlalchemy.engine.default import DefaultExecutionContext

from .dialects import Dialect


class Effect(IntEnum):
    #: A simple query that SQLAlchemy built.
    READ = 0
    #: Changes no row, but may leave a lock or a setting behind, or is apt to fail.
    MARK = 1
    #: Runs what we cannot see into: a function of the app's, or the driver's own cursor.
    OPAQUE = 2
    WRITE = 3


class Control(Enum):
    BEGIN = auto()
    SAVEPOINT = auto()
    ROLLBACK_TO = auto()
    END = auto()
    #: A stored procedure, which writes, and which may commit or roll back as it pleases.
    PROCEDURE = auto()


_NOT_CODE = re.compile(r"'[^']*'|(\$\w*\$).*?\1|--[^\n]*|/\*.*?\*/", re.S)
_NOT_A_WORD = re.compile(r"\W")
_BRACKET = re.compile(r"\((?<!%\()")  # Not that of a parameter, such as %(id)s.
_CALLED = re.compile(r"\b(\w++)[\"`]?\s*\(")
_LOCK = re.compile(r" (?:FOR (?:UPDATE|SHARE|NO KEY|KEY)|LOCK IN )")
_INNER_WRITE = re.compile(
    r"\b(?:(?:INSERT|MERGE|REPLACE)\s+(?:INTO|OR|IGNORE)|DELETE\s+FROM|UPDATE\s[^()]*?\bSET)\b"
)
_MAY_MATCH_NOTHING = re.compile(
    r"\s*(?:UPDATE|DELETE|INSERT\b.*?\b(?:IGNORE|CONFLICT|SELECT))\b", re.I | re.S
)
_BEGIN = re.compile(r"BEGIN(?:\s+(?:DEFERRED|IMMEDIATE|EXCLUSIVE|TRANSACTION|WORK))*[\s;]*")
_ROLLBACK_TO = re.compile(r"ROLLBACK\s+(?:WORK\s+|TRANSACTION\s+)?TO\b")
_QUERIES = frozenset({"SELECT", "WITH", "VALUES", "TABLE", "EXPLAIN", "DESCRIBE", "SHOW", "PRAGMA"})
_SETTINGS = frozenset({"", "BEGIN", "SET", "RESET", "LOCK", "RELEASE"})


class Classifier:
    def __init__(self, dialect: Dialect, may_write: Callable[[str], bool]) -> None:
        self._dialect = dialect
        self._may_write = may_write

    def classify(self, statement: str, context: DefaultExecutionContext) -> Effect | Control:
        if context.is_crud:
            return Effect.WRITE
        if (
            not context.is_text
            and statement.startswith("SELECT")
            and not _BRACKET.search(statement)
        ):
            return Effect.MARK if _LOCK.search(statement) else Effect.READ
        code = _NOT_CODE.sub(" ", statement).upper()
        parts = code.strip("; \n").split(";") if self._dialect.runs_scripts else [code]
        found = [self._classify_one(part.strip()) for part in parts]
        if len(found) == 1:
            return found[0]
        if Control.END in found:
            return Control.END
        return max(effect if isinstance(effect, Effect) else Effect.MARK for effect in found)

    def _classify_one(self, code: str) -> Effect | Control:
        verb = _NOT_A_WORD.split(code.lstrip("( \n"), maxsplit=1)[0]
        if _BEGIN.fullmatch(code):
            return Control.BEGIN
        if verb == "SAVEPOINT":
            return Control.SAVEPOINT
        if _ROLLBACK_TO.match(code):
            return Control.ROLLBACK_TO
        if self._dialect.commits.match(code):
            return Control.END
        if verb in self._dialect.procedure_verbs:
            return Control.PROCEDURE
        if (verb not in _QUERIES and verb not in _SETTINGS) or _INNER_WRITE.search(code):
            return Effect.WRITE
        return Effect.OPAQUE if any(map(self._may_write, _CALLED.findall(code))) else Effect.MARK


def changed_no_row(statement: str, context: DefaultExecutionContext) -> bool:
    cursor = context.cursor
    # SQLite counts the rows of a RETURNING only as they are fetched. And a plain INSERT that
    # counts none has been sent elsewhere by a trigger.
    return (
        cursor.rowcount == 0
        and cursor.description is None
        and bool(_MAY_MATCH_NOTHING.match(statement))
    )
