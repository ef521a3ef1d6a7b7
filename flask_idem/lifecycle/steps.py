"""``attempt.step``: writes that really commit, together with a result that a retry gets back."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from werkzeug.exceptions import HTTPException

from ..commits.enclosure import new_hold
from ..commits.held import Hold
from ..commits.watch import Watch
from ..config.terms import Mode
from ..errors import UsageError
from ..signals import log
from ..storage.fence import Overtaken
from .callbacks import Callbacks
from .journal import Journal
from .results import Results
from .task_results import TaskResult, task_step


class Diverged(Overtaken):
    """A resumed attempt has not passed the recorded steps. Going on could do their work again."""


class Backup(NamedTuple):
    """Has a task finished by someone else, should this attempt stop. Both write in a step."""

    arrange: Callable[[], None]
    call_off: Callable[[], None]


class Steps:
    """With no journal, which is to say no key, a step just runs and commits."""

    def __init__(
        self,
        mode: Mode,
        watch: Watch,
        journal: Journal | None,
        callbacks: Callbacks,
        results: Results,
    ) -> None:
        #: The steps that this attempt has run or skipped, in order.
        self.reached: list[str] = []
        #: Whether the attempt has been called no outcome, so that a task has not finished.
        self.is_freed = False
        #: Whether a task is running, in which case one that it calls needs no backup.
        self.is_in_task = False
        self._mode = mode
        self._watch = watch
        self._journal = journal
        self._callbacks = callbacks
        self._results = results
        self._is_running = False
        self._broken_off_at: int | None = None
        #: Writes what is to commit with the next step that runs.
        self._with_next_step: Callable[[], None] | None = None

    @property
    def has_unreached(self) -> bool:
        return self._journal is not None and not self._journal.steps.keys() <= {*self.reached}

    @property
    def has_unfinished_task(self) -> bool:
        """Whether a task has failed part way, and no later step or write has made up for it."""
        watch = self._watch
        is_broken_off = self._broken_off_at == len(self.reached)
        return is_broken_off and not (watch.has_written or watch.has_uncommitted_writes())

    @property
    def has_diverged(self) -> bool:
        return self._journal is not None and self._journal.has_diverged

    def check_all_reached(self) -> None:
        if self._journal and self.has_unreached:
            log.error(
                "%s has resumed without passing the steps %s, and so becomes a case.",
                self._journal.operation.route,
                [name for name in self._journal.steps if name not in self.reached],
            )
            self._journal.has_written = self._journal.has_diverged = True
            raise Diverged

    def run(self, name: str, function: Callable[[], Any]) -> Any:
        def encoded() -> str:
            return self._results.encode(function(), f"step {name!r}")

        if (journal := self._journal) is None:
            return json.loads(self._call(encoded))
        self._check(name)
        if name not in journal.steps:
            self.check_all_reached()
            # They will commit with the step, but a retry would not skip them as it skips the step.
            self._record(journal, name, encoded, self._watch.has_uncommitted_writes())
        self.reached.append(name)
        return json.loads(journal.steps[name])

    def run_task(self, task: str, function: Callable[[], Any], backup: Backup | None) -> Any:
        """Run a task's steps as ours, and then commit what it leaves as one more, its result."""
        what, name, journal = f"task {task!r}", task_step(task), self._journal
        if journal is None or self._is_running or self._mode is Mode.AT_MOST_ONCE:
            result = self._results.encode(function(), what)
            if not self._is_running:
                self._watch.sessions.current().commit()
            return json.loads(result)
        self._check(name)
        if name not in journal.steps:
            first, has_other_writes = len(self.reached), self._watch.has_uncommitted_writes()
            if backup:
                self._with_next_step = backup.arrange
            try:
                result = self._results.encode(function(), what)
            except Exception as error:
                is_refusal = isinstance(error, HTTPException) and (error.code or 0) < 500
                if backup and self.reached[first:] and not is_refusal:
                    self._broken_off_at = len(self.reached)
                    self._watch.sessions.current().rollback()  # As for a step that raises.
                raise
            finally:
                if backup:
                    self._with_next_step = None
            if self.is_freed:
                return json.loads(result)
            self.check_all_reached()
            own_steps = self.reached[first:]

            def conclude() -> str:
                if backup and own_steps:
                    backup.call_off()
                return TaskResult(result, own_steps).encode()

            self._record(journal, name, conclude, has_other_writes and not own_steps)
        recorded = TaskResult.decode(journal.steps[name])
        self.reached += [step for step in (*recorded.steps, name) if step not in self.reached]
        return json.loads(recorded.result)

    def _check(self, name: str) -> None:
        if fault := self._fault(name):
            self._watch.raise_if_doomed()
            self._watch.fail(UsageError(fault))

    def _fault(self, name: str) -> str | None:
        watch = self._watch
        if self._mode is Mode.AT_MOST_ONCE:
            return "Steps are for attempts that are retried. Remove them, or remove atomic=False."
        if watch.is_answered:
            return f"Step {name!r} comes after the response. Call it from the view."
        if self._is_running:
            return f"Step {name!r} is inside another step. Call them one after the other."
        if name in self.reached:
            return f"Step {name!r} has already run in this attempt. Give each step its own name."
        is_holding = watch.hold is not None and watch.hold.is_holding
        if self._mode is Mode.ATOMIC and (is_holding or watch.has_uncommitted_writes()):
            return (
                f"The view wrote before step {name!r}, and a retry would repeat that write."
                " Move it into a step, or after the last one."
            )
        return None

    def _record(
        self, journal: Journal, name: str, function: Callable[[], str], has_other_writes: bool
    ) -> None:
        watch, earlier_hold = self._watch, self._watch.hold
        on_commit = partial(self._callbacks.committed, is_held=True)
        hold = watch.hold = earlier_hold or new_hold(watch, on_commit, is_strict=False)
        mark = self._callbacks.mark()
        try:
            result = self._call(function)
            watch.has_uncommitted_writes(ask=False)  # Brings to light what has autocommitted.
            with journal.finishing_step(name, result, has_other_writes=has_other_writes):
                self._commit(hold)
        except BaseException:
            hold.undo()
            self._callbacks.undo(since=mark)
            raise
        finally:
            if earlier_hold is None:
                watch.end_hold()
        self._with_next_step = None

    def _commit(self, hold: Hold) -> None:
        try:
            hold.commit()
        except Exception as error:
            # It may have committed all the same, and only a retry will find out.
            self._watch.fail(error)

    def _call(self, function: Callable[[], str]) -> str:
        sessions, self._is_running = self._watch.sessions, True
        try:
            result = function()
            if self._with_next_step:
                self._with_next_step()
            sessions.current().commit()
        except Exception:
            sessions.current().rollback()
            raise
        finally:
            self._is_running = False
        return result
