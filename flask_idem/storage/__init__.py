"""The tables, the statements and the dialects. Nothing here imports Flask."""
