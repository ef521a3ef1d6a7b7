"""Renews leases, stores late outcomes, sweeps and runs tasks, all in the background."""
