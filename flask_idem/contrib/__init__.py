"""Thin shells for other extensions."""
