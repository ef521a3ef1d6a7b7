"""Takes one run of a view or a task from its first hook to its outcome."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import NoReturn

from flask import Flask, has_app_context, has_request_context
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from ..commits import forks
from ..commits.authors import Author
from ..commits.changes import WRITES, awaits_commit, commit_lone_tasks, connections_with
from ..commits.confinement import Confinement
from ..commits.hold import ROLLED_BACK
from ..commits.journal import Journal
from ..commits.pending import is_aborted
from ..commits.sessions import current_context_id
from ..commits.watch import Watch
from ..commits.writes import Loss
from ..config.terms import Mode, Terms
from ..database.pool import Work
from ..errors import GiveUp, UsageError
from ..signals import OpenedCase, announce_case, case_opened
from ..storage import identity
from ..storage.fence import Overtaken
from ..storage.records import NO_FACTS, CaseKind, Facts, Finding, Operation, State, StoredResponse
from . import facts
from .callbacks import Callbacks
from .conclusion import Conclusion
from .fate import Fate
from .results import Results
from .runtime import Runtime
from .state import AWAITING_CONCLUSION, AttemptState, Phase
from .steps import ONLY_LOOKS, Steps

_UNCOMMITTED = (
    "The view reported success but left writes uncommitted, and with atomic=True there is no later"
    " commit to wait for. Commit the session or roll it back in the view, or pass commit=True."
)
_NO_KEY_TO_DERIVE_FROM = (
    "This task was called with no key, so its derived key would differ if it were called again."
    " Call it as task.using(key=...)(...), with the id of the message or event, or defer it."
)


class Attempt:
    """Moves one run through the phases in ``state.py``.

    A request's ``Exchange`` or a task's runner calls, in order:

    1. ``open_watch``, if there may be a key, so that the app's earlier writes are known.
    2. ``start``, once the key is reserved.
    3. ``finish`` with the view's answer, or ``note_exception`` without one.
    4. ``end``, when the app has finished with the request and nothing more can commit.

    The attempt *concludes* as soon as it has answered and has no write that a later hook might yet
    commit, and at the latest in ``end``. ``fate.decide`` then says what becomes of the key.

    With no key there is no journal and the watch sees nothing. Only callbacks, steps and
    ``commit=True`` are left.
    """

    #: These four are set by ``start``.
    terms: Terms
    callbacks: Callbacks
    results: Results
    steps: Steps
    operation: Operation | None = None
    _journal: Journal | None = None
    _conclusion: Conclusion | None = None
    _confinement: Confinement | None = None
    _mode = Mode.DEFAULT
    #: Stands for the key in the derived keys of a run that has none.
    _random_id: bytes | None = None
    _is_in_request = _has_given_up = False
    #: Set by a caller that will call ``collect_reply`` once the response has been sent.
    may_answer_before_reply = False

    def __init__(self, runtime: Runtime, outer: "Attempt | None") -> None:
        """Create a waiting attempt. ``outer`` is the one inside which it runs, if any."""
        self.runtime = runtime
        self.outer = outer
        self.fork_depth = forks.depth
        self.state = AttemptState()
        self.watch = Watch(runtime.store, runtime.sessions, runtime.owns)
        self.writes, self.router = self.watch.writes, self.watch.router
        self.session, self.authors = self.watch.session, self.watch.authors
        #: The outer run's watch and callbacks, until this run has its own.
        self.active_watch: Watch | None = outer.active_watch if outer else None
        self.active_callbacks: Callbacks | None = outer.active_callbacks if outer else None

    def is_inside_held_commits(self) -> bool:
        """Tell whether an outer attempt is holding the commits of the session that this one has."""
        outer = self.outer.active_watch if self.outer else None
        return bool(outer and outer.writes.hold and outer.session.is_shared_with(self.session))

    def is_on_own_thread(self) -> bool:
        """Tell whether this is the attempt's thread, or the one on which its async code runs."""
        return self.authors.is_on_own_thread()

    def open_watch(self) -> None:
        """Start to watch the app's writes. Raise if an outer attempt is holding its commits."""
        if self.outer and self.is_inside_held_commits():
            raise UsageError("A keyed request cannot run inside one whose commits are held.")
        self.runtime.store.database.survey_once()
        self.watch.open(self.active_watch)
        self.active_watch = self.watch

    def _close_watch(self) -> None:
        self.active_watch = self.outer.active_watch if self.outer else None
        self.watch.close()

    # Starting

    @property
    def has_started(self) -> bool:
        """Whether the gate has let the view run."""
        return self.state.phase is not Phase.WAITING

    def start(self, terms: Terms, reserved: tuple[Operation, Finding] | None) -> None:
        """Let the view run, under the key that has been ``reserved`` or with none."""
        runtime, watch, state = self.runtime, self.watch, self.state
        found = reserved[1].record if reserved else None
        state.is_recovery = found is not None and found.state == State.UNKNOWN
        self.terms = terms = terms.for_recovery(runtime.settings) if state.is_recovery else terms
        if reserved:
            self.operation, self._mode = reserved[0], terms.mode
            self._journal = self._open_journal(reserved)
        else:
            self._close_watch()
            self._is_in_request = has_request_context()
        journal = self._journal
        self.session.note_use(runtime.sessions.existing() if runtime.sessions.is_scoped else None)
        self.callbacks = self.active_callbacks = Callbacks.for_attempt(watch.session)
        self.results = Results(terms.options.get("secrets", ()))
        self.steps = Steps(self._mode, state, watch, journal, self.callbacks, self.results)
        state.move_to(Phase.RUNNING)
        if journal:
            self._conclusion = Conclusion(runtime, terms, state, journal, self.steps, watch.router)
            self._prepare_for_view(journal)
            self.writes.set_author(Author.VIEW)
        if terms.options.get("commit"):
            is_view = has_request_context() and not (self.operation and self.operation.is_task)
            what = "A view with commit=True" if is_view else "A task"
            self._confinement = self.session.confine(what)

    def _open_journal(self, reserved: tuple[Operation, Finding]) -> Journal:
        runtime, router = self.runtime, self.router
        operation, secrets = reserved[0], self.terms.options.get("secrets", ())
        its_facts = operation.facts if operation.is_task else facts.gather(secrets)
        try:
            return Journal(runtime.store, router, reserved, self.terms.retention_ms, its_facts)
        except UsageError:  # Its steps cannot be decrypted.
            runtime.leases.release(operation, router.run)
            raise

    def _prepare_for_view(self, journal: Journal) -> None:
        watch, self.writes.journal = self.watch, journal
        self.router.keep_lease(self.runtime.leases, journal.operation)
        if self.state.is_recovery:
            self.steps.reached += journal.steps
            journal.refuse_write = self._refuse_in_recovery
        if self._mode is Mode.AT_MOST_ONCE:
            self.writes.count_for_outer()
            watch.commit_inside_a_test()
            journal.open_case_before_view()
        if self.terms.options.get("commit"):
            # The app's later hook commits what its earlier ones wrote, whatever the view does.
            watch.protect_earlier_writes(are_possible=journal.operation.is_task)
        if self._mode is Mode.ATOMIC:
            watch.begin_hold(partial(self.callbacks.committed, is_held=True), is_strict=True)

    # While the view runs

    def derived_key(self, name: str) -> str:
        """Return the derived key for ``name``, after binding the key to this request."""
        if (journal := self._journal) is None:
            return self._derived_key_with_no_key(name)
        key = identity.derived_key(journal.operation.id, name)
        with journal.lock:
            if self.state.phase is not Phase.CONCLUDED and not self.state.is_recovery:
                journal.facts = facts.with_derived_key(journal.facts, name, key)
                self.writes.count_for_outer()
                journal.bind()
        return key

    def _derived_key_with_no_key(self, name: str) -> str:
        if self.outer and self.outer.has_started:
            return self.outer.derived_key(name)
        if not self._is_in_request:
            raise UsageError(_NO_KEY_TO_DERIVE_FROM)
        # With no key, a client's retry is a new request, so a new derived key is right for it.
        self._random_id = self._random_id or os.urandom(16)
        return identity.derived_key(self._random_id, name)

    @property
    def facts(self) -> Facts:
        """The facts that an operator would see if this attempt left a case."""
        return self._journal.facts if self._journal else NO_FACTS

    def note(self, notes: Mapping[str, object]) -> None:
        noted = facts.with_notes(self.facts, notes, self.results)  # Validate even with no key.
        if self._journal:
            self._journal.facts = noted

    def writes_only_outside(self, session: Session) -> bool:
        """Tell whether the view has uncommitted writes, and none of them is in ``session``."""
        is_views = self._journal and self.authors.of_statement() is Author.VIEW
        return bool(is_views) and self.watch.has_writes_only_outside(session)

    def can_be_joined(self) -> bool:
        """Tell whether this thread may run steps: it is the view's, or has the view's session."""
        shares_session = self.session.context_id == current_context_id()
        is_lent = shares_session and self.state.phase is Phase.RUNNING
        return is_lent or self.is_on_own_thread()

    def leave_view(self) -> None:
        """Count the statements that follow as the app's, and not the view's."""
        self.writes.set_author(Author.APP)

    def enter_view(self) -> None:
        """Count statements as the view's again: for its stream, or its ``after_this_request``."""
        if self._journal and self.state.phase in (Phase.RUNNING, Phase.FAILED):
            self.writes.set_author(Author.VIEW)

    @property
    def commits_with_response(self) -> bool:
        return self._mode is Mode.ATOMIC or bool(self.terms.options.get("commit"))

    def await_stream(self, status: int) -> None:
        """Leave the attempt running until its stream ends, but let its callbacks run now."""
        self.leave_view()
        self.callbacks.release(succeeded=status < 400)

    # Answering

    def undo_for(self, status: int) -> None:
        """Roll back what an answer with ``status`` undoes, before an error handler writes."""
        free_was_called, undoes = (
            self.state.free_was_called,
            self.terms.options.get("on_refusal") == "undo",
        )
        if status >= 500 or free_was_called or (status >= 400 and undoes):
            self._undo_held_commits()
        if (status >= 400 or free_was_called) and self.commits_with_response:
            self._undo_uncommitted_writes()

    def finish(self, status: int, response: StoredResponse | None) -> None:
        """Take the view's answer. ``response`` may be left out where it cannot be stored."""
        state, writes = self.state, self.writes
        self.leave_view()
        writes.stop_counting_threads()
        if state.phase is Phase.RUNNING:
            try:
                self._answer(status, response)
            except BaseException:
                self._fail()
                raise
        if self._can_conclude_now():
            self._conclude()
        self.callbacks.release(succeeded=state.has_succeeded)

    def _can_conclude_now(self) -> bool:
        """Tell whether no later hook can change the attempt's fate. If one can, ``end`` decides."""
        writes = self.writes
        # Asking whether a transaction has written takes a round trip, which teardown makes
        # needless. So ask only for a success with no commit yet, or for waiting callbacks.
        if (self.state.has_succeeded and not writes.are_committed) or self.callbacks:
            writes.ask_the_database()
        else:
            writes.count_finished_statements()
        if writes.loss is Loss.FAILED or writes.hold:
            return False  # The answer's writes have not committed, so ``end`` withdraws it.
        return not (writes.are_uncommitted() or self.router.should_wait)

    def _answer(self, status: int, response: StoredResponse | None) -> None:
        state, writes = self.state, self.writes
        if status < 500 and state.is_recovery:
            self.check_recovery()  # Its decorators have run since.
        elif status < 500:
            writes.fatal.check()
        if state.is_undone and status < 400 and not state.free_was_called:
            self._fail()  # An error handler reports success, but the writes are rolled back.
            return
        self.steps.check_answer(status)
        state.answer(status)
        if self._confinement and state.has_succeeded:
            self._refuse_work_left_elsewhere(self._confinement)
        self.undo_for(status)
        if self._conclusion:
            self._prepare_outcome(self._conclusion, response)
        if state.has_succeeded and (self.callbacks.has_committed or writes.are_committed):
            self._commit_late_tasks()
        if self.commits_with_response:
            self._commit_with_response()

    def _refuse_work_left_elsewhere(self, confinement: Confinement) -> None:
        try:
            with confinement:
                self.session.check_unchanged()
        except UsageError:
            self.watch.roll_back_view()  # With no key, nothing else would.
            raise

    def _commit_late_tasks(self) -> None:
        """Commit the tasks that the view has deferred after its last commit."""
        may_have_tasks = not self.watch.is_open or any(map(awaits_commit, self.authors.sessions))
        if may_have_tasks and has_app_context():
            commit_lone_tasks(self.runtime.sessions.existing())

    def _prepare_outcome(self, conclusion: Conclusion, response: StoredResponse | None) -> None:
        if self.results.secrets:
            # A mistake is refused only if nothing has committed.
            self.writes.count_finished_statements()
        try:
            conclusion.prepare(response, self.results)
        except UsageError:
            self._undo_uncommitted_writes()
            raise

    def _commit_with_response(self) -> None:
        watch, writes, has_succeeded = self.watch, self.writes, self.state.has_succeeded
        if has_succeeded and self.terms.options.get("commit"):
            session = watch.session.get()
            is_lost = any(map(is_aborted, connections_with(session, WRITES)))  # Even with no key.
            session.commit()
            if is_lost or writes.loss is Loss.FAILED:
                raise UsageError(ROLLED_BACK)
        if writes.hold:
            if not has_succeeded:
                writes.count_finished_statements()
            elif writes.find_uncommitted():
                writes.fatal.check()
                raise UsageError(_UNCOMMITTED)
            if writes.are_held:
                watch.commit_held()
            watch.end_hold()

    # Failing

    def note_exception(self) -> None:
        """Fail the attempt if the view has raised. If a later hook has, ``end`` decides."""
        self.note_error(sys.exception())
        if self.state.phase in (Phase.RUNNING, Phase.FAILED):
            self._fail()
        elif self.state.phase is Phase.ANSWERED:
            # After the rollback the database would no longer know.
            self.writes.ask_the_database()

    def note_error(self, error: BaseException | None) -> None:
        """Keep the first exception's type and place, for the case that this attempt may leave."""
        if self._journal and error and not self._journal.facts.error:
            self._journal.facts = facts.with_error(self._journal.facts, error)

    def abandon(self) -> None:
        """Undo all that can be undone, because another attempt has overtaken this one."""
        self.state.note_undone()
        if has_app_context():
            self._fail()
        self.watch.roll_back_sessions()

    def _fail(self) -> None:
        self.leave_view()
        self._withdraw_answer()
        self.undo_for(500)
        self.watch.end_hold()

    def _withdraw_answer(self) -> None:
        if self.state.phase in (Phase.RUNNING, Phase.ANSWERED):
            self.state.fail()
            if self._journal:
                self._journal.drop_outcome()

    def _undo_held_commits(self) -> None:
        if (hold := self.writes.hold) and hold.is_holding:
            self.state.note_undone()
            self.callbacks.undo()
            hold.undo()

    def _undo_uncommitted_writes(self) -> None:
        # No teardown runs before a task ends, so roll back even if the task has not written.
        is_task = self.operation is not None and self.operation.is_task
        if self.writes.find_uncommitted() or is_task:
            self.state.note_undone()
            self.watch.roll_back_view()
        if is_task and not self.writes.hold:
            self.watch.commit_inside_a_test()

    def has_left_no_write(self) -> bool:
        """Tell whether no write has committed. If a commit's reply was lost, read the record."""
        self.writes.count_finished_statements()
        if (journal := self._journal) is None or journal.has_written:
            return False
        try:
            return not (journal.may_have_written and journal.read_case())
        except (DBAPIError, Overtaken):
            return False

    @property
    def has_left_nothing(self) -> bool:
        """Whether a retry would start afresh, with no step to skip and no derived key in use."""
        journal = self._journal
        return self.fate is Fate.FREED and journal is not None and not journal.has_progress

    @property
    def will_resume(self) -> bool:
        """Whether a retry would go on from steps or a derived key that this attempt has left."""
        return self.fate is Fate.FREED and not (self.has_left_nothing or self._has_given_up)

    @property
    def invites_a_retry(self) -> bool:
        """Whether a retry would find an outcome, a case or work to resume."""
        if self._has_given_up:
            return self._journal is not None and self._journal.is_given_up
        return self.fate is not None and not self.has_left_nothing

    # Recovering

    def _refuse_in_recovery(self) -> NoReturn:
        self.writes.fatal.throw(UsageError(ONLY_LOOKS))

    def free(self) -> None:
        if self.state.is_recovery:
            self._refuse_in_recovery()
        self.state.free()

    def on_commit(self, function: Callable[[], object]) -> None:
        if self.state.is_recovery and self.authors.running is Author.VIEW:
            self._refuse_in_recovery()
        self.callbacks.add(function)

    def check_recovery(self) -> None:
        """Raise if ``recover`` has written, even if it has caught the refusal."""
        if self.writes.find_uncommitted() or self.writes.are_committed:
            self._refuse_in_recovery()
        self.writes.fatal.check()

    def leave_case(self) -> None:
        """End a recovery that has no answer, and drop whatever it has tried to write."""
        self.state.note_undone()
        self._fail()
        if self.writes.fatal.error or self.writes.find_uncommitted():
            self.watch.roll_back_sessions()

    # Giving up

    def undo_for_giving_up(self) -> None:
        self._undo_held_commits()
        self._undo_uncommitted_writes()

    def is_accounted_for(self, error: BaseException) -> bool:
        """Tell whether a task that ends with ``error`` has failed, and its steps are all it did.

        Under ``atomic=False`` only the task itself can say so, by a deliberate ``GiveUp``. After an
        outage, the try may have done its work and failed only to record that.
        """
        is_vouched_for = isinstance(error, GiveUp) or self._mode is not Mode.AT_MOST_ONCE
        is_unknown = (
            self._journal.has_unaccounted_writes if self._journal else self.writes.fatal.error
        )
        is_outage = self.runtime.store.database.is_transient(error)
        return is_vouched_for and not (is_unknown or is_outage)

    def give_up(self, park: Work[None], *, is_final: bool) -> None:
        """Run ``park``, which turns a task into a case. With ``is_final``, no retry resumes it."""
        assert self._journal is not None
        give_up = partial(self._journal.give_up, park, is_final=is_final)
        self.watch.commit_inside_a_test()
        try:
            give_up()
        except Exception as error:
            self.writes.fatal.throw(error)  # It may have committed, so the view must not go on.
        self._has_given_up = True
        # On SQLite it may have joined a hook's transaction, which is not ours to commit.
        reserve_again = partial(self.runtime.leases.renew_now, self._journal.operation, None)
        self.router.repeat_after_transaction(reserve_again, give_up)

    # Ending

    def end(self, app: Flask, *, went_wrong: bool) -> None:
        """Finish the attempt after the teardown. Writes still uncommitted count as discarded.

        ``went_wrong`` says that the client gets an error in the end, whatever the view answered.
        """
        state = self.state
        if state.phase is Phase.WAITING:
            self._close_watch()
            return
        if self._confinement:
            self._confinement.close()
        if self.operation and self.operation.is_task:
            self.watch.release_savepoint()
        try:
            if state.phase is not Phase.CONCLUDED:
                self._conclude_late(app, went_wrong=went_wrong)
        finally:
            self._close_watch()
            if self.callbacks.has_due:
                with app.app_context():
                    self.callbacks.release(succeeded=False)
        if case_opened.receivers and (case := self.opened_case):
            announce_case(app, case)

    @property
    def opened_case(self) -> OpenedCase | None:
        """The case that this attempt has left, if it has left one."""
        journal, is_case = self._journal, self.fate is Fate.CASE and not self.state.is_recovery
        if journal is None or journal.is_overtaken or not (is_case or self._has_given_up):
            return None
        kind = journal.case_kind if is_case else CaseKind.FAILED_TASK
        return OpenedCase(journal.operation.id.hex(), kind.label, journal.operation.route)

    def _conclude_late(self, app: Flask, *, went_wrong: bool) -> None:
        state, writes = self.state, self.writes
        writes.stop_counting_threads()
        if writes.hold:
            with app.app_context():
                self._fail()
        writes.count_finished_statements()
        is_lost = writes.loss is Loss.ROLLED_BACK or writes.are_uncommitted()
        # A success does not stand if its writes have failed, or have gone with a later error.
        is_invalid = writes.loss is Loss.FAILED or (went_wrong and is_lost)
        if state.phase is Phase.RUNNING or (state.has_succeeded and is_invalid):
            self._withdraw_answer()
        self._conclude()

    def _conclude(self) -> None:
        if self.state.phase in AWAITING_CONCLUSION:
            self.state.move_to(Phase.CONCLUDED)
            # If a crash loses this record, a task that wrote nothing only runs again.
            if self._journal and self._journal.operation.is_task and not self.callbacks:
                self._journal.let_outcome_skip_the_flush()
            if self._conclusion and self.may_answer_before_reply:
                self._conclusion.settle_without_waiting()
            elif self._conclusion:
                self._conclusion.settle()

    @property
    def awaits_reply(self) -> bool:
        """Whether the outcome has been sent to the store, and ``collect_reply`` is due."""
        return self._conclusion is not None and self._conclusion.awaits_reply

    def collect_reply(self) -> None:
        if self._conclusion:
            self._conclusion.collect_reply()

    @property
    def fate(self) -> Fate | None:
        """What becomes of the key, or ``None`` if there is no key."""
        return self._conclusion.fate() if self._conclusion else None
