"""``attempt.step``: writes that really commit, together with a result that a retry gets back."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from ..commits.enclosure import new_hold
from ..commits.held import Hold
from ..commits.watch import Watch
from ..config.terms import Mode
from ..errors import UsageError
from .callbacks import Callbacks
from .journal import Journal
from .results import Results


class Steps:
    def __init__(
        self,
        mode: Mode,
        watch: Watch,
        journal: Journal | None,
        callbacks: Callbacks,
        results: Results,
    ) -> None:
        self._mode = mode
        self._watch = watch
        self._journal = journal
        self._callbacks = callbacks
        self._results = results
        self._reached: set[str] = set()
        self._is_running = False

    @property
    def has_unreached(self) -> bool:
        return self._journal is not None and not self._reached.issuperset(self._journal.steps)

    def run(self, name: str, function: Callable[[], Any]) -> Any:
        if self._journal is None:
            return json.loads(self._call(name, function))
        if fault := self._fault(name):
            self._watch.fail(UsageError(fault))
        if name not in self._journal.steps:
            self._run_and_record(name, function, self._journal)
        self._reached.add(name)
        return json.loads(self._journal.steps[name])

    def _fault(self, name: str) -> str | None:
        watch = self._watch
        if self._mode is Mode.AT_MOST_ONCE:
            return "Steps are for attempts that are retried. Remove them, or remove atomic=False."
        if watch.is_answered:
            return f"Step {name!r} comes after the response. Call it from the view."
        if self._is_running:
            return f"Step {name!r} is inside another step. Call them one after the other."
        if name in self._reached:
            return f"Step {name!r} has already run in this request. Give each step its own name."
        if self._mode is Mode.ATOMIC and (watch.has_written or watch.has_uncommitted_writes()):
            return (
                f"The view wrote before step {name!r}, and a retry would repeat that write."
                " Move it into a step, or after the last one."
            )
        return None

    def _run_and_record(self, name: str, function: Callable[[], Any], journal: Journal) -> None:
        watch, earlier_hold = self._watch, self._watch.hold
        # They will commit with the step, but a retry would not skip them as it skips the step.
        has_other_writes = watch.has_uncommitted_writes()
        on_commit = partial(self._callbacks.committed, is_held=True)
        hold = watch.hold = earlier_hold or new_hold(watch, on_commit, is_strict=False)
        mark = self._callbacks.mark()
        try:
            result = self._call(name, function)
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

    def _commit(self, hold: Hold) -> None:
        try:
            hold.commit()
        except Exception as error:
            # It may have committed all the same, and only a retry will find out.
            self._watch.fail(error)

    def _call(self, name: str, function: Callable[[], Any]) -> str:
        sessions, self._is_running = self._watch.sessions, True
        try:
            result = self._results.encode(function(), f"step {name!r}")
            sessions.current().commit()
        except Exception:
            sessions.current().rollback()
            raise
        finally:
            self._is_running = False
        return result
