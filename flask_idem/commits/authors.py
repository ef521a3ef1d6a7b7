"""Decides whether a statement is the view's, or one that the app makes for itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from operator import call
from weakref import ref

from sqlalchemy.orm import Session

from .changes import Changes, has_unflushed_changes, unflushed_changes
from .threads import current_thread

#: The ``Authors`` of each attempt for which this code is inside ``attempt.outside_transaction()``.
_leaving_out: ContextVar[tuple["Authors", ...]] = ContextVar("flask_idem.outside", default=())


class Author(Enum):
    """Says whose code a statement comes from."""

    #: Hooks, error handlers and ``attempt.outside_transaction()``. Their writes do not count.
    APP = auto()
    #: Decorators that ``protect()`` has left above the gate. They may not write.
    DECORATOR = auto()
    VIEW = auto()
    #: Another thread that carries the request's context. Its writes count as the view's.
    THREAD = auto()


class Authors:
    """Tracks who is running, to find the author of each statement and flush.

    A statement belongs to whoever is running, and a flush to whoever made its changes. The two
    differ when the view flushes what authentication changed, or a later hook flushes what the view
    changed. So each time that another author takes over, we note the pending changes.
    """

    running = Author.APP
    #: The author of the flush that is about to start, and of the one under way.
    _next_flush: Author | None = None
    flushing: Author | None = None

    def __init__(self) -> None:
        #: The request's own thread, and the one on which its async view runs.
        self.threads = [current_thread()]
        #: Sessions are held weakly, so that one that the app drops gives its connection back.
        self._sessions: set[ref[Session]] = set()
        #: The pending changes that were the app's when it last handed over.
        self._apps_changes: dict[ref[Session], Changes] = {}
        #: The sessions that hold pending changes of a view that has stopped running.
        self.left_by_view: set[ref[Session]] = set()
        #: The sessions that first had unflushed changes in ``attempt.outside_transaction()``.
        self.left_out: set[ref[Session]] = set()

    @property
    def sessions(self) -> list[Session]:
        """The attempt's sessions that have a transaction."""
        return [*filter(None, map(call, [*self._sessions]))] if self._sessions else []

    def add_session(self, session: Session) -> None:
        self._sessions.add(ref(session, self._sessions.discard))

    def of_statement(self, *, is_on_main_connection: bool = False) -> Author:
        """Return the author of a statement that starts now."""
        thread = current_thread()
        author = (self.flushing or self.running) if thread in self.threads else Author.THREAD
        # The session's main connection is the transaction, so it cannot be outside it.
        if self in _leaving_out.get() and (author is Author.DECORATOR or not is_on_main_connection):
            return Author.APP
        return author

    def is_on_own_thread(self) -> bool:
        return current_thread() in self.threads

    def move_to_this_thread(self) -> None:
        self.threads[0] = current_thread()

    @contextmanager
    def including_this_thread(self) -> Iterator[None]:
        """Count this thread as the request's own for the length of the block."""
        self.threads.append(thread := current_thread())
        try:
            yield
        finally:
            self.threads.remove(thread)

    @contextmanager
    def leaving_out(self) -> Iterator[None]:
        """Count the block's statements as the app's, also on threads that copy its context."""
        earlier = _leaving_out.get()
        _leaving_out.set((*earlier, self))
        changed = self._changed_sessions()
        try:
            yield
        finally:
            _leaving_out.set(earlier)
            self.left_out |= self._changed_sessions() - changed

    def _changed_sessions(self) -> set[ref[Session]]:
        sessions = self.sessions if self.is_on_own_thread() else ()
        return {ref(session) for session in sessions if has_unflushed_changes(session)}

    def set_running(self, author: Author) -> None:
        """Let ``author`` run from now on, and note whose the pending changes are."""
        earlier, self.running = self.running, author
        for session in self.sessions if self._sessions else ():
            if ref(session) in self.left_by_view or not has_unflushed_changes(session):
                continue
            if earlier is Author.APP:
                self._apps_changes[ref(session)] = unflushed_changes(session)
            elif earlier is Author.VIEW and not self._has_only_the_apps_changes(session):
                self.left_by_view.add(ref(session, self.left_by_view.discard))

    def forget_session(self, session: Session) -> None:
        self.forget_changes(session)
        self._sessions.discard(ref(session))

    def flush_announced(self, session: Session) -> None:
        """Decide whose the coming flush is, before the app's own listeners add changes to it."""
        if ref(session) in self.left_by_view:
            self._next_flush = Author.VIEW
        elif self._apps_changes and self._has_only_the_apps_changes(session):
            self._next_flush = Author.APP
        else:
            self._next_flush = self.running

    def subtransaction_began(self) -> None:
        """Start the announced flush, if any. A bulk save also begins a subtransaction."""
        self.flushing, self._next_flush = self._next_flush, None

    def forget_changes(self, session: Session) -> None:
        """Forget whose the pending changes were, now that they are flushed or dropped."""
        self.flushing = self._next_flush = None
        self._apps_changes.pop(held := ref(session), None)
        self.left_by_view.discard(held)
        self.left_out.discard(held)

    def has_unflushed_changes(self, author: Author) -> bool:
        if author is Author.VIEW and self.left_by_view:
            return True
        return self.running is author and any(map(self.has_new_changes, self.sessions))

    def has_new_changes(self, session: Session) -> bool:
        """Tell whether the session has unflushed changes beyond those that the app handed over."""
        return has_unflushed_changes(session) and not self._has_only_the_apps_changes(session)

    def _has_only_the_apps_changes(self, session: Session) -> bool:
        earlier = self._apps_changes.get(ref(session))
        return earlier is not None and earlier == unflushed_changes(session)
