"""What is known of the view's writes in one open transaction."""

from typing import Any

from ..storage.dialects import Detector
from ..storage.records import Written
from .statements import Kind, Statement, is_context
from .written import inserted_keys, merged


def assume_a_write() -> bool:
    return True


class Evidence:
    """A write is *shown* by its statement and row count.

    Whatever else the view runs may have written too. For that there is a *detector*, by which we
    ask the database if the transaction comes to a commit with no write shown.
    """

    #: ``None`` until a write is shown or detected.
    written: Written | None = None
    detector: Detector | None = None
    #: The view's last statement, if it is a write, and what will know its row count.
    last_write: tuple[Statement, Any] | None = None
    #: Whether there is no transaction after all, and each statement commits as it ends.
    commits_at_once = False
    #: Whether the last statement runs code that may have ended the transaction.
    is_in_routine = False
    has_erred = False
    #: Behind a crowded pooler, the key's reservation may be waiting in this transaction.
    has_reservation = False
    #: On SQLite, a savepoint with no BEGIN before it, whose release is a commit.
    outermost_savepoint: str | None = None

    def __init__(self, version: int, has_earlier_writes: bool) -> None:
        #: The record's version at the start. A newer record may be hidden from this transaction.
        self.version = version
        #: Whether the database would also tell of writes that are not the view's, or are known.
        self.has_earlier_writes = has_earlier_writes
        self._savepoints: dict[str, Written | None] = {}

    def is_repeating(self, source: Any) -> bool:
        """SQLAlchemy sends a long insert in batches, and has its count only after the last."""
        return self.last_write is not None and self.last_write[1] is source and is_context(source)

    def count_last_write(self) -> None:
        """No event tells that a statement has ended, so we look when the next thing happens."""
        if self.last_write is not None:
            (statement, source), self.last_write = self.last_write, None
            if source.rowcount != 0:
                keys = inserted_keys(source) if is_context(source) else []
                self.written = merged(self.written, {statement.table: keys})

    def follow_savepoint(self, statement: Statement) -> None:
        if statement.kind is Kind.SAVEPOINT:
            self._savepoints[statement.savepoint] = self.written
        elif statement.kind is Kind.RELEASE:
            self._savepoints.pop(statement.savepoint, None)
        elif statement.kind is Kind.ROLLBACK_TO and self.written is not None:
            self.written = self._savepoints.get(statement.savepoint, self.written)
            self.detector = self.detector or assume_a_write

    @property
    def is_in_doubt(self) -> bool:
        return self.detector is not None and self.written is None

    def settle(self, has_written: bool) -> None:
        self.detector, self.written = None, {} if has_written else None
