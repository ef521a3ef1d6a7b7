"""What a view does after its commit, which ``atomic=True`` would put before the real one."""

import inspect
import os
import queue
import socket
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any
from unittest.mock import NonCallableMock

from ..commits.authors import Author
from ..lifecycle.context import current_watch
from ..lifecycle.steps import Steps
from .stacks import callers, frames_from, is_in, is_under, place_of

#: The methods through which Python reaches another thread, process or machine.
_METHODS: dict[str, tuple[type | tuple[type, ...], str]] = {
    **dict.fromkeys(("send", "sendall", "sendto", "sendmsg"), (socket.socket, "sends on a socket")),
    **dict.fromkeys(("put", "put_nowait"), ((queue.Queue, queue.SimpleQueue), "puts on a queue")),
    "start": (threading.Thread, "starts a thread"),
    "notify": (threading.Condition, "wakes a thread"),
    "__init__": (subprocess.Popen, "starts a process"),
}
#: The functions that do the same, or give up a lock on a file.
_FUNCTIONS = {
    **{(os.name, name): "starts a process" for name in ("system", "fork", "posix_spawn")},
    (os.name, "kill"): "signals a process",
    **{("fcntl", name): "locks or unlocks a file" for name in ("flock", "lockf")},
}
_ACQUIRING, _RELEASING = ("acquire", "__enter__"), ("release", "__exit__")
_NAMES = frozenset({*_METHODS, *(name for _, name in _FUNCTIONS), *_ACQUIRING, *_RELEASING})
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

#: Beneath these run steps, ``on_commit`` functions and our own commits, which stay where they are.
_ATTEMPT = "flask_idem.lifecycle"
#: Nothing beneath these is the view's. ``atomic=True`` defers SQLAlchemy's ``after_commit`` too.
_BYSTANDERS = (_ATTEMPT, "flask_idem.commits", "sqlalchemy", "logging", "importlib")

current_aftermath: ContextVar["Aftermath | None"] = ContextVar("aftermath", default=None)


class Aftermath:
    """Follows one request's calls with a profile function, which sees built-in ones too.

    Audit hooks would be cheaper, but they tell of no lock, queue or send on an open socket.
    """

    def __init__(self) -> None:
        #: Whether the view has itself committed a write, outside any step.
        self.has_committed = False
        #: Where each thing was first done.
        self.effects: dict[str, str] = {}
        #: Where a mock was first called, which may stand for any of those things, or for none.
        self.mock_call: str | None = None
        #: Whether the calls were followed. A thread has room for only one profiler.
        self.is_followed = False
        self._is_over = False
        self._thread = threading.get_ident()
        #: The line at which each frame stood at the last commit.
        self._lines: dict[FrameType, int] = {}
        #: How often each lock has been taken since then.
        self._taken: Counter[int] = Counter()

    @contextmanager
    def following(self) -> Iterator[None]:
        token = current_aftermath.set(self)
        self.is_followed = sys.getprofile() is None
        self.follow_this_thread()
        try:
            yield
        finally:
            if self.is_followed:
                sys.setprofile(None)
            self._is_over = True
            self._lines.clear()
            current_aftermath.reset(token)

    def follow_this_thread(self) -> None:
        """An async view has a thread of its own."""
        if self.is_followed and sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def note(self, effect: str, frame: FrameType) -> None:
        frames = callers(frame)
        # asgiref's threads and sockets are how Flask runs an async view.
        if frames and not is_in(frames[0], "asgiref") and not is_under(frame, *_BYSTANDERS):
            place = place_of(frames)
            if place not in self.effects.values():  # A queue's put() goes on to wake a thread.
                self.effects.setdefault(effect, place)

    def _on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if self._is_over:
            sys.setprofile(None)
        elif event == "return":
            if frame.f_code.co_name == "commit":
                self._on_commit(frame)
        elif not self.has_committed:
            return
        elif event == "call":
            self._on_call(frame)
        elif event == "c_call" and called.__name__ in _NAMES and is_in_view():
            if effect := _FUNCTIONS.get((called.__module__, called.__name__)):
                self.note(effect, frame)
            elif called.__name__ == "__exit__" and "__exit__" not in frame.f_code.co_names:
                self._on_end_of_with(called.__self__, frame)
            else:
                self._on_method(called.__self__, called.__name__, frame)

    def _on_commit(self, frame: FrameType) -> None:
        watch = current_watch()
        if watch and is_in_view() and watch.writes.are_committed and not is_under(frame, _ATTEMPT):
            self.has_committed = True
            frames = *frames_from(frame), *frames_from(sys._current_frames()[self._thread])
            self._lines = {caller: caller.f_lineno for caller in frames}
            self._taken.clear()

    def _on_call(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if code.co_flags & _RESUMABLE:
            self._lines.setdefault(frame, frame.f_lineno)  # It was waiting there at the commit.
        is_of_note = code.co_name in _NAMES or code.co_name == "__call__"
        if not ((is_of_note or code is Steps.run.__code__) and caller and is_in_view()):
            return
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if code is Steps.run.__code__:
            self.effects.setdefault("runs a step", place_of(callers(caller)))
        elif not issubclass(type(owner), NonCallableMock):
            self._on_method(owner, code.co_name, caller)
        elif code.co_name == "__call__" and not is_under(caller, *_BYSTANDERS):
            self.mock_call = self.mock_call or place_of(callers(caller))

    def _on_method(self, owner: object, name: str, frame: FrameType) -> None:
        if name in _METHODS:
            kinds, effect = _METHODS[name]
            if issubclass(type(owner), kinds):  # isinstance() would wake a lazy proxy.
                self.note(effect, frame)
        elif name in _ACQUIRING and _is_lock(owner):
            self._taken[id(owner)] += 1
        elif name in _RELEASING and _is_lock(owner):
            # Caches and pools take locks all the time. Only one that spans the commit matters.
            if self._taken[id(owner)]:
                self._taken[id(owner)] -= 1
            else:
                self.note("releases a lock", frame)

    def _on_end_of_with(self, manager: object, frame: FrameType) -> None:
        """No event tells of a built-in lock's ``__enter__``, but its line is known at the exit."""
        if _is_lock(manager) and frame.f_lineno <= self._lines.get(frame, 0):
            self.note("releases a lock", frame)


def is_in_view() -> bool:
    """As the watch sees it, so with its decorators, and without ``outside_transaction()``."""
    watch = current_watch()
    return watch is not None and watch.writes.authors.of_statement() is Author.VIEW


def _is_lock(candidate: object) -> bool:
    return hasattr(type(candidate), "acquire") and hasattr(type(candidate), "release")
