"""Tells for which thread the running code works. Async code works for the thread that awaits it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_owners: dict[object, object] = {}


def current_thread() -> object:
    """Identify the running thread. One of gevent's greenlets counts as a thread, patched or not."""
    if kind := getattr(sys.modules.get("gevent"), "Greenlet", None):  # It may be half imported.
        greenlet = sys.modules["greenlet"].getcurrent()
        if isinstance(greenlet, kind):
            return greenlet
    return threading.get_ident()


def owning_thread() -> object:
    thread = current_thread()
    return _owners.get(thread, thread)


@contextmanager
def working_for(owner: object) -> Iterator[None]:
    thread, earlier = current_thread(), owning_thread()
    _owners[thread] = _owners.get(owner, owner)
    try:
        yield
    finally:
        _owners[thread] = earlier
        if earlier == thread:
            del _owners[thread]
