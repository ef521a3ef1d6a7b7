"""Computes the canonical text of a JSON body, so that equal documents get one fingerprint.

The canonical text has no white space, one way to escape each character, and members sorted by name.
Numbers keep their digits.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from io import BytesIO
from typing import Any

from .exact_json import canonical, decode, dumps, loads
from .json_pieces import EARLIER, MORE, PIECE_BYTES
from .paths import Paths


def of_whole(data: bytes, ignore: Paths) -> bytes:
    """Return the canonical text of ``data``, without the fields that ``ignore`` names."""
    document = loads(data)
    if ignore:
        ignore.remove_from(document)
    return canonical(document)


def of_pieces(pieces: Iterator[memoryview], ignore: Paths) -> bytes:
    """Return the same bytes as ``of_whole``, but parse only one piece at a time to save memory.

    The pieces come from ``json_pieces.pieces``.
    """
    root = _Array(ignore, "")
    documents = ([decode(piece)] for piece in pieces)
    root.add(next(documents))
    for document in documents:
        root.resume(document)
    _write(root.last, out := BytesIO())
    return out.getvalue()


class _Container(ABC):
    """Accumulates an array or an object that may continue in the next piece.

    Only its last value can be unfinished or be a very long string. So that value is held as another
    container or as a ``str``, and the others are converted to canonical text at once.
    """

    _continued_child: "_Container"

    def __init__(self, ignore: Paths, at: str) -> None:
        self._ignore, self._at = ignore, at

    @abstractmethod
    def add(self, node: Any) -> None:
        """Append the items or members of ``node``, this container's part of a piece."""

    @abstractmethod
    def write(self, out: BytesIO) -> None:
        """Write the canonical text. This frees the contents, so it works only once."""

    def resume(self, node: Any) -> None:
        """Add the next piece's part, whose first item continues the unfinished child, if any."""
        if (earlier := node.pop(0 if type(node) is list else EARLIER)) is not None:
            self._continued_child.resume(earlier)
        self.add(node)

    def _hold(self, value: Any, at: str) -> "_Value":
        """Convert a value that ends a piece to the form in which it is held until it is written."""
        if not isinstance(value, list | dict):
            return value if isinstance(value, str) else canonical(value)
        container: _Container = (_Array if type(value) is list else _Object)(self._ignore, at)
        if _continues(value):
            self._continued_child = container
        container.add(value)
        return container

    def _text(self, items: list[Any], at: str) -> bytes:
        """Return the canonical text of ``items``, separated by commas and with no brackets."""
        if self._ignore:
            self._ignore.remove_from(items, at)
        return canonical(items)[1:-1]


_Value = _Container | str | bytes


class _Array(_Container):
    """Collects the canonical text of an array, whose items keep their order."""

    def __init__(self, ignore: Paths, at: str) -> None:
        super().__init__(ignore, at)
        self._head = BytesIO()
        self.last: _Value = b""

    def add(self, node: list[Any]) -> None:
        if _continues(node):
            node.pop()
        if not node:
            return
        *run, last = node
        if self.last != b"":
            _write(self.last, self._head)
            self._head.write(b",")
        if run:
            self._head.write(self._text(run, self._at) + b",")
        self.last = self._hold(last, self._at)

    def write(self, out: BytesIO) -> None:
        with self._head:
            out.writelines([b"[", self._head.getvalue()])
        _write(self.last, out)
        out.write(b"]")


class _Object(_Container):
    """Collects the members of an object, to write them in the order of their names."""

    def __init__(self, ignore: Paths, at: str) -> None:
        super().__init__(ignore, at)
        self._members: dict[str, _Value] = {}

    def add(self, node: dict[str, Any]) -> None:
        node.pop(MORE, None)
        members, ignore, last = self._members, self._ignore, next(reversed(node), None)
        for name, value in node.items():
            at = ignore.join(self._at, name) if ignore else ""
            # A repeated name keeps its first position, so the unfinished member may not be last.
            is_at_end = name is last or _continues(value)
            members[name] = self._hold(value, at) if is_at_end else self._text([value], at)
            if at and at in ignore:
                del members[name]

    def write(self, out: BytesIO) -> None:
        out.write(b"{")
        for number, name in enumerate(sorted(self._members)):
            out.write(b"%b%b:" % (b"," if number else b"", dumps(name)))
            _write(self._members.pop(name), out)
        out.write(b"}")


def _write(kept: _Value, out: BytesIO) -> None:
    if isinstance(kept, bytes):
        out.write(kept)
    elif isinstance(kept, str):
        out.write(b'"')
        # Encode in slices, since encoding makes two more copies of a string that is not ASCII.
        for start in range(0, len(kept), PIECE_BYTES):
            out.write(dumps(kept[start : start + PIECE_BYTES])[1:-1])
        out.write(b'"')
    else:
        kept.write(out)


def _continues(node: Any) -> bool:
    """Return whether an array or an object is marked as continuing in the next piece."""
    return MORE in node if type(node) is dict else type(node) is list and node[-1:] == [MORE]
