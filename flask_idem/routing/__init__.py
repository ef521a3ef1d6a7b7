"""Which routes are guarded, where their gates are, and a guarded request's way through Flask."""
