"""Declares, defers, calls and runs tasks, which are retried until they finish."""
