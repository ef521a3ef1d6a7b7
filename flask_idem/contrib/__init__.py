"""Integrates with other Flask extensions."""
