"""The key's record, as one attempt writes it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from threading import RLock
from typing import NamedTuple

from sqlalchemy.pool import PoolProxiedConnection

from ..commits.written import merged
from ..storage.database import Via
from ..storage.failures import Failure
from ..storage.fence import Overtaken
from ..storage.identity import binding_id, redirect_id
from ..storage.payloads import seal
from ..storage.records import (
    UNSETTLED,
    Case,
    Finding,
    Operation,
    Record,
    State,
    StoredResponse,
    Written,
)
from ..storage.store import Store
from .task_results import progress_state

#: A case lists this many commits one by one, and the rest as one.
_LISTED_COMMITS = 20


class _Version(NamedTuple):
    revision: int | None = None
    state: str | None = None


class Journal:
    """Writes the record that each commit carries, and the one that the attempt leaves.

    Each write replaces only the revision that this attempt last saw or wrote. That is the fence.
    A write that joined a transaction is *unconfirmed* until we see that transaction commit, and
    while there is one we read the revision before we rely on it.
    """

    def __init__(
        self,
        store: Store,
        operation: Operation,
        finding: Finding,
        retention_ms: int | None,
        via: Callable[[], Via],
    ) -> None:
        self.operation = operation
        self.lock = RLock()
        self.version = 0
        #: Whether a write has committed outside any step, and whether one may have.
        self.has_written = self.may_have_written = False
        self.is_bound = finding.is_bound
        self.is_overtaken = self.has_diverged = False
        #: What the next commit carries once the attempt has answered, unless it is to free the key.
        self.outcome: Record | None = None
        self.is_freeing = False
        self._store = store
        self._retention_ms = retention_ms
        self._via = via
        self._commits: list[Written] = []
        self._listed: set[str] = set()
        self._shows_key = self._has_own_binding = self._may_lose_binding = False
        self._step: tuple[dict[str, str], bool] | None = None
        self._unconfirmed: dict[int | None, str] = {}
        #: The revisions that have joined the view's transactions.
        self._joined: set[int | None] = set()
        self.steps: dict[str, str] = {}
        self._seen = _Version()
        if record := finding.record:
            self.steps = store.payloads.case(record).steps
            self._seen = _Version(record.revision, record.state)

    # With the view's commits

    def record_ahead(self, written: Written) -> None:
        with self.lock:
            self._stop_if_overtaken()
            if self._needs_listing(written):
                self._write_alone(self._case(written))

    def record_to_carry(self, written: Written, *, is_last: bool = False) -> Record | None:
        self._stop_if_overtaken()
        if self._step:
            steps, has_other_writes = self._step
            is_case = self.has_written or has_other_writes
            return self._case(written, steps) if is_case else self._progress(steps)
        if self.outcome and is_last:
            return self.outcome
        return None if self.is_freeing or self._shows_key else self._case(written)

    def _stop_if_overtaken(self) -> None:
        if self.is_overtaken:
            raise Overtaken

    @property
    def has_no_record(self) -> bool:
        return self._seen.revision is None and not self._unconfirmed

    def join(
        self, pooled: PoolProxiedConnection, record: Record, *, and_commit: bool = False
    ) -> None:
        database = self._store.database
        self._joined.add(record.revision)
        try:
            self._write(pooled, record, and_commit=and_commit)
        except database.driver_error as error:
            if database.dialect.failure(error) is Failure.CONTENTION and self._via() is None:
                self._read()  # At REPEATABLE READ, this is how the fence's refusal looks.
            raise

    def after_commit(
        self, written: Written, carried: Record | None = None, *, is_certain: bool = True
    ) -> None:
        is_step = self._step is not None and not self._step[1]
        if not is_certain:
            # If it carried an outcome or a step, that went the same way and a retry will find it.
            self.may_have_written |= not is_step and not (carried and carried is self.outcome)
            return
        if carried:
            self._confirm(carried)
        if not is_step:
            self.has_written = True
            self._commits = _with(self._commits, written)

    @contextmanager
    def finishing_step(self, name: str, result: str, *, has_other_writes: bool) -> Iterator[None]:
        """The commit in this block is the step's."""
        steps = self.steps | {name: result}
        self._step = steps, has_other_writes
        try:
            yield
        finally:
            self._step = None
        self.steps = steps
        if not self.has_written and self._seen.state in (None, State.UNKNOWN):
            self._write_alone(self._progress(steps))  # It could not join that commit.

    def _needs_listing(self, written: Written) -> bool:
        if self.is_freeing or self._shows_key:
            return False
        is_case = self._seen.state == State.UNKNOWN and not self._unconfirmed
        return not is_case or any(
            keys or name not in self._listed for name, keys in written.items()
        )

    # By themselves

    def open_case(self) -> None:
        """Commit "outcome unknown", which stands unless this attempt lives to replace it."""
        self._shows_key = True
        self._write_alone(self._case())
        self.has_written = True

    def bind(self) -> None:
        """Tie the key to this request. That is a row of its own, which no transaction need see."""
        if self.operation.may_change and not (self.is_bound or self.steps or self._shows_key):
            self._write_binding()
            self.is_bound = self._has_own_binding = True

    def build_outcome(self, response: StoredResponse, record_id: bytes | None = None) -> Record:
        sealed = seal(self.operation.secret, response)
        return self._build(State.DONE, sealed, int(response.status[:3]), record_id)

    def store_outcome(self) -> None:
        assert self.outcome is not None
        if self._seen.revision != self.outcome.revision:
            # If a crash loses a case's replacement, the case still keeps the view from running.
            self._write_alone(self.outcome, flush=self._seen.state != State.UNKNOWN)
        if self.is_bound:
            self._unbind()

    def keep_redirect(self, response: StoredResponse) -> None:
        """Once the key belongs to the new address, a retry at the old one is sent on again."""
        operation, fence = self.operation, self._store.fence
        aside = redirect_id(operation.id, operation.fingerprint)
        record = self.build_outcome(response, aside)
        self._run(lambda pooled: fence.put(pooled, record, self._retention_ms))

    def leave_case(self) -> None:
        if not self.has_written or self._shows_key:
            return
        now = self._read()
        # A commit whose reply was lost has taken its own record along, and that one knows more.
        if now.state != State.DONE and not (self.may_have_written and now != self._seen):
            self._write_alone(self._case())

    def withdraw(self, *, unbind: bool) -> None:
        """Take back a case that was opened for writes that did not happen, or do not count."""
        now = self._read()
        if now.state == State.UNKNOWN and now.revision in self._joined and not self.is_freeing:
            return  # Whatever we were told of that commit, here is the proof that it went through.
        if now.state == State.UNKNOWN and self.steps:
            self._write_alone(self._progress(self.steps))
        elif now.state == State.UNKNOWN:
            fence, record_id = self._store.fence, self.operation.id
            self._run(lambda pooled: fence.delete(pooled, record_id, now.revision or 0))
            self._seen = _Version()
        if self._has_own_binding and unbind:
            self._unbind()
        elif self._may_lose_binding:
            self._write_binding()

    def has_case(self) -> bool:
        """Whether a commit whose answer was lost went through, as far as can be seen."""
        return self._read().state == State.UNKNOWN

    # Writing

    def _case(self, written: Written | None = None, steps: dict[str, str] | None = None) -> Record:
        operation = self.operation
        commits = self._commits if written is None else _with(self._commits, written)
        self._listed = {name for commit in commits for name in commit}
        key = operation.key if self._shows_key else None
        case = Case(
            operation.caller,
            key,
            self._retention_ms,
            commits,
            steps or self.steps,
            self.has_diverged,
        )
        return self._build(State.UNKNOWN, case)

    def _progress(self, steps: dict[str, str]) -> Record:
        case = Case(self.operation.caller, None, self._retention_ms, steps=steps)
        return self._build(progress_state(steps), case)

    def _build(
        self,
        state: State,
        content: object,
        status: int | None = None,
        record_id: bytes | None = None,
    ) -> Record:
        operation = self.operation
        return self._store.fence.build(
            record_id or operation.id,
            state,
            operation.fingerprint,
            operation.route,
            content,
            status,
        )

    def _write_alone(self, record: Record, *, flush: bool = True) -> None:
        is_alone = self._run(lambda pooled: self._write(pooled, record, flush=flush), flush=flush)
        if is_alone:
            self._confirm(record)

    def _write(
        self,
        pooled: PoolProxiedConnection,
        record: Record,
        *,
        flush: bool = True,
        and_commit: bool = False,
    ) -> None:
        fence, seen = self._store.fence, self._current(pooled).revision
        self._unconfirmed[record.revision] = record.state
        retention_ms = None if record.state in UNSETTLED else self._retention_ms
        # In the app's transaction, skipping the flush would skip it for the app's writes too.
        flush = flush or self._via() is not None
        try:
            if and_commit:
                fence.write_and_commit(pooled, record, retention_ms)
            else:
                fence.write(pooled, record, seen=seen, retention_ms=retention_ms, flush=flush)
        except Overtaken:
            # What is in the way may be this very write, from a try that we had given up on.
            is_alone = self._store.database.dialect.commits_at_once(
                pooled.dbapi_connection, "INSERT"
            )
            if not (is_alone and fence.revision(pooled, record.id) == record.revision):
                self.is_overtaken = True
                raise

    def _confirm(self, record: Record) -> None:
        self._seen = _Version(record.revision, record.state)
        self._unconfirmed.clear()
        self.version += 1

    def _current(self, pooled: PoolProxiedConnection) -> _Version:
        if not self._unconfirmed:
            return self._seen
        revision = self._store.fence.revision(pooled, self.operation.id)
        if revision in self._unconfirmed:
            return _Version(revision, self._unconfirmed[revision])
        if revision not in (None, self._seen.revision):
            self.is_overtaken = True
            raise Overtaken
        return self._seen if revision else _Version()

    def _read(self) -> _Version:
        if not self._unconfirmed:
            return self._seen
        return self._store.database.run(self._current, self._via())

    def _write_binding(self) -> None:
        binding = self._build(State.BOUND, None, record_id=binding_id(self.operation.id))
        fence = self._store.fence
        is_alone = self._run(lambda p: fence.put(p, binding, self._retention_ms), flush=True)
        self._may_lose_binding = not is_alone

    def _unbind(self) -> None:
        self._run(lambda pooled: self._store.fence.remove(pooled, binding_id(self.operation.id)))

    def _run(self, work: Callable[[PoolProxiedConnection], object], *, flush: bool = False) -> bool:
        """Returns whether ``work`` has committed, and not merely joined the app's transaction."""
        database, via = self._store.database, self._via()
        must_flush = flush and via is None and not database.in_memory

        def run(pooled: PoolProxiedConnection) -> None:
            with (
                database.dialect.flushing(pooled.dbapi_connection) if must_flush else nullcontext()
            ):
                work(pooled)

        database.run(run, via)
        return via is None


def _with(commits: list[Written], written: Written) -> list[Written]:
    if len(commits) < _LISTED_COMMITS:
        return [*commits, written]
    return [*commits[:-1], merged(commits[-1], written)]
