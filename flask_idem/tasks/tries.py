"""Runs one try of a task that a worker has taken, and decides what becomes of its row."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from flask import Flask

from ..config.options import MILLISECOND
from ..database.compiled import Row
from ..errors import GiveUp, UsageError
from ..jobs.worker import Ending, TryResult
from ..lifecycle.attempt import Attempt
from ..lifecycle.runtime import Runtime
from ..signals import OpenedCase, announce_case, log
from ..storage.fence import Overtaken
from ..storage.payloads import is_known_format
from ..storage.records import Call, CaseKind, Finding, Operation
from . import runs
from .definition import Definition

#: Runs a try. It is given the task's name, and the ``traceparent`` of whatever deferred it.
Observer = Callable[[str, str | None, Callable[[], TryResult]], TryResult]
#: An observer's place in ``app.extensions``.
OBSERVER = "idempotency.task_observer"


class Try:
    """Tries a task once when called, and returns the result for the worker.

    A deferred task runs under a key of its own. One that a view called runs under that view's key.
    """

    _attempt: Attempt | None = None
    _has_given_up = False

    def __init__(self, app: Flask, runtime: Runtime, task: Definition, row: Row) -> None:
        self._app = app
        self._runtime = runtime
        self._queue = runtime.store.task_queue()
        self._task = task
        self._row = row
        self._route = runs.route_of(task.name)

    def __call__(self) -> TryResult:
        observe: Observer | None = self._app.extensions.get(OBSERVER)
        return observe(self._task.name, self._trace(), self._try) if observe else self._try()

    @cached_property
    def _call(self) -> Call:
        return self._runtime.store.payloads.unpack(self._row.id, self._row.payload, Call)

    @property
    def _payload(self) -> bytes | None:
        attempt = self._attempt
        return runs.payload_after(attempt, self._row.id, self._call) if attempt else None

    def _trace(self) -> str | None:
        with suppress(UsageError):  # The try reports a row that cannot be read.
            return self._call.facts.trace
        return None

    def _try(self) -> TryResult:
        row = self._row
        if not is_known_format(row.payload):  # It waits for a worker of the version that wrote it.
            return postpone(self._runtime, row)
        try:
            call = self._call
            with self._app.app_context(), runs.new_attempt(self._runtime) as attempt:
                self._runtime.sessions.close_with_context()
                return self._reserve_and_run(attempt, call)
        except Overtaken:
            has_diverged = self._attempt is not None and self._attempt.steps.has_diverged
            return self._park(None) if has_diverged else postpone(self._runtime, self._row)
        # Even CancelledError or SystemExit is only a failed try, and must not end the thread.
        except BaseException as error:
            if not isinstance(error, GiveUp):
                log.exception("Task %r failed on try %d.", self._task.name, row.tries)
            result = self._fail(error)
            is_main_thread = threading.current_thread() is threading.main_thread()
            if isinstance(error, KeyboardInterrupt) and is_main_thread:
                raise
            return result

    def _reserve_and_run(self, attempt: Attempt, call: Call) -> TryResult:
        operation = runs.operation_of(self._task.name, self._row.id, call)
        self._route = operation.route
        finding = runs.reserve(attempt, operation)
        # A call with other arguments has reserved the key. With no record, it may yet be refused.
        is_contested = finding.verdict == "reused" and finding.record is None
        if is_contested or finding.verdict in ("in_progress", "unavailable"):
            return postpone(self._runtime, self._row)
        if finding.verdict == "outcome_unknown":
            return self._park(None)
        if finding.verdict == "reused" and call.key:
            log.error("Task %r is dropped: its key has run with other arguments.", self._task.name)
            return TryResult(Ending.DISMISSED)
        if finding.verdict != "reserved":
            return self._finished(call)
        is_forgotten = call.resumes is not None and finding.record is None
        # One extra try is allowed, since a worker's death counts against every task in its batch.
        if is_forgotten or self._row.tries > self._task.retries + 2:
            self._runtime.leases.release(operation, attempt.router.run)
            return self._finished(call) if is_forgotten else self._park("its worker died")
        return self._run(attempt, call, (operation, finding))

    def _run(self, attempt: Attempt, call: Call, reserved: tuple[Operation, Finding]) -> TryResult:
        task = self._task
        runs.start(attempt, task, call, reserved)
        self._attempt = attempt
        try:
            if call.resumes is None:
                runs.run_to_the_end(attempt, task, call)
                if attempt.state.free_was_called:
                    raise Freed
            else:
                self._finish_for_request(attempt, call, call.resumes.earlier_steps)
        except Overtaken:
            raise
        except BaseException as error:
            # Running it again would not mend a result that cannot be stored.
            is_futile = isinstance(error, UsageError) and task.name in attempt.steps.returned
            is_last = is_futile or isinstance(error, GiveUp) or self._row.tries > task.retries
            if is_last and not attempt.state.has_succeeded:
                runs.give_up(attempt, task, call, error)
                self._has_given_up = True
            raise
        return self._finished(call)

    def _finish_for_request(self, attempt: Attempt, call: Call, earlier_steps: list[str]) -> None:
        attempt.steps.reached += earlier_steps
        runs.run_as_a_step(attempt, self._task, call.arguments, None)
        if attempt.state.free_was_called:
            raise Freed
        attempt.state.free()  # The request's answer is for its view to build, if a retry comes.
        attempt.finish(200, None)

    def _finished(self, call: Call) -> TryResult:
        if call.resumes:
            return TryResult(Ending.DISMISSED)
        runs.point_to_result(self._runtime.store, self._row.id, call)
        return TryResult(Ending.DONE, runs.retention_of(call))

    def _fail(self, cause: BaseException) -> TryResult:
        """Schedule the next try, or make the task a case if it must not be tried again."""
        attempt, task, tries = self._attempt, self._task, self._row.tries
        error = type(cause).__name__
        if self._has_given_up:
            return TryResult(Ending.FAILED)
        if attempt and attempt.state.has_succeeded:  # It was a callback that raised.
            return postpone(self._runtime, self._row)
        is_case = attempt and not (attempt.state.free_was_called or attempt.has_left_no_write())
        # With no retries left, a try that could not give up is followed by the extra one.
        if is_case or tries > task.retries + 1 or (attempt is None and tries > task.retries):
            return self._park(error)
        delay_ms = -(-task.pause_after(tries, cause) // MILLISECOND)
        self._queue.put_back(
            [self._row], delay_ms, was_tried=True, error=error, payload=self._payload
        )
        return TryResult(Ending.FAILED)

    def _park(self, error: str | None) -> TryResult:
        """Make the task a case, with no ``on_give_up``: we do not know what it has done."""
        log.error("Task %r has become the case %s.", self._task.name, self._row.id.hex())
        self._queue.put_back(
            [self._row],
            None,
            was_tried=self._attempt is not None,
            error=error,
            payload=self._payload,
        )
        if not (self._attempt and self._attempt.opened_case):
            kind = CaseKind.FAILED_TASK if error else CaseKind.OUTCOME_UNKNOWN
            announce_case(self._app, OpenedCase(self._row.id.hex(), kind.label, self._route))
        return TryResult(Ending.FAILED)


def postpone(runtime: Runtime, row: Row) -> TryResult:
    """Put a task off for half a lease without counting a try, since it cannot be run here now."""
    runtime.store.task_queue().put_back([row], runtime.leases.milliseconds // 2, was_tried=False)
    return TryResult(Ending.POSTPONED)


class Freed(Exception):
    """Fails a try whose task has called ``attempt.free()``, so that it is tried again."""
