"""Tells for which thread the running code works. Async code works for the thread that awaits it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from sys import modules

_owners: dict[object, object] = {}


def current_thread() -> object:
    """Identify the running thread. One of gevent's greenlets counts as a thread, patched or not."""
    # It may be half imported.
    if "gevent" in modules and (kind := getattr(modules["gevent"], "Greenlet", None)):
        greenlet = modules["greenlet"].getcurrent()
        if isinstance(greenlet, kind):
            return greenlet
    return threading.get_ident()


def owning_thread() -> object:
    return _owners.get(thread := current_thread(), thread)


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
