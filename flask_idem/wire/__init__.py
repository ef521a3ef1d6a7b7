"""Reads requests and writes responses. Nothing here runs SQL."""
