"""Decides which routes are guarded and where their gates are, and takes requests through Flask."""
