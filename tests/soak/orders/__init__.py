"""The soak of work that must finish: deferred tasks, keyed tasks, payouts and their refunds."""
