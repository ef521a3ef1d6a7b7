"""Measures flask_idem against its goals and its peers. Run `python -m benchmarks --help`."""
