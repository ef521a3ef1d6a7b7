"""Instructions in one request to a route that is not guarded, with and without the extension.

Callgrind counts them in the request's thread, so the load on the machine does not matter. The time
spent waiting for PostgreSQL is left out, and with it the gaps would be smaller.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

from benchmarks import counted
from benchmarks.client import WrongResult, expect
from benchmarks.counted import BLOCK, BLOCKS, GUARDS, MARKER, ROUTES, WITHOUT
from benchmarks.report import print_table
from tests.support.databases import PostgreSQL
from tests.support.servers import PROJECT


def run(quick):
    # The layout of its dictionaries moves a process's counts a little, so take several.
    seeds = range(1 if quick else 2)
    with PostgreSQL() as server, ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {
            (name, seed): pool.submit(count, server.url(server.create_database()), name, seed)
            for name, seed in product(GUARDS, seeds)
        }
        counts = {
            (route, name): [runs[name, seed].result()[route] for seed in seeds]
            for route, name in product(ROUTES, GUARDS)
        }
    print_table(
        [
            {
                "Route": route,
                "App": name,
                "Instructions": f"{mean(found):,.0f}",
                "Gap": f"{mean(found) / mean(counts[route, WITHOUT]) - 1:+.1%}",
                "Between processes": f"{max(found) / min(found) - 1:.1%}",
            }
            for (route, name), found in counts.items()
        ]
    )


def count(url, name, seed):
    """Map each route to its instructions for one request."""
    with TemporaryDirectory() as directory:
        command = [
            *("valgrind", "--tool=callgrind", "--instr-atstart=no", "--separate-threads=yes"),
            *(f"--dump-before={MARKER}", f"--callgrind-out-file={directory}/part"),
            *(sys.executable, "-m", counted.__name__, url, name),
        ]
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        done = subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise WrongResult(done.stderr[-4000:])
        # Those of the first thread. The first of them ends where the first block begins.
        parts = list(Path(directory).glob("part.*-01"))
        expect("callgrind's dumps", len(parts), len(ROUTES) * BLOCKS + 1)
        blocks = (instructions(Path(directory, f"part.{n + 1}-01")) for n in range(1, len(parts)))
        return {route: median(next(blocks) for _ in range(BLOCKS)) / BLOCK for route in ROUTES}


def instructions(part):
    return int(re.search(r"^totals: (\d+)", part.read_text(), re.MULTILINE)[1])
