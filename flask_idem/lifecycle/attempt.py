"""One run of a view or a task, from the gate to its outcome."""

import os
from contextlib import AbstractContextManager, suppress
from functools import partial

from flask import Flask, has_app_context
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import SessionTransaction

from ..commits.authors import Writer
from ..commits.enclosure import new_hold
from ..commits.held import ROLLED_BACK
from ..commits.sessions import has_uncommitted_changes
from ..commits.watch import Watch
from ..config.terms import Mode, Terms
from ..errors import UsageError
from ..signals import log
from ..storage import identity
from ..storage.fence import Overtaken
from ..storage.records import Finding, Operation, StoredResponse
from ..wire.redaction import redact
from ..wire.responses import without_body, without_browser_state, without_header
from .callbacks import Callbacks
from .conclusion import Conclusion
from .fate import SEND_AGAIN, Fate, Left, decide
from .journal import Journal
from .results import Results
from .runtime import Runtime
from .steps import Steps
from .surroundings import Surroundings

_UNCOMMITTED = (
    "The view reported success but left writes uncommitted, and with atomic=True there is no later"
    " commit to wait for. Call db.session.commit() or rollback() in it, or pass commit=True."
)


class Attempt:
    """Carries out the fate that ``fate.decide`` gives a run.

    Its driver calls ``begin``, then ``finish`` with an answer or ``fail`` without one, and ``end``
    when no more can be committed. The attempt *concludes*, storing its outcome or freeing its key,
    as soon as it has answered and has no write that a later hook might yet commit.

    With no key there is no journal and the watch sees nothing, so only callbacks, steps and
    ``commit=True`` are left.
    """

    #: Whether we have rolled back writes that the view made.
    is_undone = False
    #: Whether the view has said that its answer is no outcome.
    is_freed = False
    #: ``None`` until it has answered, and again if that answer turns out not to stand.
    _status: int | None = None
    _redirect: StoredResponse | None = None
    #: A savepoint between the writes of the app's earlier hooks and the view's.
    _before_view: SessionTransaction | None = None
    _has_failed = _is_concluded = False

    def __init__(
        self,
        runtime: Runtime,
        terms: Terms,
        watch: Watch,
        reserved: tuple[Operation, Finding] | None = None,
    ) -> None:
        self.terms = terms
        self.operation = reserved[0] if reserved else None
        self._runtime = runtime
        self._watch = watch
        self._mode = terms.mode if reserved else Mode.DEFAULT
        self._seed = reserved[0].id if reserved else os.urandom(16)
        self._journal = reserved and self._open_journal(*reserved)
        self.callbacks = Callbacks.for_attempt(runtime.sessions)
        self.results = Results(terms.options.get("secrets", ()))
        self.steps = Steps(self._mode, watch, self._journal, self.callbacks, self.results)

    def _open_journal(self, operation: Operation, finding: Finding) -> Journal:
        runtime, via = self._runtime, self._watch.via
        try:
            return Journal(runtime.store, operation, finding, self.terms.retention_ms, via)
        except UsageError:  # Its steps cannot be decrypted.
            runtime.leases.release(operation, via())
            raise

    # What a view can ask for

    def derived_key(self, name: str) -> str:
        if self._journal and not self._is_concluded:
            self._journal.bind()
        return identity.derived_key(self._seed, name)

    def free(self) -> None:
        self.is_freed = self.steps.is_freed = True

    def outside_transaction(self) -> AbstractContextManager[None]:
        return self._watch.authors.deliberately()

    # What the driver calls

    def make_current(self) -> Surroundings:
        """Returns what was current before."""
        outer = Surroundings.now()
        Surroundings(self._watch if self._journal else outer.watch, self, self.callbacks).restore()
        return outer

    def begin(self) -> None:
        watch, journal = self._watch, self._journal
        if journal is None:
            return
        watch.begin(journal)
        if watch.database.is_behind_pooler:
            leases, operation = self._runtime.leases, journal.operation
            leases.pause_while(operation, watch.has_uncommitted_reservation)
            watch.renew_lease = partial(leases.renew_now, operation)
        if self._mode is Mode.AT_MOST_ONCE:
            if watch.via():
                watch.sessions.current().commit()  # Or the case would wait in its transaction.
            journal.open_case()
        if self.terms.options.get("commit") and self._follows_the_apps_writes():
            # The app's later hook commits what its earlier ones wrote, whatever the view does.
            self._before_view = watch.sessions.current().begin_nested()
        if self._mode is Mode.ATOMIC:
            watch.hold = new_hold(
                watch, partial(self.callbacks.committed, is_held=True), is_strict=True
            )
        self.enter_view()

    def _follows_the_apps_writes(self) -> bool:
        session = self._watch.sessions.in_transaction()
        return bool(self._watch.enclosing() or (session and has_uncommitted_changes(session)))

    def enter_view(self) -> None:
        if self._journal and not (self._watch.is_answered or self._is_concluded):
            self._watch.hand_over(Writer.VIEW)

    def leave_view(self) -> None:
        self._watch.hand_over(Writer.APP)

    @property
    def commits_with_response(self) -> bool:
        return self._mode is Mode.ATOMIC or bool(self.terms.options.get("commit"))

    @property
    def would_close_a_cursor(self) -> bool:
        return self.commits_with_response and self._watch.has_server_side_cursor

    @property
    def has_uncommitted_writes(self) -> bool:
        return self._watch.has_uncommitted_writes()

    def await_stream(self, status: int) -> None:
        """The answer is not whole until its stream ends, but callbacks need not wait for that."""
        self.leave_view()
        self.callbacks.release(succeeded=status < 400)

    def expect(self, status: int) -> None:
        """Undo now what an answer with ``status`` would, so that its error handler can write."""
        undoes = self.terms.options.get("on_refusal") == "undo"
        if status >= 500 or self.is_freed or (status >= 400 and undoes):
            self._undo_held_commits()
        if (status >= 400 or self.is_freed) and self.commits_with_response:
            self._undo_uncommitted_writes()

    def finish(self, status: int, response: StoredResponse | None) -> None:
        """The view has answered. ``response`` may be left out where it cannot be stored."""
        self.leave_view()
        if not self._has_failed:
            try:
                self._answer(status, response)
            except BaseException:
                self._fail()
                raise
        journal, watch = self._journal, self._watch
        # After a commit, waiting for the teardown is cheaper than asking the database.
        ask = not watch.is_recorded or bool(self.callbacks)
        is_open = watch.has_failed_writes or watch.has_uncommitted_writes(ask=ask)
        if journal and not (is_open or watch.holds_a_connection_we_need):
            self._conclude(journal)
        self.callbacks.release(succeeded=self._has_succeeded)

    def fail(self) -> None:
        """The view has raised, or a hook has after its answer."""
        if self._watch.is_answered:
            self._watch.has_uncommitted_writes()  # Asks now, while the database still knows.
        else:
            self._fail()

    def abandon(self) -> None:
        """Another attempt has got there first."""
        self.is_undone = True
        if has_app_context():
            self._fail()
        self._watch.roll_back_sessions()

    def may_be_retried(self) -> bool:
        journal = self._journal
        self._watch.has_uncommitted_writes(ask=False)  # Brings to light what has autocommitted.
        if journal is None or journal.has_written:
            return False
        try:
            return not (journal.may_have_written and journal.has_case())
        except (DBAPIError, Overtaken):
            return False

    def end(self, app: Flask, *, went_wrong: bool) -> None:
        """Whatever is uncommitted now, the app has let go. ``went_wrong`` is its last word."""
        watch, journal = self._watch, self._journal
        try:
            if watch.hold is not None:
                with app.app_context():
                    self._fail()
            if journal and not self._is_concluded:
                has_lost = watch.has_uncommitted_writes(ask=False) or watch.has_lost_writes
                if self._has_succeeded and (watch.has_failed_writes or (went_wrong and has_lost)):
                    self._status = None
                self._conclude(journal)
        finally:
            watch.close()
            if self.callbacks.has_due:
                with app.app_context():
                    self.callbacks.release(succeeded=False)

    @property
    def fate(self) -> Fate:
        journal = self._journal
        return self._decide(bool(journal and (journal.has_written or journal.may_have_written)))

    # Answering

    @property
    def _has_succeeded(self) -> bool:
        return self._status is not None and self._status < 400 and not self.is_freed

    def _answer(self, status: int, response: StoredResponse | None) -> None:
        watch = self._watch
        if status < 500:
            watch.raise_if_doomed()
        # If an error handler makes a success of writes that are gone, that is no outcome.
        if self.is_undone and status < 400 and not self.is_freed:
            self._fail()
            return
        # Storing this answer would dismiss the task, and leave its steps half done for good.
        self.is_freed |= self.steps.has_unfinished_task and status < 500
        if status < 400 and not self.is_freed:
            self.steps.check_all_reached()
        self._status, watch.is_answered = status, True
        self.expect(status)
        if self._journal:
            self._prepare_outcome(self._journal, response)
        if self._has_succeeded and self.terms.options.get("commit"):
            watch.sessions.current().commit()
            if watch.has_failed_writes:
                raise UsageError(ROLLED_BACK)
        if hold := watch.hold:
            if self._has_succeeded and watch.has_uncommitted_writes():
                watch.raise_if_doomed()
                raise UsageError(_UNCOMMITTED)
            if hold.is_holding:
                hold.commit()
            watch.end_hold()

    def _prepare_outcome(self, journal: Journal, response: StoredResponse | None) -> None:
        """Have it ready for any commit that is still to come."""
        fate = self._decide(has_written=True)
        journal.is_freeing = fate is Fate.FREED
        if fate is not Fate.STORED:
            return
        assert response is not None
        if self.is_undone:
            response = without_browser_state(response)
        if self._is_refusal_beyond_policy:
            response = without_header(response, "retry-after")  # A retry would get it again.
        response = self._redacted(journal, response)
        self._redirect = response if self._status in SEND_AGAIN else None
        journal.outcome = journal.build_outcome(response)
        if not self._runtime.store.fence.fits(journal.outcome):
            journal.outcome = journal.build_outcome(without_body(response))

    def _redacted(self, journal: Journal, response: StoredResponse) -> StoredResponse:
        try:
            return redact(response, self.results.secrets, self.results.stored)
        except UsageError as mistake:
            self._watch.has_uncommitted_writes(ask=False)  # Brings unseen commits to light.
            if not (journal.has_written or journal.steps):
                self._undo_uncommitted_writes()
                raise
            log.error("%s: %s The response is not stored.", journal.operation.route, mistake)
            return StoredResponse(response.status, [], None)

    @property
    def _is_refusal_beyond_policy(self) -> bool:
        status = self._status or 0
        return status >= 400 and status not in self.terms.policy.stored_refusals

    # Undoing

    def _fail(self) -> None:
        self.leave_view()
        self._status, self._has_failed = None, True
        if self._journal:
            self._journal.outcome, self._journal.is_freeing = None, self.is_freed
        self._undo_held_commits()
        if self.commits_with_response:
            self._undo_uncommitted_writes()
        self._watch.end_hold()

    def _undo_held_commits(self) -> None:
        if (hold := self._watch.hold) and hold.is_holding:
            self.is_undone = True
            self.callbacks.undo()
            hold.undo()

    def _undo_uncommitted_writes(self) -> None:
        if self._watch.has_uncommitted_writes():
            self.is_undone = True
            savepoint, session = self._before_view, self._watch.sessions.current()
            with suppress(DBAPIError):  # With its connection gone, so is the transaction.
                (savepoint if savepoint and savepoint.is_active else session).rollback()
            self._watch.forget_main_writes()

    # Concluding

    def _decide(self, has_written: bool) -> Fate:
        journal = self._journal
        progress = bool(journal and (journal.steps or journal.is_bound))
        left = Left(has_written, progress, self.steps.has_unreached)
        return decide(self._status, left, self.terms, is_freed=self.is_freed)

    def _conclude(self, journal: Journal) -> None:
        self._is_concluded = True
        journal.is_freeing |= self.is_freed  # An error handler may have said so after the failure.
        runtime, fate = self._runtime, self.fate
        if fate is Fate.STORED and self._is_refusal_beyond_policy:
            runtime.explain_stored_refusal(journal.operation.route)
        is_answer = self._status is not None and self._status < 500
        has_answered, redirect = is_answer or self.is_freed, self._redirect if is_answer else None
        Conclusion(fate, journal, runtime.leases, self._watch.via, has_answered, redirect).reach()
