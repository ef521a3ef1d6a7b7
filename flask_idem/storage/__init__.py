"""Our tables, the statements on them and the formats of what they hold. It knows no Flask."""
