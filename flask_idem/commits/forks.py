"""Counts forks, so that a child process can tell that the attempt it inherited is not its own.

``os.getpid()`` would tell too, at the cost of a system call for each statement and event.
"""

import os

#: How many forks lie between this process and the one that imported this module.
depth = 0


def _count_fork() -> None:
    global depth
    depth += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)
