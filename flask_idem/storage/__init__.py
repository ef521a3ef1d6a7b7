"""Holds our tables, the statements on them and the formats of their rows. It knows no Flask."""
