"""``pytest --idem-twice``."""
