"""How a task that was called directly appears among its caller's steps."""

import json
from typing import Any, NamedTuple

from ..storage.records import State
from . import values

_PREFIX = "@idem.task "


class TaskResult(NamedTuple):
    #: Its text.
    result: str
    #: The steps that ran inside it, which a retry passes by skipping the task.
    steps: list[str]

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "TaskResult":
        return cls(*json.loads(text))


def task_step(task: str) -> str:
    return _PREFIX + task


def task_results(steps: dict[str, str]) -> dict[str, TaskResult]:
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
    finished = {
        name
        for task, done in task_results(steps).items()
        for name in (task_step(task), *done.steps)
    }
    return State.FINISHED if finished >= steps.keys() else State.STEPS
