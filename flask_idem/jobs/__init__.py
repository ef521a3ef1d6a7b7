"""Work in the background: renewing leases, storing late outcomes and sweeping."""
