"""The tables, all SQL and the deferred transaction. Nothing here imports Flask."""
