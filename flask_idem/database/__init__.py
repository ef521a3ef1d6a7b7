"""Runs SQL through the app's driver, on a pool of our own or the app's. It knows no table."""
