"""The operator's console: a few server-rendered pages over the extension's own methods."""
