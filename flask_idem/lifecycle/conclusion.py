"""Stores an attempt's outcome, leaves its case or frees its key."""

from functools import partial

from sqlalchemy.pool import PoolProxiedConnection

from ..commits.journal import Journal
from ..commits.router import StatementRouter
from ..config.terms import Terms
from ..database.failures import first_line
from ..database.pool import Collect
from ..errors import UsageError
from ..signals import log
from ..storage.fence import Overtaken
from ..storage.history import Entry
from ..storage.identity import caller_prefix
from ..storage.records import StoredResponse
from ..storage.reservations import JUST_COMMITTED_MS
from ..wire.redaction import redact
from ..wire.responses import without_body, without_browser_state, without_header
from .fate import SEND_AGAIN, Fate, decide
from .results import Results
from .runtime import Runtime
from .state import AttemptState
from .steps import Steps

_STORED_REFUSAL = (
    "{} answered 4xx after leaving something behind, so that answer is stored and a retry gets it"
    " again. Pass on_refusal='keep' to let a retry run, or on_refusal='undo' to take back the"
    " view's commits. If storing it is meant, add the status to the policy's stored_refusals."
)
#: A prompt retry looks again only at a young case under a live lease. Half of that youth is for the
#: attempt, and half for its response and the retry to travel.
_QUICK_ATTEMPT_SECONDS = JUST_COMMITTED_MS / 1000 / 2


class Conclusion:
    """Carries out the fate that ``fate.decide`` gives a keyed attempt."""

    #: A 307 or 308, for the retries that come to the old address once the key is freed.
    _redirect: StoredResponse | None = None
    _collect: Collect | None = None

    def __init__(
        self,
        runtime: Runtime,
        terms: Terms,
        state: AttemptState,
        journal: Journal,
        steps: Steps,
        router: StatementRouter,
    ) -> None:
        self._runtime = runtime
        self._terms = terms
        self._state = state
        self._journal = journal
        self._steps = steps
        self._router = router

    def fate(self, *, assuming_writes: bool = False) -> Fate:
        state, journal = self._state, self._journal
        return decide(
            state.status,
            self._terms,
            is_given_up=journal.is_given_up,
            recovered=state.has_recovered if state.is_recovery else None,
            free_was_called=state.free_was_called,
            left_writes=assuming_writes or journal.has_written or journal.may_have_written,
            left_progress=journal.has_progress,
            skipped_steps=bool(journal.steps) and self._steps.has_unreached,
        )

    def prepare(self, response: StoredResponse | None, results: Results) -> None:
        """Build the outcome now, so that a commit that is still to come can include it.

        Raise a ``UsageError`` if the response would leak a secret and nothing has committed yet.
        """
        if self.fate(assuming_writes=True) is not Fate.STORED:
            return
        assert response is not None
        journal, status = self._journal, self._state.status or 0
        if self._state.is_undone or self._state.is_recovery:
            response = without_browser_state(response)
        if self._is_refusal_beyond_policy:
            response = without_header(response, "retry-after")  # A retry would get it again.
        if results.secrets:
            response = self._redacted(response, results)
        self._redirect = response if status in SEND_AGAIN else None
        if not journal.prepare_outcome(response):
            journal.prepare_outcome(without_body(response))

    def _redacted(self, response: StoredResponse, results: Results) -> StoredResponse:
        journal = self._journal
        try:
            return redact(response, results.secrets, results.stored)
        except UsageError as mistake:
            if not (journal.has_written or journal.steps):
                raise
            log.error("%s: %s The response is not stored.", journal.operation.route, mistake)
            return StoredResponse(response.status, [], None)

    @property
    def _is_refusal_beyond_policy(self) -> bool:
        status = self._state.status or 0
        return status >= 400 and status not in self._terms.policy.stored_refusals

    def settle_without_waiting(self) -> None:
        """Do as ``settle`` does, but let the response be sent before the database has replied.

        If that has been possible, ``collect_reply`` is due once the response has been sent.
        """
        if self._may_send_without_waiting():
            self._collect = self._journal.send_outcome(self._on_reply)
        if self._collect is None:
            self.settle()

    def _may_send_without_waiting(self) -> bool:
        """Tell whether a prompt retry would look again, and a lost write could be made again.

        The client also waits for a stream, and wherever ``Journal.send_outcome`` declines.
        """
        leases = self._runtime.leases
        return (
            self._runtime.store.database.sends_without_waiting
            and leases.are_renewed
            and leases.is_new(self._journal.operation, _QUICK_ATTEMPT_SECONDS)
            and self.fate() is Fate.STORED
            and not self._router.joins_the_app
        )

    @property
    def awaits_reply(self) -> bool:
        return self._collect is not None

    def collect_reply(self) -> None:
        """Wait for the store's reply, and store the outcome again if the write has failed."""
        collect, self._collect = self._collect, None
        if collect and (count := collect()) is not None:
            if count:
                self._journal.confirm_outcome()
            self.settle()

    def _on_reply(self, count: int) -> None:
        """Handle a reply that another request has collected, without making that request wait."""
        if count:
            self._journal.confirm_outcome()
            self._carry_out()
        else:
            self._runtime.leases.try_now(self._journal.operation, self._carry_out)

    def settle(self) -> None:
        """Write the attempt's fate now if possible, and otherwise keep trying in the background.

        The lease is renewed meanwhile, for as long as an attempt may run.
        Raise ``Overtaken`` if the client should get another attempt's answer instead of ours.
        """
        operation, leases = self._journal.operation, self._runtime.leases
        try:
            self._carry_out()
        except Overtaken:
            leases.release(operation, self._router.run)
            # The other attempt's answer stands, unless this one has committed writes too.
            if self.fate() is Fate.STORED and not self._journal.has_written:
                raise
        except Exception as error:
            log.warning(
                "%s: record %s is not up to date yet: %r",
                *(operation.route, operation.id.hex(), first_line(error)),
            )
            leases.keep_trying(operation, self._carry_out)

    def _enter_in_history(self, pooled: PoolProxiedConnection) -> None:
        operation, store = self._journal.operation, self._runtime.store
        caller_hash = caller_prefix(operation.caller).hex()
        entry = Entry(
            operation.id,
            operation.route,
            "answer",
            self._state.status,
            "recover",
            None,
            caller_hash,
        )
        store.database.on(pooled, partial(store.history.add, entry, None))

    def _carry_out(self) -> None:
        """Update the record, and then end the reservation. This is safe to repeat."""
        journal, state, leases = self._journal, self._state, self._runtime.leases
        journal.stop_if_overtaken()
        fate = self.fate()
        # A commit that was reported as failed may have gone through all the same.
        if fate is Fate.FREED and journal.read_landed_commit():
            journal.may_have_committed(None)
            fate = self.fate()
        if fate is Fate.STORED:
            if self._is_refusal_beyond_policy and not state.is_recovery:
                self._runtime.warn_once(_STORED_REFUSAL.format(journal.operation.route))
            journal.store_outcome(self._enter_in_history if state.is_recovery else None)
            leases.let_lapse(journal.operation)  # An outcome counts for more than a live lease.
            return
        if fate is Fate.CASE:
            journal.leave_case()
        else:
            is_answer = state.status is not None and state.status < 500
            # After a failure, a provider may hold this attempt's derived key.
            journal.withdraw(unbind=is_answer or state.free_was_called)
            if self._redirect and is_answer:
                journal.keep_redirect(self._redirect)
        leases.release(journal.operation, self._router.run)
