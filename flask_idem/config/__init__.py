"""Declares and validates the settings and options, and combines them into a route's terms."""
