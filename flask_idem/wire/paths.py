"""Matches JSON and form fields against the paths of ``secrets=`` and ``ignore=``."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

_CONTAINERS = (list, dict)


class Paths:
    """A set of dotted paths, such as ``meta.traceId``.

    A path matches a field whose dotted name ends with it. A path that starts with ``$.`` must match
    the whole name. Lists add nothing to a name, so a path matches in each of their items.
    """

    def __init__(self, paths: Collection[str]) -> None:
        self._anchored = {path[2:] for path in paths if path.startswith("$.")}
        self._suffixes = tuple(f".{path}" for path in paths if not path.startswith("$."))
        self._last_names = tuple(path.rpartition(".")[2] for path in paths)
        self._max_length = max(map(len, paths), default=0) + 2

    def __bool__(self) -> bool:
        return bool(self._anchored or self._suffixes)

    def __contains__(self, field: str) -> bool:
        return f".{field}".endswith(self._suffixes) or field.removeprefix(".") in self._anchored

    def join(self, at: str, name: str) -> str:
        """Return the dotted name of the member ``name`` of the object that is named ``at``.

        Only as much of its end is kept as a path could match. Otherwise a very long name would be
        copied for each of its descendants.
        """
        return f"{at}.{name}"[-self._max_length :]

    def locate(self, node: Any, at: str = "") -> Iterator[tuple[dict[str, Any], str]]:
        """Yield each matching member within ``node``, as the object that holds it and its name."""
        # Push a list as one entry. An entry for each item would keep the garbage collector busy.
        pending: list[tuple[Iterable[Any], str]] = [((node,), at)]
        while pending:
            nodes, at = pending.pop()
            for node in nodes:
                if type(node) is dict:
                    for name, value in node.items():
                        if name.endswith(self._last_names) and self.join(at, name) in self:
                            yield node, name
                        if type(value) in _CONTAINERS:
                            pending.append(((value,), self.join(at, name)))
                elif type(node) is list and node:
                    pending.append((node, at))

    def remove_from(self, node: Any, at: str = "") -> None:
        """Delete each matching member within ``node``, whose own dotted name is ``at``."""
        for holder, name in list(self.locate(node, at)):
            del holder[name]


NO_PATHS = Paths(())
