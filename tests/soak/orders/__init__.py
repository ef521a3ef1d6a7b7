"""The soak of work that must finish: orders with a deferred task, and payouts that are a task."""
