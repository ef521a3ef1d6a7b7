"""Holds what is known of the view's writes in one open transaction."""

import weakref

from sqlalchemy.engine.default import DefaultExecutionContext

from ..database.dialects import Detector, assume_a_write
from ..storage.records import Written
from .statements import Kind, Statement


class Transaction:
    """Holds what the view has written in one transaction, or may have.

    A write is *known* from its statement and row count. Anything else that the view runs may have
    written too, such as a SELECT that calls a function. The transaction is then *in doubt*, and has
    a detector by which the database can be asked.
    """

    #: ``None`` until a write is known. It is empty for a write whose table is not known.
    written: Written | None = None
    detector: Detector | None = None
    #: Whether each statement of the view's has been a SELECT that calls no function.
    has_only_read_rows = True
    #: The view's last statement, if it is a write whose row count we have yet to read.
    last_write: tuple[Statement, weakref.ref[DefaultExecutionContext]] | None = None
    #: Whether there is no transaction after all, and each statement commits as it ends.
    is_autocommit = False
    #: Whether SQLAlchemy or a raw cursor has sent anything, for whichever author.
    has_statements = False
    has_erred = False
    #: On SQLite, a savepoint with no BEGIN before it. Its release is a commit.
    outermost_savepoint: str | None = None

    def __init__(self, record_version: int, has_other_writes: bool) -> None:
        #: The version of the key's record at the start. A newer one may be hidden from it.
        self.record_version = record_version
        #: Whether it holds writes that are not the view's, or that are already accounted for.
        self.has_other_writes = has_other_writes
        self._written_at_savepoint: dict[str, Written | None] = {}

    def follow_savepoint(self, statement: Statement) -> None:
        if statement.kind is Kind.SAVEPOINT:
            self._written_at_savepoint[statement.savepoint] = self.written
        elif statement.kind is Kind.RELEASE:
            self._written_at_savepoint.pop(statement.savepoint, None)
        elif statement.kind is Kind.ROLLBACK_TO and self.written is not None:
            self.written = self._written_at_savepoint.get(statement.savepoint, self.written)
            self.detector = self.detector or assume_a_write
