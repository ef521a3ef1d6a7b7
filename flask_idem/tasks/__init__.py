"""Work that must finish: tasks, the outbox that holds them, and one run of a task."""
