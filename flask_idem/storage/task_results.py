"""Records a task that was called directly as one of its caller's steps."""

import json
from typing import Any, NamedTuple

from . import values
from .records import State

_PREFIX = "@idem.task "


class TaskResult(NamedTuple):
    """What is stored for a task that has finished inside its caller's attempt."""

    #: The encoded result.
    result: str
    #: The steps that ran inside it, which count as reached when a retry skips the task.
    steps: list[str]

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "TaskResult":
        return cls(*json.loads(text))


def task_step(task: str) -> str:
    """Return the name of the step under which a task's result is stored."""
    return _PREFIX + task


def task_results(steps: dict[str, str]) -> dict[str, TaskResult]:
    """Return the results of the tasks among ``steps``, by task name."""
    return {
        name.removeprefix(_PREFIX): TaskResult.decode(text)
        for name, text in steps.items()
        if name.startswith(_PREFIX)
    }


def step_results(steps: dict[str, str]) -> dict[str, Any]:
    """Decode the result of each step, and of each task that counts as one."""
    texts = steps | {task_step(task): done.result for task, done in task_results(steps).items()}
    return {name: values.decode(text) for name, text in texts.items()}


def progress_state(steps: dict[str, str]) -> State:
    """Return ``FINISHED`` if every step belongs to a finished task, and otherwise ``STEPS``."""
    finished = {
        name
        for task, done in task_results(steps).items()
        for name in (task_step(task), *done.steps)
    }
    return State.FINISHED if finished >= steps.keys() else State.STEPS
