"""Counting what is stored, and what is waiting."""

from collections.abc import Collection

from ..lifecycle.runtime import Runtime


def stats(runtime: Runtime, known_tasks: Collection[str]) -> dict[str, int | None]:
    inventory, queue = runtime.store.inventory, runtime.store.tasks
    names = queue.census() if queue else []
    ages = [inventory.age_of_oldest_unsettled(), *(row.age_ms for row in names)]
    oldest = max((age for age in ages if age is not None), default=None)
    return {
        **inventory.counts(),
        "cases": count_cases(runtime),
        "waiting_tasks": sum(row.waiting for row in names),
        "overdue_tasks": sum(row.overdue for row in names),
        "unknown_tasks": sum(row.waiting for row in names if row.name not in known_tasks),
        "oldest_unfinished_seconds": None if oldest is None else int(oldest) // 1000,
    }


def count_cases(runtime: Runtime) -> int:
    queue, resume_ms = runtime.store.tasks, int(runtime.settings.resume_seconds * 1000)
    return runtime.store.inventory.count_cases(resume_ms, queue.table if queue else None)


def count_waiting_tasks(runtime: Runtime) -> int:
    queue = runtime.store.tasks
    return sum(row.waiting for row in queue.census()) if queue else 0
