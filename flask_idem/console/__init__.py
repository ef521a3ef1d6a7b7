"""Provides the operator's web console: server-rendered pages that call the public API."""
