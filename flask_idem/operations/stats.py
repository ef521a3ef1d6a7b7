"""Counts the records, the cases and the tasks."""

from collections.abc import Collection
from typing import NamedTuple

from ..lifecycle.runtime import Runtime
from ..storage.records import CaseKind
from ..tasks.runs import route_of


class Group(NamedTuple):
    """Counts the cases or the tasks of one kind and route."""

    kind: str
    route: str
    count: int  # type: ignore[assignment]
    #: How long the oldest case has been open, or how long the most delayed task has been due.
    oldest_seconds: int


class Census(NamedTuple):
    """The open cases and the unfinished tasks, counted in groups."""

    cases: list[Group]
    #: Their kinds are ``waiting``, ``retrying`` and ``overdue``.
    tasks: list[Group]


def census(runtime: Runtime) -> Census:
    """Count the cases and the tasks by kind and route. This reads no record that expires."""
    store = runtime.store
    cases = [
        Group(CaseKind(kind).label, route, count, _seconds(age_ms))
        for kind, route, count, age_ms in store.cases.census()
    ]
    tasks = [
        Group(row.kind, route_of(row.name), row.tasks, _seconds(row.late_ms))
        for row in (store.tasks.census() if store.tasks else ())
    ]
    return Census(sorted(cases), sorted(tasks))


def stats(runtime: Runtime, known_tasks: Collection[str]) -> dict[str, int | None]:
    inventory, queue = runtime.store.inventory, runtime.store.tasks
    cases, tasks = census(runtime)
    known_routes = set(map(route_of, known_tasks))
    ages = [inventory.age_of_oldest_unsettled(), queue.age_of_oldest() if queue else None]
    oldest = max((age for age in ages if age is not None), default=None)
    return {
        **inventory.counts(),
        "cases": sum(group.count for group in cases),
        "waiting_tasks": sum(group.count for group in tasks),
        "retrying_tasks": sum(group.count for group in tasks if group.kind == "retrying"),
        "overdue_tasks": sum(group.count for group in tasks if group.kind == "overdue"),
        "unknown_tasks": sum(group.count for group in tasks if group.route not in known_routes),
        "oldest_unfinished_seconds": None if oldest is None else _seconds(oldest),
    }


def _seconds(milliseconds: int) -> int:
    return max(int(milliseconds) // 1000, 0)
