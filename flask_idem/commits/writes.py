"""Tracks one attempt's writes across all of its connections."""

from collections.abc import Callable
from enum import IntEnum

from ..database.failures import ConnectionLost, Failure
from ..errors import UsageError
from ..storage.records import Written
from .authors import Author, Authors
from .connection import TrackedConnection, Transaction, merged
from .fatal import FatalError
from .hold import Hold
from .journal import Journal

_DECORATOR_WROTE = (
    "A decorator of this view writes to {}{}. Under protect() decorators run on replays too, so"
    " each retry would repeat that write. Put @idempotent on the view by hand, above that"
    " decorator, or pass repeat_decorators=True if the write is bookkeeping that may repeat."
)


class Loss(IntEnum):
    """Says what has become of writes that the view left for a later hook to commit."""

    NONE = 0
    ROLLED_BACK = 1
    FAILED = 2


class Writes:
    """Knows what the view has committed and has yet to commit, and sends writes ahead."""

    loss = Loss.NONE
    hold: Hold | None = None
    #: ``None`` until the key is reserved. Until then nothing is the view's.
    journal: Journal | None = None
    #: The calling request's writes, if this request is inside another.
    outer: "Writes | None" = None
    #: Whether each transaction starts with writes that are not the view's.
    has_earlier_writes = False
    #: Until the view's answer, the writes of threads that carry the request count as its own.
    counts_threads = True
    _is_keyed: Callable[[], bool] | None = None
    _running_decorators: Callable[[], list[str]] = list

    def __init__(self) -> None:
        self.authors = Authors()
        self.fatal = FatalError()
        #: The connections that we follow, by the id of the driver's connection.
        self.connections: dict[int, TrackedConnection] = {}
        #: By its listener, a way to find what each other connection may have yet to commit.
        self.open_doubts: dict[object, Callable[[], Written]] = {}

    def close(self) -> None:
        self.connections.clear()
        self.open_doubts.clear()
        self.journal = self._is_keyed = None  # They would keep the request's body alive.

    # Questions. These send nothing and change nothing, so count the statements first.

    def are_uncommitted(self, besides: TrackedConnection | None = None) -> bool:
        """Tell whether the view has writes that may yet commit. Doubt counts as a yes."""
        for connection in list(self.connections.values()):
            if connection is not besides and connection.has_writes:
                return True
        return self.authors.has_unflushed_changes(Author.VIEW)

    @property
    def are_held(self) -> bool:
        """Whether a commit of the view's writes is being held."""
        return self.hold is not None and self.hold.is_holding

    @property
    def are_committed(self) -> bool:
        """Whether the view has committed a write, be that commit real or held."""
        return (self.journal is not None and self.journal.has_written) or self.are_held

    # Going ahead

    def record_ahead(self, author: Author, written: Written, *, may_rewrite: bool = True) -> None:
        """Commit a case before a write that the record cannot join, and count that write as made.

        Without ``may_rewrite``, a case that is already on record does not get to list the write.
        """
        journal, is_for_thread = self.journal, author is Author.THREAD
        if journal is None or not (is_for_thread or author is Author.VIEW):
            return
        with journal.lock:
            if self.counts_threads or not is_for_thread:
                self.count_for_outer(written)
                journal.record_ahead(written, may_rewrite=may_rewrite, is_for_thread=is_for_thread)

    def stop_counting_threads(self) -> None:
        """Ignore what threads start from now on, and count what they may be about to commit."""
        if (journal := self.journal) and self.counts_threads:
            with journal.lock:  # A thread that is going ahead gets to finish that.
                self.counts_threads = False
                self.count_open_doubts()
                self.open_doubts.clear()

    def count_open_doubts(self) -> None:
        """Count what connections that we do not follow may have written, as if it had committed."""
        for find_written in list(self.open_doubts.values()):
            if self.journal and (written := find_written()):
                self.journal.committed(written)

    def count_for_outer(self, written: Written | None = None) -> None:
        """Count what this request is about to leave as a write of the request that made it."""
        if outer := self.outer:
            outer.record_ahead(outer.authors.of_statement(), written or {"(inner request)": []})

    # Recording what happens

    def find_uncommitted(self) -> bool:
        """Settle any doubt with the database, and return whether writes are uncommitted."""
        self.ask_the_database()
        return self.are_uncommitted()

    def count_finished_statements(self, *only: TrackedConnection) -> None:
        """Record what has been run. Only a statement that has autocommitted takes a round trip."""
        for connection in only or list(self.connections.values()):
            if connection.transaction.is_autocommit:
                self.ask_the_database(connection)
            else:
                self.count_last_statement(connection)

    def ask_the_database(self, *only: TrackedConnection) -> None:
        """Record what has been run, and settle each doubt, which may take a round trip."""
        for connection in only or list(self.connections.values()):
            connection.count_last_write()
            try:
                connection.settle_doubt()
            except Exception as error:
                if self.hold and connection.dialect.failure(error) is Failure.OUTAGE:
                    # Or the view would be blamed for a write that it may never have made.
                    self.fatal.keep(ConnectionLost())
            self.count_last_statement(connection)

    def count_last_statement(self, connection: TrackedConnection) -> None:
        """Record what the last statement did, which may have been to commit. This sends nothing."""
        transaction, hold = connection.transaction, self.hold
        connection.count_last_write()
        has_ended = transaction.has_written and connection.has_ended_unseen
        held = hold.check_transaction(connection, has_ended) if hold else None
        if has_ended or held is not None:
            self.count_unseen_commit(connection, merged(held, transaction.written))

    def count_unseen_commit(self, connection: TrackedConnection, written: Written) -> None:
        """Count ``written`` as committed, although we saw no commit."""
        assert self.journal is not None
        self.journal.committed(written := connection.named(written))
        self.restart(connection)
        self.count_for_outer(written)

    def restart(self, connection: TrackedConnection) -> None:
        """Start to track the connection's next transaction."""
        commit_count = self.journal.commit_count if self.journal else 0
        connection.transaction = Transaction(commit_count, self.has_earlier_writes)
        if self.authors.running is Author.VIEW and not self.are_committed:
            connection.expect_unseen_writes()

    def note_loss(self, loss: Loss) -> None:
        """Note that the view's writes were lost, unless the view is running and can see that."""
        if self.authors.running is not Author.VIEW:
            self.loss = max(self.loss, loss)

    def statement_failed(self) -> None:
        if self.authors.flushing is Author.VIEW and self.authors.is_on_own_thread():
            self.note_loss(Loss.FAILED)

    # Who is running

    def set_author(self, author: Author) -> None:
        """Let ``author`` run from now on."""
        if self.authors.running is author:
            return
        self.authors.set_running(author)
        if author is Author.VIEW and self.connections and not self.are_committed:
            for connection in list(self.connections.values()):
                connection.expect_unseen_writes()

    def enter_decorators(
        self, is_keyed: Callable[[], bool], running: Callable[[], list[str]]
    ) -> None:
        """Refuse writes from now on, unless ``is_keyed`` says that the request has no key."""
        self._is_keyed, self._running_decorators = is_keyed, running
        self.set_author(Author.DECORATOR)

    def refuse_if_decorator(self, author: Author, table: str, *, is_sent: bool = True) -> None:
        """Refuse a decorator's write. If it is not yet sent, any running one may have made it."""
        if author is Author.DECORATOR and self._is_keyed and self._is_keyed():
            names = self._running_decorators()
            where = f", from inside {' or '.join(names[:1] if is_sent else names)}" if names else ""
            self.fatal.throw(UsageError(_DECORATOR_WROTE.format(table, where)))
