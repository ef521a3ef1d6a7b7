"""Detects locks that an ``atomic=True`` view releases before its real commit."""

import gc
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any
from unittest.mock import patch

import sqlalchemy as sa

from ..commits.enclosure import EnclosedHold
from ..commits.hold import Hold

_BUILT_IN = type(threading.Lock()), type(threading.RLock())
_UNLOCK = re.compile(r"\b(?:pg_advisory_unlock\w*|release_lock|release_all_locks)\s*\(", re.I)

_current: ContextVar["LockCheck | None"] = ContextVar("lock_check", default=None)


class LockCheck:
    """Finds locks that are held at the view's ``commit()`` but free at the real commit.

    Lock objects are found through the garbage collector, and asked for their state. File locks and
    a database's advisory locks have no object, so the calls that release them are watched.
    """

    def __init__(self) -> None:
        #: A description of each lock that was released too early.
        self.released: set[str] = set()
        # Threads create built-in locks of their own to wait on. To leave those out, consider only
        # the built-in locks that exist and are free before the request.
        self._free = {k for k in _find_locks() if type(k) in _BUILT_IN and not _is_locked(k)}
        self._is_holding = False
        self._locked_at_commit: list[object] = []
        self._files: set[int] = set()
        self._files_at_commit: set[int] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the commits and the locks of requests that are sent inside the block."""
        _listen()
        with ExitStack() as exits:
            exits.callback(_current.reset, _current.set(self))
            for kind in (Hold, EnclosedHold):
                exits.enter_context(self._spying(kind, "takes_commit", after=self._on_commit))
                exits.enter_context(self._spying(kind, "commit", before=self._on_real_commit))
            if fcntl := sys.modules.get("fcntl"):
                for name in ("flock", "lockf"):
                    exits.enter_context(self._spying(fcntl, name, before=self._on_file_lock))
            yield

    def _spying(
        self,
        owner: object,
        name: str,
        before: Callable[..., None] | None = None,
        after: Callable[..., None] | None = None,
    ) -> Any:
        """Patch a function to call ``before`` and ``after`` when the watched request calls it."""
        function = getattr(owner, name)

        def spy(*arguments: Any, **options: Any) -> Any:
            if before and _current.get() is self:
                before(*arguments)
            result = function(*arguments, **options)
            if after and _current.get() is self:
                after(result, *arguments)
            return result

        return patch.object(owner, name, spy)

    def _on_commit(self, is_taken: bool, hold: Hold, *_: object) -> None:
        if is_taken and hold.is_holding:
            self._is_holding = True
            self._files_at_commit |= self._files
            shared = (k for k in _find_locks() if type(k) not in _BUILT_IN or k in self._free)
            self._locked_at_commit += filter(_is_locked, shared)

    def _on_real_commit(self, *_: object) -> None:
        for lock in self._locked_at_commit:
            if not _is_locked(lock):
                module = "threading" if type(lock) in _BUILT_IN else type(lock).__module__
                self.released.add(f"a {module} lock")
        self._is_holding, self._locked_at_commit, self._files_at_commit = False, [], set()

    def _on_file_lock(self, file: Any, operation: int, *_: object) -> None:
        descriptor = file if isinstance(file, int) else file.fileno()
        if operation != sys.modules["fcntl"].LOCK_UN:
            self._files.add(descriptor)
            return
        self._files.discard(descriptor)
        if descriptor in self._files_at_commit:
            self.released.add("a file lock")

    def on_statement(self, sql: str) -> None:
        if self._is_holding and _UNLOCK.search(sql):
            self.released.add("an advisory lock")


def _find_locks() -> list[object]:
    objects = gc.get_objects()
    kinds = set(filter(_is_lock_type, set(map(type, objects))))
    return [candidate for candidate in objects if type(candidate) in kinds]


def _is_lock_type(kind: type) -> bool:
    # hasattr() would run the code of a metaclass that makes up attributes.
    names = ("acquire", "release", "locked")
    return kind in _BUILT_IN or all(any(n in vars(base) for base in kind.__mro__) for n in names)


def _is_locked(lock: Any) -> bool:
    if type(lock) in _BUILT_IN:
        return repr(lock).startswith("<locked")  # An RLock has no locked() before Python 3.14.
    with suppress(Exception):  # It may be left over from a test whose server has gone.
        return lock.locked() is True
    return False


@cache
def _listen() -> None:
    """Add the statement listener once and for good. Removing one is not safe among threads."""

    @sa.event.listens_for(sa.Engine, "before_cursor_execute")
    def on_statement(_connection: object, _cursor: object, sql: str, *_: object) -> None:
        if check := _current.get():
            check.on_statement(sql)
