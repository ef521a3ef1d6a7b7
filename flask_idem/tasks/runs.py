"""One run of a waiting task, as an attempt."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from secrets import randbits

from flask import Flask, current_app

from ..config.terms import Terms
from ..jobs.worker import Ending
from ..lifecycle.attempt import Attempt
from ..lifecycle.context import current, find_attempt
from ..lifecycle.fate import Fate
from ..lifecycle.runtime import Runtime, runtime_of
from ..signals import log
from ..storage.compiled import Row
from ..storage.fence import Overtaken
from ..storage.records import Call, Finding, Operation, StoredResponse
from ..storage.task_queue import TaskQueue
from .definition import Definition

_LONGEST_BACKOFF = timedelta(hours=1)
#: Nobody asks for a deferred task's result, so all that is stored is that it succeeded.
_SUCCESS = StoredResponse("200 OK", [], b"")


@contextmanager
def running(
    runtime: Runtime, terms: Terms, reserved: tuple[Operation, Finding] | None
) -> Iterator[Attempt]:
    """Drives an attempt whose answer is to return or to raise."""
    attempt, earlier = Attempt(runtime, find_attempt()), current.get()
    current.set(attempt)
    try:
        if reserved:
            attempt.open_watch()
        attempt.start(terms, reserved)
        yield attempt
        attempt.finish(200, _SUCCESS)
    except Overtaken:
        attempt.abandon()
        raise
    except BaseException:
        attempt.note_exception()
        raise
    finally:
        try:
            attempt.end(current_app._get_current_object(), went_wrong=False)  # type: ignore[attr-defined]
        finally:
            current.set(earlier)


def route_of(task_name: str) -> str:
    return f"task {task_name}"


class Run:
    """A deferred task has a key of its own. One that a view called runs under that view's key."""

    def __init__(self, app: Flask, queue: TaskQueue, task: Definition, row: Row) -> None:
        self._app = app
        self._runtime = runtime_of(app)
        self._queue = queue
        self._task = task
        self._row = row
        self._id = row.id
        self._attempt: Attempt | None = None

    def __call__(self) -> Ending:
        try:
            call = self._runtime.store.payloads.unpack(self._id, self._row.payload, Call)
            with self._app.app_context():
                return self._reserve_and_run(call)
        except Overtaken:
            if self._attempt and self._attempt.steps.has_diverged:
                return self._give_up(None)
            return self._postpone()
        # A task that calls sys.exit() has failed, and is no reason for its worker to go.
        except (Exception, SystemExit) as error:
            log.exception("Task %r failed on try %d.", self._task.name, self._row.tries)
            return self._fail(type(error).__name__)

    def _reserve_and_run(self, call: Call) -> Ending:
        runtime, resumes = self._runtime, call.resumes
        operation = Operation(
            id=self._id,
            secret=self._id,
            fingerprint=resumes.fingerprint if resumes else self._id,
            owner=randbits(63),
            caller=resumes.caller if resumes else (),
            key="",
            route=resumes.route if resumes else route_of(self._task.name),
            may_change=False,
        )
        finding = runtime.leases.reserve(operation, runtime.store.database.run)
        over = Ending.DISMISSED if resumes else Ending.DONE
        if finding.verdict in ("in_progress", "unavailable"):
            return self._postpone()
        if finding.verdict == "outcome_unknown":
            return self._give_up(None)
        if finding.verdict != "reserved":
            return over
        is_forgotten = resumes is not None and finding.record is None
        # One try is spare, since a worker's death is charged to all of its batch.
        if is_forgotten or self._row.tries > self._task.retries + 2:
            runtime.leases.release(operation, runtime.store.database.run)
            return over if is_forgotten else self._give_up("its worker died")
        return over if self._run(call, operation, finding) else self._fail("attempt.free()")

    def _run(self, call: Call, operation: Operation, finding: Finding) -> bool:
        """Returns whether it has finished."""
        task, resumes = self._task, call.resumes
        terms = task.terms(self._runtime)
        terms.retention_ms = resumes.retention_ms if resumes else None
        with running(self._runtime, terms, (operation, finding)) as attempt:
            self._attempt = attempt
            if resumes is None:
                attempt.steps.is_in_task = True
                attempt.results.encode(task.call(call.arguments), f"task {task.name!r}")
                return not attempt.state.free_was_called
            attempt.steps.reached += resumes.earlier_steps
            task.run_in(attempt, call.arguments, None)
            has_finished = not attempt.state.free_was_called
            attempt.state.free()  # The request's answer is for its view to build, if a retry comes.
            return has_finished

    def _fail(self, error: str) -> Ending:
        attempt, task, tries = self._attempt, self._task, self._row.tries
        is_case = attempt and attempt.fate is Fate.CASE and not attempt.has_left_no_write()
        if is_case or tries > task.retries:
            return self._give_up(error)
        # Doubling from the task's own backoff, and spread so that failures do not stay in step.
        longest = max(task.backoff, _LONGEST_BACKOFF).total_seconds()
        seconds = min(task.backoff.total_seconds() * 2 ** min(tries - 1, 40), longest)
        delay_ms = int(seconds * random.uniform(750, 1000))
        self._queue.put_back(self._row, delay_ms, was_tried=True, error=error)
        return Ending.FAILED

    def _give_up(self, error: str | None) -> Ending:
        log.error("Task %r has become the case %s.", self._task.name, self._id.hex())
        self._queue.put_back(self._row, None, was_tried=self._attempt is not None, error=error)
        return Ending.FAILED

    def _postpone(self) -> Ending:
        """Someone else has the key. We look again in case they do not finish."""
        self._queue.put_back(self._row, int(self._runtime.leases.seconds * 500), was_tried=False)
        return Ending.POSTPONED
