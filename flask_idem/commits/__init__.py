"""Watching what an attempt writes. `real` and `held` are the two ways of committing it."""
