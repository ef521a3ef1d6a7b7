"""The fields that ``secrets=`` and ``ignore=`` name."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

_CONTAINERS = (list, dict)


class Paths:
    """A path names the end of a field's dotted name, or all of it if it starts with ``$.``."""

    def __init__(self, paths: Collection[str]) -> None:
        self._whole = {path[2:] for path in paths if path.startswith("$.")}
        self._ends = tuple(f".{path}" for path in paths if not path.startswith("$."))
        self._last_words = tuple(path.rpartition(".")[2] for path in paths)
        self._reach = max(map(len, paths), default=0) + 2

    def __bool__(self) -> bool:
        return bool(self._whole or self._ends)

    def __contains__(self, field: str) -> bool:
        return f".{field}".endswith(self._ends) or field.removeprefix(".") in self._whole

    def join(self, at: str, name: str) -> str:
        """A member's dotted name, cut short, or a long one would be copied for each descendant."""
        return f"{at}.{name}"[-self._reach :]

    def locate(self, node: Any, at: str = "") -> Iterator[tuple[dict[str, Any], str]]:
        """Each member that is named, as its object and name. Lists do not count in a path."""
        # A list waits whole. An entry for each of its items would keep the collector busy.
        pending: list[tuple[Iterable[Any], str]] = [((node,), at)]
        while pending:
            nodes, at = pending.pop()
            for node in nodes:
                if type(node) is dict:
                    for name, value in node.items():
                        if name.endswith(self._last_words) and self.join(at, name) in self:
                            yield node, name
                        if type(value) in _CONTAINERS:
                            pending.append(((value,), self.join(at, name)))
                elif type(node) is list and node:
                    pending.append((node, at))

    def remove_from(self, node: Any, at: str = "") -> None:
        for holder, name in list(self.locate(node, at)):
            del holder[name]


NO_PATHS = Paths(())
