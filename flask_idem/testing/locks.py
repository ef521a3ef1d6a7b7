"""Detects locks that an ``atomic=True`` view releases before its real commit."""

import gc
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

from ..commits.enclosure import EnclosedHold
from ..commits.hold import Hold
from .send import current_send
from .write_log import WriteLog

_Spy = Callable[..., None] | None

_BUILT_IN = type(threading.Lock()), type(threading.RLock())
_UNLOCK = re.compile(r"\b(?:pg_advisory_unlock\w*|release_lock|release_all_locks)\s*\(", re.I)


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
        spies = [_spying(WriteLog, "before_cursor_execute", self._on_statement)]
        for kind in (Hold, EnclosedHold):
            spies.append(_spying(kind, "takes_commit", after=self._on_commit))
            spies.append(_spying(kind, "commit", self._on_real_commit))
        if fcntl := sys.modules.get("fcntl"):
            spies += (_spying(fcntl, name, self._on_file_lock) for name in ("flock", "lockf"))
        with ExitStack() as exits:
            for spy in spies:
                exits.enter_context(spy)
            yield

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

    def _on_statement(self, _log: Any, _connection: Any, _cursor: Any, sql: str, *_: Any) -> None:
        if self._is_holding and _UNLOCK.search(sql):
            self.released.add("an advisory lock")


def _spying(owner: object, name: str, before: _Spy = None, after: _Spy = None) -> Any:
    """Patch a function to call ``before`` and ``after`` when the watched request calls it."""
    function = getattr(owner, name)

    def spy(*arguments: Any, **options: Any) -> Any:
        if before and current_send.get():
            before(*arguments)
        result = function(*arguments, **options)
        if after and current_send.get():
            after(result, *arguments)
        return result

    return patch.object(owner, name, spy)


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
