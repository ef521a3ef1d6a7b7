"""The canonical text of JSON: no white space, one way to escape, and members in order."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from io import BytesIO
from typing import Any

from .exact_json import canonical, decode, dumps, loads
from .json_pieces import EARLIER, MORE, PIECE_BYTES
from .paths import Paths


def of_whole(data: bytes, ignore: Paths) -> bytes:
    document = loads(data)
    if ignore:
        ignore.remove_from(document)
    return canonical(document)


def of_pieces(pieces: Iterator[memoryview], ignore: Paths) -> bytes:
    """The same bytes, with only one piece parsed at a time."""
    root = _Array(ignore, "")
    documents = ([decode(piece)] for piece in pieces)
    root.add(next(documents))
    for document in documents:
        root.resume(document)
    _write(root.last, out := BytesIO())
    return out.getvalue()


class _Container(ABC):
    """An array or object at the end of a piece, where it may be broken off or hold a long string.

    Its own last value is kept as a string or as one of these, and all else as canonical text.
    """

    _broken_off: "_Container"

    def __init__(self, ignore: Paths, at: str) -> None:
        self._ignore, self._at = ignore, at

    @abstractmethod
    def add(self, node: Any) -> None: ...

    @abstractmethod
    def write(self, out: BytesIO) -> None: ...

    def resume(self, node: Any) -> None:
        if (earlier := node.pop(0 if type(node) is list else EARLIER)) is not None:
            self._broken_off.resume(earlier)
        self.add(node)

    def _keep(self, value: Any, at: str) -> "_Kept":
        if not isinstance(value, list | dict):
            return value if isinstance(value, str) else canonical(value)
        container: _Container = (_Array if type(value) is list else _Object)(self._ignore, at)
        if _is_broken_off(value):
            self._broken_off = container
        container.add(value)
        return container

    def _text(self, items: list[Any], at: str) -> bytes:
        if self._ignore:
            self._ignore.remove_from(items, at)
        return canonical(items)[1:-1]


_Kept = _Container | str | bytes


class _Array(_Container):
    def __init__(self, ignore: Paths, at: str) -> None:
        super().__init__(ignore, at)
        self._head = BytesIO()
        self.last: _Kept = b""

    def add(self, node: list[Any]) -> None:
        if _is_broken_off(node):
            node.pop()
        if not node:
            return
        *run, last = node
        if self.last != b"":
            _write(self.last, self._head)
            self._head.write(b",")
        if run:
            self._head.write(self._text(run, self._at) + b",")
        self.last = self._keep(last, self._at)

    def write(self, out: BytesIO) -> None:
        with self._head:
            out.writelines([b"[", self._head.getvalue()])
        _write(self.last, out)
        out.write(b"]")


class _Object(_Container):
    def __init__(self, ignore: Paths, at: str) -> None:
        super().__init__(ignore, at)
        self._members: dict[str, _Kept] = {}

    def add(self, node: dict[str, Any]) -> None:
        node.pop(MORE, None)
        members, ignore, last = self._members, self._ignore, next(reversed(node), None)
        for name, value in node.items():
            at = ignore.join(self._at, name) if ignore else ""
            # A repeated name keeps its first place, so the one that is broken off may be anywhere.
            is_at_end = name is last or _is_broken_off(value)
            members[name] = self._keep(value, at) if is_at_end else self._text([value], at)
            if at and at in ignore:
                del members[name]

    def write(self, out: BytesIO) -> None:
        out.write(b"{")
        for number, name in enumerate(sorted(self._members)):
            out.write(b"%b%b:" % (b"," if number else b"", dumps(name)))
            _write(self._members.pop(name), out)
        out.write(b"}")


def _write(kept: _Kept, out: BytesIO) -> None:
    if isinstance(kept, bytes):
        out.write(kept)
    elif isinstance(kept, str):
        out.write(b'"')
        # In slices, since encoding makes two more copies of a string that is not ASCII.
        for start in range(0, len(kept), PIECE_BYTES):
            out.write(dumps(kept[start : start + PIECE_BYTES])[1:-1])
        out.write(b'"')
    else:
        kept.write(out)


def _is_broken_off(node: Any) -> bool:
    return MORE in node if type(node) is dict else type(node) is list and node[-1:] == [MORE]
