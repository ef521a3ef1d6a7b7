"""One module for each section of the benchmark. Its docstring heads what its `run` prints."""

import sys
import time
from importlib import import_module


def run_section(name, quick):
    section = import_module(f"{__name__}.{name.replace('-', '_')}")
    print(f"## {name}\n\n{section.__doc__.strip()}\n")
    started = time.monotonic()
    section.run(quick)
    print(f"({name} took {time.monotonic() - started:.0f} s)\n", file=sys.stderr)
