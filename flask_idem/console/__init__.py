"""Provides the operator's web console: server-rendered pages with no JavaScript."""
