"""Runs steps, whose writes really commit together with a result that a retry gets back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

from werkzeug.exceptions import HTTPException

from ..commits.journal import Journal
from ..commits.sessions import current_context_id
from ..commits.watch import Watch
from ..config.options import check_storable
from ..config.terms import Mode
from ..errors import GiveUp, UsageError
from ..signals import log
from ..storage import values
from ..storage.fence import Overtaken
from ..storage.task_results import TaskResult, task_step
from .callbacks import Callbacks
from .results import Results
from .state import AttemptState, Phase

ONLY_LOOKS = (
    "recover only looks. Neither it nor a decorator above it may write, run a step, a task or a"
    " callback, or free the key, since the first attempt may only be frozen. Put work that must be"
    " finished in steps."
)


class Diverged(Overtaken):
    """A resumed attempt has left out recorded steps. If it went on, it could repeat their work."""


class TaskHandoff(NamedTuple):
    """Schedules a worker to finish a task if this attempt stops.

    Both functions are called inside a step, so their writes commit with it.
    """

    schedule: Callable[[], None]
    cancel: Callable[[], None]


class Steps:
    """Runs each step once for the key. With no key, and so no journal, it just runs and commits."""

    #: Whether a task is running, in which case one that it calls needs no handoff of its own.
    is_in_task = False
    #: Whether a task that another called has failed, when that one's work may have been done.
    has_inner_failure = False
    #: Whether the last ``GiveUp`` was raised by the task that it came out of, and no inner one.
    is_give_up_own = False
    _is_in_step = False
    #: How many steps had been reached when a task failed part way.
    _task_failed_at: int | None = None
    #: Writes what is to commit with the next step that runs.
    _with_next_step: Callable[[], None] | None = None

    def __init__(
        self,
        mode: Mode,
        state: AttemptState,
        watch: Watch,
        journal: Journal | None,
        callbacks: Callbacks,
        results: Results,
    ) -> None:
        #: The steps that this attempt has run or skipped, in order.
        self.reached: list[str] = []
        #: The tasks whose functions have returned.
        self.returned: set[str] = set()
        self._mode = mode
        self._state = state
        self._watch = watch
        self._writes = watch.writes
        self._journal = journal
        self._callbacks = callbacks
        self._results = results

    @property
    def has_unreached(self) -> bool:
        """Whether an earlier attempt finished a step that this one has not got as far as."""
        return self._journal is not None and not self._journal.steps.keys() <= {*self.reached}

    @property
    def has_diverged(self) -> bool:
        return self._journal is not None and self._journal.has_diverged

    @contextmanager
    def in_task(self) -> Iterator[None]:
        was_in_task, self.is_in_task = self.is_in_task, True
        try:
            yield
        finally:
            self.is_in_task = was_in_task

    @contextmanager
    def calling_a_task(self) -> Iterator[None]:
        """Note if the call fails inside another task, however that failure is passed on."""
        journal, has_failed = self._journal, True
        had_progress = journal is not None and journal.has_progress
        try:
            yield
            has_failed = self._state.free_was_called
        except GiveUp:
            had_progress = True
            raise
        finally:
            if self.is_in_task and has_failed and (had_progress or (journal and journal.steps)):
                self.has_inner_failure = True

    def note_inner_failure(self) -> None:
        self.has_inner_failure |= self._journal is not None and bool(self._journal.steps)

    def stop_as_unknown(self, what: str, mistake: UsageError) -> NoReturn:
        """Leave a case, even if the error is caught. Another try would only repeat the effects."""
        self._state.forbid_freeing()
        if self._journal:
            self._journal.committed({f"({what})": []})
            self._writes.count_for_outer()
        self._writes.fatal.throw(mistake)

    def check_answer(self, status: int) -> None:
        """Keep an answer from becoming the outcome if that would leave steps' work unfinished."""
        if not (self._journal and self._journal.steps):
            return
        # A task has failed part way, and no later step or write has made up for it.
        if status < 500 and self._task_failed_at == len(self.reached) and not self._has_writes():
            self._state.free()
        if status < 400 and not self._state.free_was_called:
            self._check_all_reached()

    def _has_writes(self) -> bool:
        return self._writes.find_uncommitted() or self._writes.are_committed

    def _check_all_reached(self) -> None:
        if self._journal and self.has_unreached:
            log.error(
                "%s has resumed without passing the steps %s, and so becomes a case.",
                self._journal.operation.route,
                [name for name in self._journal.steps if name not in self.reached],
            )
            self._journal.note_divergence()
            raise Diverged

    def run(self, name: str, function: Callable[[], Any]) -> Any:
        """Run a step, or return its recorded result if an earlier attempt has finished it."""

        def encoded() -> str:
            return self._result_of(function, f"step {name!r}")

        if (journal := self._journal) is None:
            return values.decode(self._call(encoded))
        self._check(name)
        if name not in journal.steps:
            self._check_all_reached()
            # Earlier uncommitted writes commit with the step, but a retry would not skip them.
            self._record(journal, name, encoded, self._writes.find_uncommitted())
        self.reached.append(name)
        return values.decode(journal.steps[name])

    def run_task(self, task: str, function: Callable[[], Any], handoff: TaskHandoff | None) -> Any:
        """Run a task inside this attempt, or return its recorded result.

        Its steps count as the attempt's. Its remaining writes and its result commit as a last step.
        """
        what, name, journal = f"task {task!r}", task_step(task), self._journal
        self._check_may_go_on()
        if journal and journal.is_given_up:
            raise UsageError(
                f"Task {task!r} is called after a task has given up and its on_give_up task has"
                " been deferred. Answer the request, and let the client send a new one."
            )
        if journal is None or self._is_in_step or self._mode is Mode.AT_MOST_ONCE:
            result = self._result_of(function, what)
            if not self._is_in_step:
                self._watch.session.get().commit()
            return values.decode(result)
        self._check(name)
        if name not in journal.steps:
            first, has_other_writes = len(self.reached), self._writes.find_uncommitted()
            if handoff:
                self._with_next_step = handoff.schedule
            try:
                result = self._result_of(function, what)
            except Exception as error:
                is_refusal = isinstance(error, HTTPException) and (error.code or 0) < 500
                if handoff and self.reached[first:] and not is_refusal:
                    self._task_failed_at = len(self.reached)
                    self._watch.roll_back_view()  # As for a step that raises.
                raise
            finally:
                if handoff:
                    self._with_next_step = None
            if self._state.free_was_called:
                return values.decode(result)
            self._check_all_reached()
            own_steps = self.reached[first:]

            def conclude() -> str:
                if handoff and (own_steps or journal.is_resumed):
                    handoff.cancel()
                return TaskResult(result, own_steps).encode()

            self._record(journal, name, conclude, has_other_writes and not own_steps)
        recorded = TaskResult.decode(journal.steps[name])
        self.reached += [step for step in (*recorded.steps, name) if step not in self.reached]
        return values.decode(recorded.result)

    def _result_of(self, function: Callable[[], Any], what: str) -> str:
        """Run a step or a task, and return its result's text if its writes can commit with that."""
        session = self._watch.session
        session.check_unchanged()
        with session.confine(f"The {what}"):
            result = function()
            session.check_unchanged()
        try:
            text = self._results.encode(result, what)
            if self._journal and not self._journal.has_room_for(text):
                raise UsageError(f"The result of {what} is too large for the database to store.")
        except UsageError as mistake:
            self.stop_as_unknown(what, mistake)
        return text

    def _check_may_go_on(self) -> None:
        if self._state.is_recovery:
            self._writes.fatal.keep(UsageError(ONLY_LOOKS))
        self._writes.fatal.check()

    def _check(self, name: str) -> None:
        self._check_may_go_on()
        if fault := self._fault(check_storable(name, "A step's name")):
            self._writes.fatal.check()  # Asking the database may have failed.
            self._writes.fatal.throw(UsageError(fault))

    def _fault(self, name: str) -> str | None:
        """Return why this step may not run now, or ``None`` if it may."""
        if self._mode is Mode.AT_MOST_ONCE:
            return "Steps are for attempts that are retried. Remove them, or remove atomic=False."
        if self._state.phase not in (Phase.RUNNING, Phase.FAILED):
            return f"Step {name!r} comes after the response. Call it from the view."
        if current_context_id() != self._watch.session.context_id:
            return (
                f"Step {name!r} is in another app context than its attempt, and so on another"
                " session. Call a step or a task outside `with app.app_context()`."
            )
        if self._is_in_step:
            return f"Step {name!r} is inside another step. Call them one after the other."
        if name in self.reached:
            return f"Step {name!r} has already run in this attempt. Give each step its own name."
        if self._mode is Mode.ATOMIC and (self._writes.are_held or self._writes.find_uncommitted()):
            return (
                f"The view wrote before step {name!r}, and a retry would repeat that write."
                " Move it into a step, or after the last one."
            )
        return None

    def _record(
        self, journal: Journal, name: str, function: Callable[[], str], has_other_writes: bool
    ) -> None:
        """Hold the function's commits, and then commit them for real together with its result."""
        watch, writes = self._watch, self._writes
        if needs_hold := writes.hold is None:
            watch.begin_hold(partial(self._callbacks.committed, is_held=True), is_strict=False)
        hold, mark = writes.hold, self._callbacks.mark()
        assert hold is not None
        try:
            result = self._call(function)
            # What has autocommitted is no part of the step.
            writes.count_finished_statements()
            writes.count_open_doubts()
            with journal.finishing_step(name, result, has_other_writes=has_other_writes):
                self._commit()
        except BaseException:
            hold.undo()
            self._callbacks.undo(since=mark)
            raise
        finally:
            if needs_hold:
                watch.end_step(is_in_task=self.is_in_task)
        self._with_next_step = None

    def _commit(self) -> None:
        try:
            self._watch.commit_held()
        except Exception as error:
            # It may have committed all the same, and only a retry will find out.
            self._writes.fatal.throw(error)

    def _call(self, function: Callable[[], str]) -> str:
        session, self._is_in_step = self._watch.session.get, True
        try:
            result = function()
            if self._with_next_step:
                self._with_next_step()
            session().commit()
        except Exception:
            self._watch.roll_back_view()
            raise
        finally:
            self._is_in_step = False
        return result
