"""A task's function and options, as a worker needs them."""

import inspect
import json
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from flask import current_app

from ..config.options import Options, TaskOptions, check_against
from ..config.terms import Terms
from ..errors import UsageError
from ..lifecycle.attempt import Attempt
from ..lifecycle.runtime import Runtime
from ..lifecycle.steps import TaskHandoff


class Definition:
    def __init__(self, function: Callable[..., Any], options: TaskOptions) -> None:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise UsageError("@idem.task takes a function, and options by keyword.")
        check_against(TaskOptions, options)
        self.function = function
        self.name = options.get("name", function.__name__)
        self.retries = options.get("retries", 20)
        self.backoff = options.get("backoff", timedelta(seconds=1))
        self._options = Options(commit=True)
        if "atomic" in options:
            self._options["atomic"] = options["atomic"]

    def terms(self, runtime: Runtime) -> Terms:
        return Terms(self._options, runtime.settings)

    def call(self, arguments: str) -> Any:
        """The first run gets its arguments back from their JSON too, so all runs see the same."""
        args, kwargs = json.loads(arguments)
        return current_app.ensure_sync(self.function)(*args, **kwargs)

    def run_in(self, attempt: Attempt, arguments: str, handoff: TaskHandoff | None) -> Any:
        steps = attempt.steps
        was_in_task, steps.is_in_task = steps.is_in_task, True
        try:
            return steps.run_task(self.name, partial(self.call, arguments), handoff)
        finally:
            steps.is_in_task = was_in_task
