"""Implements what an operator can look up and change. The commands and the console call this."""
