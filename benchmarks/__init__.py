"""Measures flask_idem, alone and beside its peers. Run `python -m benchmarks --help`."""
