"""What a statement's first words say about it. They can show a write, and never rule one out."""

import re
from enum import Enum, auto
from typing import Any, NamedTuple

from sqlalchemy.engine.default import DefaultExecutionContext

from ..storage.dialects import Dialect


class Kind(Enum):
    #: A query or a setting. Only the database knows whether it wrote.
    QUERY = auto()
    WRITE = auto()
    #: A write that runs code which may end the transaction, such as a MySQL procedure.
    ROUTINE = auto()
    #: A write that commits by itself, as far as we know.
    SELF_COMMITTING = auto()
    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    SAVEPOINT = auto()
    ROLLBACK_TO = auto()
    RELEASE = auto()


WRITES = frozenset({Kind.WRITE, Kind.ROUTINE, Kind.SELF_COMMITTING})
ENDINGS = frozenset({Kind.SELF_COMMITTING, Kind.COMMIT, Kind.ROLLBACK})


class Statement(NamedTuple):
    kind: Kind
    verb: str
    sql: str

    @property
    def table(self) -> str:
        """What the statement writes to, or failing that its verb. Never any of its values."""
        target = _TARGET.search(self.sql, 0, 1000) if self.verb in _DML else None
        return _QUOTES.sub("", target[1]) if target else f"({self.verb})"

    @property
    def savepoint(self) -> str:
        return _code(self.sql).split()[-1].strip(';"`')


# MySQL runs what is inside /*! */, so that is no comment.
_VERB = re.compile(r"(?:[\s(;]|(?:--|#)[^\n]*|/\*(?!M?!).*?\*/)*+(\w*)", re.S)
_NOT_CODE = re.compile(r"'[^']*'|(\$\w*\$).*?\1|(?:--|#\s)[^\n]*|/\*(?!M?!).*?\*/", re.S)
_TARGET = re.compile(r"\b(?:INTO|FROM|COPY|UPDATE(?:\s+OR\s+\w+)?)\s+([\w.\"`]+)", re.I)
_QUOTES = re.compile(r"[\"`]")
_INNER_WRITE = re.compile(r"\b(?:INSERT\s|DELETE\s|MERGE\s|UPDATE\s[^()]*?\bSET\b|PG_NOTIFY\b)")
_ROUTINE = re.compile(
    r"CALL|EXECUTE|BEGIN\s+NOT|SET\s+STATEMENT|LOAD\s+DATA|(?:CREATE|DROP)\s+TEMPORARY"
)
_SETTING_THAT_COMMITS = re.compile(r"\bAUTOCOMMIT\b|^SET\s+(?:PASSWORD|DEFAULT\s+ROLE)")

_DML = frozenset({"INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE", "COPY"})
_QUERIES = frozenset(
    {"SELECT", "WITH", "VALUES", "TABLE", "SHOW", "EXPLAIN", "DESCRIBE", "PRAGMA", "DO", "USE"}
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
    "SCRIPT": Kind.SELF_COMMITTING,  # sqlite3's executescript commits, and then autocommits.
}


def read_statement(sql: str, dialect: Dialect) -> Statement:
    verb = _verb(sql)
    kind = _kind(sql, verb, dialect)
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
    if verb in _DML:
        return Kind.WRITE
    if verb == "SELECT":
        return Kind.WRITE if "pg_notify" in sql else Kind.QUERY
    code = _code(sql).strip()
    if verb in _QUERIES:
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
    return _NOT_CODE.sub(" ", sql).upper()


def is_plain_read(statement: Statement, source: Any) -> bool:
    """A query that SQLAlchemy built, with no call, lock or subquery: an ORM refresh, as a rule."""
    if statement.verb != "SELECT" or not is_context(source) or source.is_text:
        return False
    sql = statement.sql
    return sql.count("(") == sql.count("%(") and " FOR " not in sql and " LOCK " not in sql


def is_context(source: Any) -> bool:
    """Whether a statement came from SQLAlchemy, and not from a raw cursor."""
    return isinstance(source, DefaultExecutionContext)
