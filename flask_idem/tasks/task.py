"""``@idem.task``: a function that is seen through to its end."""

import inspect
import json
import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial, update_wrapper
from typing import Any, Generic, ParamSpec

from flask import current_app

from ..config.options import Options, TaskOptions, check_against
from ..config.terms import Terms
from ..errors import UsageError
from ..lifecycle.attempt import Attempt
from ..lifecycle.runtime import Runtime, runtime_of
from ..lifecycle.steps import Backup
from ..lifecycle.surroundings import current_attempt
from ..storage.identity import ID_BYTES
from ..storage.records import Call, Resumption
from ..storage.task_queue import TaskQueue
from .outbox import wake_after_commit
from .runs import running

P = ParamSpec("P")

MAX_ARGUMENT_BYTES = 1024 * 1024


class Task(Generic[P]):
    """A function whose arguments and result are JSON. Each run of it is an attempt."""

    def __init__(self, function: Callable[P, Any], options: TaskOptions) -> None:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise UsageError("@idem.task takes a function, and options by keyword.")
        check_against(TaskOptions, options)
        update_wrapper(self, function)
        self.function = function
        self.name = options.get("name", function.__name__)
        self.retries = options.get("retries", 20)
        self.backoff = options.get("backoff", timedelta(seconds=1))
        self._options = Options(commit=True)
        if "atomic" in options:
            self._options["atomic"] = options["atomic"]
        self._signature = inspect.signature(function)

    def defer(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Have it run after the current transaction commits, and not at all unless it does."""
        runtime = runtime_of(current_app)
        self._enqueue(runtime, os.urandom(ID_BYTES), Call(self._encode(args, kwargs)), 0)
        wake_after_commit(runtime.sessions.current())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Run it now, and commit what it leaves. In a keyed view, we finish it if nobody does."""
        runtime, arguments = runtime_of(current_app), self._encode(args, kwargs)
        if attempt := current_attempt.get():
            return self.run_in(attempt, arguments, self._backup(runtime, attempt, arguments))
        with running(runtime, self.terms(runtime), None) as attempt:
            return self.run_in(attempt, arguments, None)

    def terms(self, runtime: Runtime) -> Terms:
        return Terms(self._options, runtime.settings)

    def call(self, arguments: str) -> Any:
        """The first run gets its arguments back from their JSON too, so all runs see the same."""
        args, kwargs = json.loads(arguments)
        return current_app.ensure_sync(self.function)(*args, **kwargs)

    def run_in(self, attempt: Attempt, arguments: str, backup: Backup | None) -> Any:
        steps = attempt.steps
        was_in_task, steps.is_in_task = steps.is_in_task, True
        try:
            return steps.run_task(self.name, partial(self.call, arguments), backup)
        finally:
            steps.is_in_task = was_in_task

    def _backup(self, runtime: Runtime, attempt: Attempt, arguments: str) -> Backup | None:
        if (operation := attempt.operation) is None or attempt.steps.is_in_task:
            return None
        request = operation.fingerprint, operation.caller, operation.route
        resumes = Resumption(*request, attempt.terms.retention_ms, [*attempt.steps.reached])
        delay_ms = int(runtime.settings.resume_seconds * 1000)

        def call_off() -> None:
            _queue(runtime).remove(runtime.main_connection(), operation.id)

        def arrange() -> None:
            if resumes.earlier_steps:
                call_off()  # A worker that finished an earlier task may not have removed its row.
            self._enqueue(runtime, operation.id, Call(arguments, resumes), delay_ms)

        return Backup(arrange, call_off)

    def _enqueue(self, runtime: Runtime, task_id: bytes, call: Call, delay_ms: int) -> None:
        payload = runtime.store.payloads.pack(task_id, call)
        _queue(runtime).add(runtime.main_connection(), task_id, self.name, payload, delay_ms)

    def _encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        what = f"The arguments of task {self.name!r}"
        self._signature.bind(*args, **kwargs)
        try:
            text = json.dumps([args, kwargs], allow_nan=False)
            _refuse_other_keys([args, kwargs])
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"{what} must be JSON: {error}. Pass ids, not objects.") from None
        if len(text) > MAX_ARGUMENT_BYTES:
            raise UsageError(f"{what} are over {MAX_ARGUMENT_BYTES} bytes. Pass ids, not content.")
        attempt = current_attempt.get()
        return attempt.results.vetted(text, f"The call of task {self.name!r}") if attempt else text


def _refuse_other_keys(node: object) -> None:
    """JSON would turn them into strings without a word."""
    if isinstance(node, dict):
        if not all(isinstance(key, str) for key in node):
            raise TypeError("the keys of a dict must be strings")
        node = list(node.values())
    for item in node if isinstance(node, list | tuple) else ():
        _refuse_other_keys(item)


def _queue(runtime: Runtime) -> TaskQueue:
    if runtime.store.tasks is None:
        raise UsageError("This task belongs to the Idempotency of another app's database.")
    return runtime.store.tasks
