"""Work in the background: renewing leases, storing late outcomes, sweeping and running tasks."""
