"""Whose writes are whose: the view's, or the app's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from sqlalchemy.orm import Session

from .sessions import Changes, has_unflushed_changes, unflushed_changes


class Writer(Enum):
    #: Hooks and error handlers, which write for themselves.
    APP = auto()
    #: Decorators that ``protect()`` has left above the gate. They may not write.
    DECORATOR = auto()
    VIEW = auto()


class Authors:
    """A statement belongs to whoever is running. A flush belongs to whoever made its changes.

    That may be someone else: authentication's are flushed by the view, and the view's by a later
    hook. So each time that another writer takes over, we note what the sessions have yet to flush.
    """

    running = Writer.APP
    #: Whose changes the flush in hand is sending, if they are not the running writer's.
    flushing: Writer | None = None
    #: Whether writes on other connections than the session's main one are left out for now.
    is_deliberate = False
    is_in_flush = False

    def __init__(self) -> None:
        self.open_sessions: set[Session] = set()
        #: The sessions that hold unflushed changes of a view that has stopped running.
        self.owing: set[Session] = set()
        #: The unflushed changes that are the app's.
        self._inherited: dict[Session, Changes] = {}

    @property
    def is_in_view(self) -> bool:
        return self.running is Writer.VIEW and not self.is_deliberate

    def hand_over(self, writer: Writer) -> None:
        earlier, self.running = self.running, writer
        for session in self.open_sessions - self.owing:
            if not has_unflushed_changes(session):
                continue
            if earlier is Writer.APP:
                self._inherited[session] = unflushed_changes(session)
            elif earlier is Writer.VIEW and not self._is_inherited(session):
                self.owing.add(session)

    @contextmanager
    def deliberately(self) -> Iterator[None]:
        earlier, self.is_deliberate = self.is_deliberate, True
        try:
            yield
        finally:
            self.is_deliberate = earlier

    def flush_began(self, session: Session) -> None:
        self.is_in_flush = True
        if session in self.owing:
            self.flushing = Writer.VIEW
        elif self._is_inherited(session):
            self.flushing = Writer.APP

    def forget_changes(self, session: Session) -> None:
        """They have been flushed, or dropped."""
        self.flushing, self.is_in_flush = None, False
        self._inherited.pop(session, None)
        self.owing.discard(session)

    def has_unflushed_changes(self, writer: Writer) -> bool:
        if writer is Writer.VIEW and self.owing:
            return True
        return self.running is writer and any(
            has_unflushed_changes(session) and not self._is_inherited(session)
            for session in self.open_sessions
        )

    def _is_inherited(self, session: Session) -> bool:
        return session in self._inherited and self._inherited[session] == unflushed_changes(session)
