"""``@idem.task``: a function that is seen through to its end."""

import inspect
import json
import os
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Generic, ParamSpec

from ..commits.sessions import DEFERRED_TASKS, WRITTEN_DATABASES
from ..config.options import TaskOptions
from ..errors import UsageError
from ..lifecycle.attempt import Attempt
from ..lifecycle.context import acting_for, running_attempt
from ..lifecycle.runtime import Runtime, current_runtime
from ..lifecycle.steps import TaskHandoff
from ..storage.identity import ID_BYTES
from ..storage.records import Call, Resumption
from ..storage.task_queue import TaskQueue
from .definition import Definition
from .runs import running

P = ParamSpec("P")

MAX_ARGUMENT_BYTES = 1024 * 1024


class Task(Definition, Generic[P]):
    """A function whose arguments and result are JSON. Each run of it is an attempt."""

    def __init__(self, function: Callable[P, Any], options: TaskOptions) -> None:
        update_wrapper(self, function)
        super().__init__(function, options)
        self._signature = inspect.signature(function)

    def defer(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Have it run after the current transaction commits, and not at all unless it does."""
        runtime = current_runtime()
        call, info = Call(self._encode(args, kwargs)), runtime.sessions.current().info
        written = {*info.get(WRITTEN_DATABASES, ())}
        self._enqueue(runtime, os.urandom(ID_BYTES), call, 0)
        info[WRITTEN_DATABASES] &= written  # The task's row is not one of the writes that it needs.
        info.setdefault(DEFERRED_TASKS, []).append(self.name)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Run it now, and commit what it leaves. In a keyed view, we finish it if nobody does."""
        runtime, arguments = current_runtime(), self._encode(args, kwargs)
        if attempt := running_attempt():
            with acting_for(attempt):
                return self.run_in(attempt, arguments, self._handoff(runtime, attempt, arguments))
        with running(runtime, self.terms(runtime), None) as attempt:
            return self.run_in(attempt, arguments, None)

    def _handoff(self, runtime: Runtime, attempt: Attempt, arguments: str) -> TaskHandoff | None:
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

        return TaskHandoff(arrange, call_off)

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
        attempt = running_attempt()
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
