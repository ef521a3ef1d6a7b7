"""Defines ``Task``, which is what ``@idem.task`` returns."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, cast

from flask import current_app

from ..config.options import MILLISECOND, TaskOptions, UsingOptions, check_against, check_storable
from ..errors import UsageError
from ..lifecycle import facts
from ..lifecycle.context import running_attempt
from ..lifecycle.runtime import current_runtime
from ..storage import identity
from ..storage.records import Call, TaskKey
from .calls import call_with_key, call_without_key
from .deferral import defer
from .definition import Definition
from .outbox import outbox_of

P = ParamSpec("P")
R = TypeVar("R")


class Task(Definition, Generic[P, R]):
    """A function that is retried until it finishes or gives up, whatever crashes.

    Declare one with ``@idem.task``, and then defer it or call it. Each run is an attempt, so it can
    use steps and derived keys. Its arguments and its result are JSON, ``Decimal``, ``UUID``,
    ``date`` and ``datetime`` values.

    :param function: The function to run.
    :param options: The options of ``Idempotency.task``.
    """

    def __init__(self, function: Callable[P, R], options: TaskOptions) -> None:
        update_wrapper(self, function)
        super().__init__(function, options)

    def defer(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Have a worker run the task after the current transaction commits, and only if it does.

        :param args: The function's positional arguments.
        :param kwargs: The function's keyword arguments.
        """
        self.using().defer(*args, **kwargs)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the task now, commit its writes and return its result.

        If a view with a key calls it and stops part way, a worker finishes it.

        :param args: The function's positional arguments.
        :param kwargs: The function's keyword arguments.
        """
        return cast(R, self.using()(*args, **kwargs))

    def using(self, **options: Unpack[UsingOptions]) -> "PreparedTask[P, R]":
        """Return the task with options, to defer or to call.

        :param key: The task takes effect once for its name and this key, whoever asks. Other
            arguments under a known key raise the policy's ``reused`` error.
        :param retention: How long the key is kept once the task has finished. The default is for
            ever.
        :param delay: A deferred task does not start before this has passed.
        :param caller: Whose the task is, for its case and for ``erase``. The default is the current
            attempt's caller. It is no part of the key.
        :param session: The session with whose commit a task is deferred. The default is
            ``idem.session``.
        """
        return PreparedTask(self, options)


class PreparedTask(Generic[P, R]):
    """A task with options, which ``Task.using`` returns. Defer it or call it.

    :param task: The task.
    :param options: The options of ``Task.using``.
    """

    def __init__(self, task: Definition, options: UsingOptions) -> None:
        check_against(UsingOptions, options)
        if "retention" in options and "key" not in options:
            raise UsageError("retention= says how long a key is kept, so it needs key=.")
        self._task = task
        self._options = options
        self._key = _parts(options["key"], "A task's key") if "key" in options else None
        self._caller = _parts(options["caller"], "A caller") if "caller" in options else None
        check_storable("".join(self._caller or ()), "A caller")

    def defer(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Have a worker run the task after the current transaction commits, and only if it does.

        If its key is already known with the same arguments, this does nothing.

        :param args: The function's positional arguments.
        :param kwargs: The function's keyword arguments.
        """
        task_id, call = self._prepare(args, kwargs, is_called=False)
        runtime, delay = current_runtime(), self._options.get("delay", timedelta(0))
        session = runtime.sessions.chosen(self._options.get("session"))
        defer(runtime, session, self._task.name, task_id, call, -(-delay // MILLISECOND))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R | None:
        """Run the task now, commit its writes and return its result.

        With a key, the session must have no uncommitted changes. A repeat of the key resumes the
        task or returns its first result, which is ``None`` if a deferred run finished it. If the
        task is still running or is a case, the repeat raises an ``IdempotencyError``.

        :param args: The function's positional arguments.
        :param kwargs: The function's keyword arguments.
        """
        if "delay" in self._options:
            raise UsageError(f"A call runs at once. To delay task {self._task.name!r}, defer it.")
        if self._options.get("session") is not None:
            raise UsageError("A call runs in idem.session. Only defer() takes session=.")
        attempt = running_attempt()
        with attempt.steps.calling_a_task() if attempt else nullcontext():
            task_id, call = self._prepare(args, kwargs, is_called=True)
            if call.key:
                return cast(R | None, call_with_key(current_runtime(), self._task, task_id, call))
            return cast(R, call_without_key(current_runtime(), self._task, call))

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_called: bool
    ) -> tuple[bytes, Call]:
        task, attempt, caller = self._task, running_attempt(), self._caller
        arguments = task.encode(args, kwargs)
        tasks = outbox_of(current_app).tasks
        for each in filter(None, (task, task.on_give_up)):
            tasks.use(each)
        if attempt:
            attempt.results.vetted(arguments, f"The call of task {task.name!r}")
        if caller is None:
            caller = attempt.operation.caller if attempt and attempt.operation else ()
        known = facts.gather(attempt.results.secrets if attempt else ())
        if self._key is None:
            return os.urandom(identity.ID_BYTES), Call(arguments, caller=caller, facts=known)
        task_id, retention = identity.task_id(task.name, self._key), self._options.get("retention")
        retention_ms = None if retention is None else retention // MILLISECOND
        key = TaskKey(task.fingerprint(task_id, arguments), retention_ms, is_called)
        return task_id, Call(arguments, caller=caller, key=key, facts=known)


def _parts(value: object, what: str) -> tuple[str, ...]:
    parts = identity.as_parts(value, what)
    if not (parts and all(parts)):
        raise UsageError(f"{what} must not be empty, or have an empty part.")
    return parts
