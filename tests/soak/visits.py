"""When each request reached the guard, and began and left its view, as its worker saw it."""

import json
import os
import time
from collections import defaultdict
from typing import NamedTuple

NEVER = float("inf")


class Visit(NamedTuple):
    """Times are by the monotonic clock, which every process on the machine shares."""

    key: str
    request: str
    server: int  # the process id of its gunicorn
    worker: int
    arrived_at: float
    began_at: float = NEVER
    ended_at: float = NEVER

    @property
    def has_run(self):
        return self.began_at != NEVER


def note(path, key, request, moment):
    """One appended write, which no kill can tear."""
    who = {"key": key, "request": request, "server": os.getppid(), "worker": os.getpid()}
    with open(path, "a") as file:
        file.write(json.dumps({**who, moment: time.monotonic()}) + "\n")


def read_visits(path):
    """By key, in order of arrival."""
    by_request, by_key = defaultdict(dict), defaultdict(list)
    for fields in map(json.loads, path.read_text().splitlines()):
        by_request[fields["request"]] |= fields
    for fields in by_request.values():
        by_key[fields["key"]].append(Visit(**fields))
    return by_key
