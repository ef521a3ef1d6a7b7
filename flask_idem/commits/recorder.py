"""Declares what the watch needs of the key's record. ``lifecycle/journal.py`` provides it."""

from threading import RLock
from typing import Protocol

from sqlalchemy.pool import PoolProxiedConnection

from ..storage.records import Record, Written


class Recorder(Protocol):
    """Writes the key's record before or with the view's commits, and is told how they end."""

    #: Held while a record is written and committed, since another thread may go ahead meanwhile.
    lock: RLock
    #: The response to store, once the view has answered.
    outcome: Record | None

    @property
    def has_written(self) -> bool:
        """Whether a write has really committed, and with it a record that keeps the key."""

    @property
    def version(self) -> int:
        """A number that grows with each record that commits."""

    def record_ahead(self, written: Written, *, may_rewrite: bool, is_for_thread: bool) -> None:
        """Open a case, and count ``written`` as committed."""

    def open_case(self, written: Written) -> None:
        """Commit a case by itself. It is withdrawn at the end unless a write has been counted."""

    def record_to_carry(self, written: Written, *, is_last: bool) -> Record | None:
        """Return what has to commit with ``written``. ``is_last`` says that no write is to come."""

    def can_send_with_commit(self, pooled: PoolProxiedConnection, commit: object) -> bool:
        """Tell whether ``join`` could send the record and the COMMIT in one round trip."""

    def join(self, pooled: PoolProxiedConnection, record: Record, *, and_commit: bool) -> None:
        """Put ``record`` in the connection's transaction."""

    def committed(self, written: Written, carried: Record | None = None) -> None:
        """Count ``written`` as committed, together with the record that it ``carried``."""

    def may_have_committed(self, carried: Record | None) -> None:
        """Note that a commit has failed in a way that does not prove a rollback."""
