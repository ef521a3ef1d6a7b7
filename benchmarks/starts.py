"""The times at which tasks started, by a clock that all processes share."""

import time
from pathlib import Path


def note_start(path):
    with open(path, "ab", buffering=0) as file:
        file.write(time.monotonic_ns().to_bytes(8))


def count_starts(path):
    return Path(path).stat().st_size // 8


def read_starts(path):
    """In seconds, earliest first."""
    data = Path(path).read_bytes()
    return sorted(int.from_bytes(data[at : at + 8]) / 1e9 for at in range(0, len(data), 8))
