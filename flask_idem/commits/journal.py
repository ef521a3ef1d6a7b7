"""Decides what the key's record says at each point of an attempt."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from threading import RLock
from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy.pool import PoolProxiedConnection

from ..database.failures import first_line
from ..database.pool import Collect, Work
from ..signals import log
from ..storage.fence import Overtaken
from ..storage.identity import binding_id
from ..storage.markers import Marker
from ..storage.payloads import seal
from ..storage.records import (
    Case,
    CaseKind,
    Facts,
    Finding,
    Operation,
    Record,
    State,
    StoredResponse,
    Written,
)
from ..storage.store import Store
from ..storage.task_results import progress_state
from .connection import CHANGED, merged
from .record_writer import RecordWriter, Revision
from .router import StatementRouter

#: A case lists this many commits one by one, and the rest as one.
_LISTED_COMMITS = 20
_CASE, _STEPS, _DONE = State.UNKNOWN, State.STEPS, State.DONE


class Binding(Enum):
    """Says whether a derived key has tied the key to this request, which takes a row of its own."""

    NONE = auto()
    BY_AN_EARLIER_ATTEMPT = auto()
    OURS = auto()
    #: It has joined the app's transaction, which may roll back, or is only a marker so far.
    OURS_UNCOMMITTED = auto()
    #: A task needs none, since its row holds its arguments.
    BY_THE_TASKS_ROW = auto()


class _CommittingStep(NamedTuple):
    """Holds what the record needs to know of a step whose commit is under way."""

    #: The results so far, with this step's.
    steps: dict[str, str]
    #: Whether writes that are no part of it commit with it.
    has_other_writes: bool


class Journal:
    """Keeps the record in step with the view's commits.

    The first commit of a write carries a *case*, which says "outcome unknown" and stops retries if
    the worker dies. A step's commit carries the steps so far. The *outcome* replaces either.

    Each record goes to the fence through a ``RecordWriter``. That calls a revision *unconfirmed*
    while it has been sent and not seen to commit, and can replace it whether or not it has. So a
    view that catches a lost reply to its COMMIT, and answers, still has its answer stored.
    """

    #: Whether a write outside any step has committed, or has gone ahead and counts as committed.
    has_written = False
    #: Whether such a commit has failed in a way that does not prove a rollback.
    may_have_written = False
    #: Whether a resumed attempt has left out a step that is on record.
    has_diverged = False
    #: Whether a task has given up, and its ``on_give_up`` task is deferred.
    is_given_up = False
    #: Whether the outcome has to be on disk before the attempt ends.
    _must_flush_outcome = True
    #: The response to store, once the view has answered. Any later commit carries it.
    outcome: Record | None = None
    #: Under ``atomic=False`` the case is opened before the view, and holds the key itself.
    _is_at_most_once = False
    _step: _CommittingStep | None = None
    #: Set for an attempt that has found a case and only looks. It is called before any write.
    refuse_write: Callable[[], object] | None = None

    def __init__(
        self,
        store: Store,
        router: StatementRouter,
        reserved: tuple[Operation, Finding],
        retention_ms: int | None,
        facts: Facts,
    ) -> None:
        operation, finding = reserved
        earlier = store.payloads.case(finding.record) if finding.record else None
        self.operation = operation
        #: Held while a record is written and committed, since another thread may go ahead.
        self.lock = RLock()
        #: By name, the text of each finished step's result.
        self.steps = earlier.steps if earlier else {}
        #: What the next record tells an operator. Resumed work keeps those of its first attempt.
        self.facts = (
            replace(earlier.facts, error=None) if earlier and earlier.facts.began_at else facts
        )
        self.is_resumed = earlier is not None
        self.binding = Binding.BY_AN_EARLIER_ATTEMPT if finding.is_bound else Binding.NONE
        self._store = store
        self._router = router
        self._retention_ms = retention_ms
        self._writer = RecordWriter(store, router, operation.id, finding.record, retention_ms)
        #: What each commit has written, for the operator who has to settle a case.
        self._commits: list[Written] = []
        #: The revisions that have joined a transaction with other writes.
        self._joined: set[int | None] = set()

    @property
    def commit_count(self) -> int:
        """How many of this attempt's records have committed."""
        return self._writer.commit_count

    @property
    def has_progress(self) -> bool:
        """Whether a step has finished, or a derived key has been handed out."""
        return bool(self.steps) or self.binding is not Binding.NONE

    @property
    def has_unaccounted_writes(self) -> bool:
        """Whether anything but steps has committed, or may have."""
        return bool(self._commits) or self.may_have_written or self.has_diverged

    @property
    def case_kind(self) -> CaseKind:
        return CaseKind.of_unknown_record(
            has_diverged=self.has_diverged, is_given_up=self.is_given_up
        )

    @property
    def is_overtaken(self) -> bool:
        return self._writer.is_overtaken

    def stop_if_overtaken(self) -> None:
        if self._writer.is_overtaken:
            raise Overtaken

    # Writes that go ahead

    def record_ahead(self, written: Written, *, may_rewrite: bool, is_for_thread: bool) -> None:
        """Open a case, and count ``written`` as committed, whether or not it then is."""
        if self.refuse_write:
            self.refuse_write()
        with self.lock:
            is_new = not self._commits or any(self._is_unlisted(*each) for each in written.items())
            if is_for_thread:
                self._open_case_for_thread(written, must_list=may_rewrite and is_new)
            else:
                self.open_case(written, must_list=may_rewrite and is_new)
            self.has_written = True
            if is_new:
                self._commits = _with_commit(self._commits, written)

    def _open_case_for_thread(self, written: Written, *, must_list: bool) -> None:
        """Open a case for another thread's write, or else leave that to the view's thread."""
        self.stop_if_overtaken()
        try:
            self.open_case(written, must_list=must_list)
        except Exception as error:
            if not self.has_written:
                self.has_written = True  # First, since a log handler may write too.
                log.warning("A thread is writing with no case on record: %r", first_line(error))

    def _is_unlisted(self, table: str, keys: list[str]) -> bool:
        return not any(table in each and {*keys} <= {*each[table]} for each in self._commits)

    def open_case(self, written: Written | None, *, must_list: bool = True) -> None:
        """Commit a case by itself, unless the record already keeps a retry from running.

        The case is withdrawn at the end, unless a write has been counted by then.
        With ``must_list``, an existing case is rewritten so that it lists ``written``.
        """
        with self.lock:
            self.stop_if_overtaken()
            if written and self.refuse_write:
                self.refuse_write()
            writer = self._writer
            state = None if writer.unconfirmed else writer.confirmed.state
            state = _CASE if writer.has_marker else state
            is_kept = state == _DONE or (state == _CASE and not (written and must_list))
            if not (is_kept or self._is_at_most_once):
                writer.write_ahead(self._case(written))

    def open_case_before_view(self) -> None:
        """Commit a case before the view runs. It remains if the worker dies during the attempt."""
        self._is_at_most_once = True
        self._writer.write_ahead(self._case())
        self.has_written = True

    # Writes that the record joins

    def record_to_carry(self, written: Written, *, is_last: bool) -> Record | None:
        """Return what has to commit with ``written``. ``is_last`` says that no write is to come."""
        self.stop_if_overtaken()
        if self.refuse_write:
            self.refuse_write()
        if self._step:
            steps, has_other_writes = self._step
            is_case = self.has_written or has_other_writes
            return self._case(written, steps) if is_case else self._progress(steps)
        if is_last:
            return self.outcome
        return None if self._is_at_most_once and not self.facts.notes else self._case(written)

    def can_send_with_commit(self, pooled: PoolProxiedConnection, commit: object) -> bool:
        """Tell whether ``join`` could send the record and the COMMIT in one round trip."""
        # Only a first record's insert fails with an error, which stops the COMMIT behind it.
        is_first = self._writer.confirmed.number is None and not self._writer.unconfirmed
        return is_first and self._store.database.can_share_a_trip(pooled.dbapi_connection, commit)

    def join(self, pooled: PoolProxiedConnection, record: Record, *, and_commit: bool) -> None:
        """Put ``record`` in the connection's transaction."""
        self._joined.add(record.revision)
        self._writer.join(pooled, record, and_commit=and_commit)

    def committed(self, written: Written, carried: Record | None = None) -> None:
        """Count ``written`` as committed, together with the record that it ``carried``."""
        if carried:
            self._writer.confirm(carried)
        if self._step is None or self._step.has_other_writes:
            self.has_written = True
            self._commits = _with_commit(self._commits, written)

    def may_have_committed(self, carried: Record | None) -> None:
        """Note that a commit has failed in a way that does not prove a rollback."""
        # An outcome or a step has committed with its writes, or neither has. A retry will find out.
        is_step = self._step is not None and not self._step.has_other_writes
        self.may_have_written |= not is_step and not (carried and carried is self.outcome)

    # Steps and derived keys

    @contextmanager
    def finishing_step(self, name: str, result: str, *, has_other_writes: bool) -> Iterator[None]:
        """Have the commit in this block carry the step's result."""
        steps = self.steps | {name: result}
        self._step = _CommittingStep(steps, has_other_writes)
        try:
            yield
        finally:
            self._step = None
        self.steps = steps
        with self.lock:
            if not self.has_written and self._writer.confirmed.state in (None, _CASE):
                self._writer.write_alone(self._progress(steps))  # It could not join that commit.

    def has_room_for(self, result: str) -> bool:
        return self._store.fence.fits(len(result) + sum(map(len, self.steps.values())))

    def note_divergence(self) -> None:
        self.has_written = self.has_diverged = True

    def bind(self) -> None:
        """Tie the key to this request, unless the record already does."""
        if self.has_progress or self._is_at_most_once:
            return
        if self.operation.is_task:
            self.binding = Binding.BY_THE_TASKS_ROW
        else:
            self._write_binding()

    def give_up(self, park: Work[None], *, is_final: bool) -> None:
        """Commit ``park``, or raise ``Overtaken``. With ``is_final``, commit a case with it."""
        self.stop_if_overtaken()
        try:
            if is_final:
                record = self._case(is_given_up=True)
                self._joined.add(record.revision)  # If the reply is lost, it may still stand.
                self._writer.write_alone(record, in_same_transaction=park)
                self.has_written = self.is_given_up = True
            elif self._writer.read().state in (None, State.FINISHED):
                # An operator's decision needs a record that stays, whose key it can settle.
                self._writer.write_alone(
                    self._progress(self.steps, _STEPS), in_same_transaction=park
                )
            else:
                self._writer.run_unless_overtaken(park)
        except Overtaken:
            self._writer.is_overtaken = True
            raise

    # The end of the attempt

    def prepare_outcome(self, response: StoredResponse) -> bool:
        """Build the outcome for a later commit. Return whether it is small enough to send."""
        self.outcome = self._outcome(response, self.operation.id)
        return self._store.fence.fits(len(self.outcome.payload))

    def let_outcome_skip_the_flush(self) -> None:
        self._must_flush_outcome = False

    def drop_outcome(self) -> None:
        self.outcome = None

    def read_case(self) -> bool:
        """Tell whether the stored record is a case."""
        return self._writer.read().state == _CASE

    def read_landed_commit(self) -> bool:
        """Tell whether a case is stored that joined a commit which we did not see succeed."""
        writer = self._writer
        if self._joined.isdisjoint(writer.unconfirmed):
            return False
        now = writer.read()
        return now != writer.confirmed and now.number in self._joined and now.state == _CASE

    def send_outcome(self, tell: Callable[[int], None]) -> Collect | None:
        """Send the outcome without waiting, if it replaces a case that this attempt has committed.

        Losing that write would leave a needless case, and could never let the view run again.
        """
        writer = self._writer
        has_own_case = self.has_written and writer.confirmed.state == _CASE
        is_all_that_is_left = self.binding is Binding.NONE and not writer.unconfirmed
        # Under atomic=False a prompt retry cannot tell from the case that the view has ended.
        if not (has_own_case and is_all_that_is_left) or self._is_at_most_once:
            return None
        assert self.outcome is not None
        return writer.send(self.outcome, tell)

    def confirm_outcome(self) -> None:
        assert self.outcome is not None
        self._writer.confirm(self.outcome)

    def store_outcome(self, in_same_transaction: Work[None] | None = None) -> None:
        """Write the outcome unless a commit has included it, and delete any binding."""
        writer = self._writer
        assert self.outcome is not None
        if writer.confirmed.number != self.outcome.revision:
            # If a crash loses a case's replacement, the case still keeps the view from running.
            flush = self._must_flush_outcome and writer.confirmed.state != _CASE
            writer.write_alone(self.outcome, flush=flush, in_same_transaction=in_same_transaction)
        if self.binding not in (Binding.NONE, Binding.BY_THE_TASKS_ROW):
            self._unbind()

    @property
    def _has_late_facts(self) -> bool:
        """Whether there are facts that may have come after the last record."""
        return bool(self.facts.error or self.facts.notes or self.facts.derived_keys)

    def leave_case(self) -> None:
        """Make sure that the case is stored, and that it lists all that was written."""
        # If the only commit's reply was lost, the case has committed with it or neither has.
        is_stored = self._is_at_most_once and not (self._has_late_facts or self._writer.unconfirmed)
        if not self.has_written or is_stored or self.refuse_write:
            return
        # A commit whose reply was lost has stored its own case, which lists more than ours would.
        if not self.read_landed_commit() and self._writer.read().state != _DONE:
            self._writer.write_alone(self._case())

    def withdraw(self, *, unbind: bool) -> None:
        """Remove a case whose writes did not happen or do not count. Finished steps are kept."""
        now = self._writer.read()
        if now.state == _CASE and self.steps:
            self._writer.write_alone(self._progress(self.steps))
        elif now.state == _STEPS and self._has_late_facts and self._is_our_last(now):
            # The steps are the same, and a new revision would stop an attempt that resumes them.
            self._writer.write_alone(
                replace(self._progress(self.steps, _STEPS), revision=now.number)
            )
        elif now.state == _CASE:
            self._writer.delete(now)
        self._writer.remove_marker()
        if unbind and self.binding in (Binding.OURS, Binding.OURS_UNCOMMITTED):
            self._unbind()
        elif self.binding is Binding.OURS_UNCOMMITTED:
            self._write_binding()

    def _is_our_last(self, revision: Revision) -> bool:
        """Tell whether we saw this revision commit. If not, it may have a step that we lack."""
        return self._writer.commit_count > 0 and revision == self._writer.confirmed

    def keep_redirect(self, response: StoredResponse) -> None:
        """Store a 307 or 308 beside the freed key, for a retry that comes to the old address."""
        operation, fence = self.operation, self._store.fence
        record = self._outcome(response, self._store.fingerprints.redirect_ids(operation)[0])
        self._router.run(lambda pooled: fence.put(pooled, record, self._retention_ms))

    # Building records

    def _case(
        self,
        written: Written | None = None,
        steps: dict[str, str] | None = None,
        *,
        is_given_up: bool = False,
    ) -> Record:
        operation = self.operation
        commits = self._commits if written is None else _with_commit(self._commits, written)
        changed = {t[1:]: keys for t, keys in merged(*commits).items() if t.startswith(CHANGED)}
        case = Case(
            operation.caller,
            operation.key if self._is_at_most_once else None,
            self._retention_ms,
            [
                {t: keys for t, keys in each.items() if not t.startswith(CHANGED)}
                for each in commits
            ],
            steps or self.steps,
            self.has_diverged,
            is_given_up or self.is_given_up,
            self.facts,
            changed,
        )
        return self._build(operation.id, _CASE, case, int(case.kind))

    def _progress(self, steps: dict[str, str], state: State | None = None) -> Record:
        case = Case(self.operation.caller, None, self._retention_ms, steps=steps, facts=self.facts)
        return self._build(self.operation.id, state or progress_state(steps), case)

    def _outcome(self, response: StoredResponse, record_id: bytes) -> Record:
        sealed = seal(self.operation.secret, response)
        return self._build(record_id, _DONE, sealed, int(response.status[:3]))

    def _build(
        self, record_id: bytes, state: State, content: object, status: int | None = None
    ) -> Record:
        operation, fence = self.operation, self._store.fence
        return fence.build(
            record_id, state, operation.fingerprint, operation.route, content, status
        )

    def _write_binding(self) -> None:
        fence, row = (
            self._store.fence,
            self._build(binding_id(self.operation.id), State.BOUND, None),
        )
        is_committed = self._router.write_ahead(
            lambda pooled: fence.put(pooled, row, self._retention_ms),
            Marker(row, self._retention_ms),
            self._writer.check_fence,
        )
        if is_committed:
            self._remove_bindings_marker()
        self.binding = Binding.OURS if is_committed else Binding.OURS_UNCOMMITTED

    def _unbind(self) -> None:
        fence, row_id = self._store.fence, binding_id(self.operation.id)
        self._router.run(lambda pooled: fence.remove(pooled, row_id))
        self._remove_bindings_marker()

    def _remove_bindings_marker(self) -> None:
        if self._router.markers and self.binding is Binding.OURS_UNCOMMITTED:
            self._router.markers.remove(binding_id(self.operation.id))


def _with_commit(commits: list[Written], written: Written) -> list[Written]:
    """Add a commit to the list, or merge it into the last one if the list is full."""
    if len(commits) < _LISTED_COMMITS:
        return [*commits, written]
    return [*commits[:-1], merged(commits[-1], written)]
