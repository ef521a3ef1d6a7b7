"""Makes sure that a task's name stands for one function in each app."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from ..errors import UsageError
from .definition import Definition

_TWO_TASKS = "Two tasks are named {!r}. Give each its own name=, as a factory of tasks must."


class Registry:
    """Holds the tasks that have been declared on one extension.

    Two closures of one function may be declared under one name. If an app was set up between the
    two, an app factory has declared the same task for its next app. Otherwise they are different
    tasks, and the second is refused.
    """

    def __init__(self) -> None:
        self.latest: dict[str, Definition] = {}
        #: How many apps have been set up, and how many had been at each name's last declaration.
        self.apps = 0
        self._apps_at: dict[str, int] = {}
        #: The names that were first declared before any app was set up. A factory's declaration of
        #: such a name is for the app that comes next, and of any other for the app that came last.
        self._early: set[str] = set()
        self._by_number: WeakValueDictionary[int, AppTasks] = WeakValueDictionary()

    def declare(self, task: Definition) -> None:
        if known := self.latest.get(task.name):
            is_for_another_app = self._apps_at[task.name] < self.apps
            is_repeated = is_for_another_app and _code(known.function) == _code(task.function)
            if not (is_repeated or _are_alike(known.function, task.function, set())):
                raise UsageError(_TWO_TASKS.format(task.name))
        self.latest[task.name], self._apps_at[task.name] = task, self.apps
        if not self.apps:
            self._early.add(task.name)
        elif task.name not in self._early and (newest := self._by_number.get(self.apps)):
            newest.declared[task.name] = task

    def add_app(self, tasks: "AppTasks") -> int:
        """Give a new app the tasks that were declared for it, and return its number."""
        self.apps += 1
        self._by_number[self.apps] = tasks
        tasks.declared.update((name, self.latest[name]) for name in self._early)
        return self.apps


class AppTasks:
    """Finds one app's task by name.

    It prefers the task that the app has used, then the one that was declared for the app, and then
    the latest that was declared.
    """

    def __init__(self, registry: Registry) -> None:
        self.names = registry.latest.keys()
        self._registry = registry
        self.declared: dict[str, Definition] = {}
        self._number = registry.add_app(self)
        self._used: dict[str, Definition] = {}

    def get(self, name: str) -> Definition | None:
        return self._used.get(name) or self.declared.get(name) or self._registry.latest.get(name)

    def use(self, task: Definition) -> None:
        """Have this app run ``task`` for its name, or raise if a worker would run another."""
        if self._used.get(task.name) is task:
            return
        if task.name not in self.names:
            raise UsageError(f"Task {task.name!r} belongs to the Idempotency of another app.")
        # A later declaration may be a later app's. With no later app, it is this one's.
        is_newest_app = self._number == self._registry.apps
        other = self._used.get(task.name) or (is_newest_app and self._registry.latest[task.name])
        if other and not _are_alike(other.function, task.function, set()):
            raise UsageError(_TWO_TASKS.format(task.name))
        self._used[task.name] = task


def _code(function: Callable[..., Any]) -> object:
    code = inspect.unwrap(function).__code__
    return code, code.co_filename  # Code objects are equal whatever their files.


def _are_alike(one: Any, other: Any, seen: set[int]) -> bool:
    """Tell whether two functions have the same code, defaults and closed-over values."""
    if one is other or id(one) in seen:
        return True
    if not (inspect.isfunction(one) and inspect.isfunction(other)):
        with suppress(Exception):
            return type(one) is type(other) and bool(one == other)
        return False
    seen.add(id(one))
    ours, theirs = _captured(one), _captured(other)
    is_same_code = (
        one.__code__ == other.__code__ and _code(one) == _code(other) and len(ours) == len(theirs)
    )
    return is_same_code and all(_are_alike(a, b, seen) for a, b in zip(ours, theirs, strict=True))


def _captured(function: Any) -> list[object]:
    """List a function's defaults and closed-over values."""
    captured = [*(function.__defaults__ or ()), function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is the task's own name, which is not yet assigned.
            captured.append(cell.cell_contents)
    return captured
